"""The Triton kernels, on a GPU or under Triton's interpreter, and their check at a run's start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kgtrain.kernels import scores
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty
from kgtrain.kernels.cuda import choice, updates
from kgtrain.kernels.cuda.updates import DeviceTable, Merged, Runs, Update
from tests.gpu.test_step import check_updates
from tests.heads.link.test_heads import TERMS, VARIANTS
from tests.support import assert_close, settings_for

pytest.importorskip("triton")
from kgtrain.kernels.cuda import triton_pairs, triton_rows


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device.place)


@pytest.mark.parametrize("comparator", ["l1", "modulus"])
@pytest.mark.parametrize(
    ("chunks", "m", "n", "width"), [(1, 1, 1, 1), (2, 33, 5, 7), (1, 3, 65, 65), (3, 16, 32, 4)]
)
def test_distances_and_their_gradients(triton_device, comparator, chunks, m, n, width):
    floats = width * (1 + (comparator == "modulus"))
    queries, candidates = (
        noise(triton_device, chunks, m, floats),
        noise(triton_device, chunks, n + 1, floats)[:, 1:],
    )
    queries[:, 0] = candidates[:, 0] + (m == 1)  # a distance of 0, but not alone
    grads, results = noise(triton_device, chunks, n, m).mT, []
    for pairwise, dtype in (triton_pairs.pairwise, torch.float32), (scores.pairwise, torch.float64):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (queries, candidates)]
        compared = pairwise(comparator, *leaves)
        results.append([compared.detach(), *torch.autograd.grad(compared, leaves, grads.to(dtype))])
    for fused, plain in zip(*results, strict=True):
        assert_close(fused.cpu().numpy(), plain.cpu().numpy())


@pytest.mark.parametrize("comparator", ["l1", "modulus"])
def test_a_pair_has_the_same_bits_wherever_it_stands(triton_device, comparator):
    query, candidate = noise(triton_device, 2, 1, 1, 38)
    alone = triton_pairs.pairwise(comparator, query, candidate)
    many = triton_pairs.pairwise(comparator, query.expand(1, 40, 38), candidate.expand(1, 70, 38))
    assert (many == alone).all()


@pytest.mark.parametrize("row_wise", [True, False])
@pytest.mark.parametrize(
    ("width", "once", "penalty"),
    [
        (1, False, Penalty(0.1, 1)),
        (7, True, Penalty(0.1, 2)),
        (6, False, Penalty(0.1, 3, is_complex=True)),
        (1030, True, Penalty(0.1, 3, is_complex=True)),
        (512, False, Penalty(0.1, 4)),
        (513, False, NO_PENALTY),
    ],
)
def test_the_merged_update(triton_device, width, once, penalty, row_wise):
    device, results = triton_device, []
    ids = torch.tensor([3] * 9 + [0, 5, 2, 5, 3, 2, 6], device=device.place)
    runs, update = Runs.of(ids, 7), Update("", slice(0, 16), once, penalty, 14, 11)
    for module in (triton_rows, updates):
        state = (noise(device, 7) if row_wise else noise(device, 7, width)).square() + 0.1
        frozen = (torch.arange(7, device=device.place) == 2).to(torch.uint8)
        table = DeviceTable(noise(device, 7, width), state, frozen)
        out = Merged(*(device.zeros(*shape) + torch.nan for shape in [(7, width), (7,), (7,)]))
        module.merge(update, noise(device, 16, width), table.values[ids], runs, out)
        module.adagrad(table, runs.ids, out, device.zeros() + 0.5)
        assert torch.equal(table.values[[1, 2, 4]], noise(device, 7, width)[[1, 2, 4]])
        results.append([table.values, table.state, out.sums[:5], out.squares, out.penalties])
    for fused, plain in zip(*results, strict=True):
        assert_close(fused.cpu().numpy(), plain.cpu().numpy())


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("RotatE", VARIANTS["in-chunk"]),
        ("TransE_l1", VARIANTS["hinge"] | {"optimizer": "Adagrad"}),
        ("ComplEx", VARIANTS["softmax-mixed"] | TERMS["N3"] | {"optimizer": "Adagrad"}),
    ],
)
def test_a_whole_step(triton_device, model, values, caplog):
    chosen = check_updates(settings_for(model, **values), triton_device)
    assert chosen.store.kernels is triton_rows and not caplog.records
    assert (chosen.loss._pairwise is triton_pairs.pairwise) == (model != "ComplEx")


def broken(*_):
    raise RuntimeError("no C compiler\nand much more")


@pytest.mark.parametrize(
    ("module", "name", "fake", "message"),
    [
        (triton_pairs, "_gradient", lambda own, *_: own * torch.nan, "l1 comparator disagrees"),
        (
            triton_pairs,
            "pairwise",
            broken,
            "l1 comparator cannot be built (RuntimeError: no C compiler)",
        ),
        (triton_rows, "adagrad", lambda *_: None, "update disagrees"),
        (triton_rows, "merge", broken, "update cannot be built"),
        (choice, "import_module", broken, "update cannot be built"),
    ],
)
def test_a_faulty_kernel_gives_way(triton_device, monkeypatch, caplog, module, name, fake, message):
    monkeypatch.setattr(module, name, fake)
    choice._note_once.cache_clear()
    for _ in range(2):
        check_updates(settings_for("TransE_l1", batch_size=13), triton_device, steps=1)
    assert caplog.text.count(message) == 1 and "the plain one is used" in caplog.text


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    built = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu.ahead_of_time", str(capability)],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    names, targets, binaries = zip(*map(str.split, built.splitlines()), strict=True)
    assert "unchecked" not in binaries
    assert set(names) == {"_scores", "_gradients", "_merge", "_adagrad"}
    assert {target.removesuffix("a") for target in targets} == {f"sm_{capability}"}
