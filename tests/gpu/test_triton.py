"""The Triton kernels, on a GPU or under Triton's interpreter, and their check at a run's start."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import SIDES
from kgtrain.heads.link.device_batches import StepLayout
from kgtrain.heads.link.device_loss import DeviceLoss, FusedLoss, device_loss
from kgtrain.kernels import scores
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty
from kgtrain.kernels.cuda import choice, products, updates
from kgtrain.kernels.cuda.updates import DeviceTable, Merged, Runs, Update
from tests.gpu.test_step import check_updates
from tests.heads.link.test_heads import TERMS, VARIANTS
from tests.support import assert_close, random_batch, random_tables, settings_for

pytest.importorskip("triton")
from kgtrain.kernels.cuda import triton_matrices, triton_pairs, triton_rows, triton_step

TINY = {"batch_size": 6, "neg_sample_size": 3}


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
@pytest.mark.parametrize("name", ["entities", "relations"])
def test_the_merged_update(triton_device, width, once, penalty, row_wise, name):
    device, results = triton_device, []
    ids = torch.tensor([3] * 33 + [0, 5, 2, 5, 3, 2, 6], device=device.place)
    runs, update = Runs.of(ids, 7), Update(name, slice(0, 40), once, penalty, 38, 35)
    for module in (triton_rows, updates):
        state = (noise(device, 7) if row_wise else noise(device, 7, width)).square() + 0.1
        frozen = (torch.arange(7, device=device.place) == 2).to(torch.uint8)
        table = DeviceTable(noise(device, 7, width), state, frozen)
        out = Merged(
            device.zeros(7, width) + torch.nan, device.zeros(7) + torch.nan, noise(device, 7)
        )
        module.merge(update, noise(device, 40, width), table.values, runs, out)
        module.adagrad(table, runs.ids, out, device.zeros() + 0.5)
        assert torch.equal(table.values[[1, 2, 4]], noise(device, 7, width)[[1, 2, 4]])
        results.append([table.values, table.state, out.sums[:5], out.squares, out.penalties])
    for fused, plain in zip(*results, strict=True):
        assert_close(fused.cpu().numpy(), plain.cpu().numpy())


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize(
    ("n", "height", "width", "vectors", "penalty"),
    [
        (1, 1, 1, slice(None), NO_PENALTY),
        (1, 70, 70, slice(None), Penalty(0.1, 3)),
        (67, 33, 65, slice(2, None), Penalty(0.1, 1)),
        (5, 7, 3, slice(2), NO_PENALTY),
        (19, 65, 66, slice(2, None), Penalty(0.1, 2)),
    ],
)
def test_matrices_in_their_table(triton_device, n, height, width, vectors, penalty, transposes):
    device, ids = triton_device, torch.tensor([2, 0, 2, 2], device=triton_device.place)
    update, runs = Update("", slice(0, 4), False, penalty, 4, vectors=vectors), Runs.of(ids, 3)
    values, sizes = noise(device, 3, height * width), (height, width)[:: -1 if transposes else 1]
    rows, grads = (noise(device, 4, n, size) for size in sizes)
    leaves = rows.requires_grad_(), values[ids].view(4, height, width).requires_grad_()
    product = leaves[0] @ (leaves[1].mT if transposes else leaves[1])
    expected = [product, torch.autograd.grad(product, rows, grads, retain_graph=True)[0]]
    (by_triple,) = torch.autograd.grad(product[:, vectors], leaves[1], grads[:, vectors])

    def blank():
        return Merged(device.zeros(3, height * width), device.zeros(3), device.zeros(3))

    updates.merge(update, by_triple.flatten(1), values, runs, merged := blank())
    for module in (triton_matrices, products):
        matrices = products.Matrices(values, ids, module)
        found = [product := matrices.times(rows, transposes)]
        found += torch.autograd.grad(product, rows, grads)
        matrices.merge(update, runs, out := blank())
        for own, right in zip([*found, *out], [*expected, *merged], strict=True):
            assert_close(own.detach().cpu().numpy(), right.detach().cpu().numpy())


FUSED = "ComplEx", "DistMult", "SimplE", "TransE_l1", "TransE_l2", "RotatE"
NO_CANDIDATE = {"batch_size": 2, "chunk_size": 1, "neg_sample_size": 1}  # at times


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "values"),
    [
        *((model, VARIANTS[name] | TINY) for model in FUSED for name in ("in-chunk", "hinge")),
        *((model, VARIANTS["softmax-mixed"] | TINY | {"chunk_size": 2}) for model in FUSED),
        *(("TransE_l2", VARIANTS[name] | TINY) for name in VARIANTS if "pairwise" in name),
        ("DistMult", VARIANTS["inverse"] | TINY | {"hidden_dim": 7}),
        ("TransE_l2", VARIANTS["softmax-in-batch"] | {"batch_size": 6, "chunk_size": 3}),
        ("ComplEx", VARIANTS["softmax-all"] | {"batch_size": 2, "chunk_size": 2}),
        ("DistMult", VARIANTS["softmax"] | NO_CANDIDATE | {"hidden_dim": 1}),
    ],
)
def test_the_fused_step_equals_autograd(triton_device, monkeypatch, model, values):
    """Rows and scores take several blocks, ids come twice, and SimplE's scores reach its limit."""
    monkeypatch.setattr(triton_step, "_FLOATS", 8)
    monkeypatch.setattr(triton_step, "_SCORES", 4)
    settings, send = settings_for(model, **values), triton_device.send
    layout = StepLayout(settings, ScoreSpec.of(settings.model).tables(5, 4))
    tables = random_tables(settings, 5, scale=4 if model == "SimplE" else 0.5)
    tables = {name: send(each) for name, each in tables.items()}
    losses = [kind(settings, layout, triton_device, None) for kind in (FusedLoss, DeviceLoss)]
    for seed, side in enumerate(SIDES):
        turn, *parts = layout.of_host(random_batch(settings, side, 5, seed=seed))
        parts = [{name: send(each) for name, each in own.items()} for own in parts]
        fused, plain = (loss.gradients(turn, tables, *parts) for loss in losses)
        for name in plain:
            assert_close(fused[name].cpu().numpy(), plain[name].cpu().numpy())
    assert_close(*(loss.totals().cpu().numpy() for loss in losses))
    assert not losses[0].totals().any()


@pytest.mark.parametrize("model", ["ComplEx", "TransE_l2"])
def test_a_fused_step_on_rounded_operands_is_close(triton_device, model, caplog):
    values = VARIANTS["softmax-mixed"] | TINY | {"chunk_size": 3, "precision": "bfloat16"}
    loss = check_updates(settings_for(model, **values), triton_device, tolerance=0.03).loss
    assert loss._step.operands == torch.bfloat16 and not caplog.records


@pytest.mark.parametrize("model", ["ComplEx", "TransE_l2", "SimplE"])
@pytest.mark.parametrize("variant", ["hinge", "adversarial", "softmax-mixed"])
def test_a_fused_loss_shows_divergence(triton_device, model, variant):
    settings, send = (
        settings_for(model, **VARIANTS[variant] | TINY | {"chunk_size": 3}),
        triton_device.send,
    )
    layout = StepLayout(settings, ScoreSpec.of(settings.model).tables(30, 4))
    tables = {name: send(each * np.nan) for name, each in random_tables(settings).items()}
    turn, *parts = layout.of_host(random_batch(settings, "tail"))
    loss = FusedLoss(settings, layout, triton_device, None)
    with np.errstate(invalid="ignore"), warnings.catch_warnings(action="ignore"):
        loss.gradients(turn, tables, *({n: send(a) for n, a in own.items()} for own in parts))
    assert loss.totals()[0].isnan()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("RotatE", VARIANTS["in-chunk"]),
        ("TransE_l1", VARIANTS["hinge"] | {"optimizer": "Adagrad"}),
        ("ComplEx", VARIANTS["softmax-mixed"] | TERMS["N3"] | {"optimizer": "Adagrad"}),
        ("ComplEx", VARIANTS["softmax-mixed"] | TERMS["relations"]),
        ("RESCAL", VARIANTS["softmax-mixed"] | TERMS["DURA"]),
        ("TransR", VARIANTS["in-chunk"]),
    ],
)
def test_a_whole_step(triton_device, model, values, caplog):
    chosen = check_updates(settings_for(model, **values | TINY | {"chunk_size": 3}), triton_device)
    assert chosen.store.kernels is triton_rows and not caplog.records
    assert (chosen.loss._pairwise is triton_pairs.pairwise) == (
        "softmax" not in str(values).lower()
    )
    if chosen.layout.matrices:
        assert chosen.loss._kernels is triton_matrices
    else:
        assert isinstance(chosen.loss, FusedLoss) != ("relation_prediction" in values)


def test_the_check_notices_wrong_scores_where_a_run_starts_near_zero(triton_device, monkeypatch):
    def halved(a, b):
        are_scores = a.shape[-1] == 200  # the gradients' products stay right
        return products.bmm(a, b) / (1 + are_scores)

    values = VARIANTS["softmax"] | TINY | {"chunk_size": 3, "hidden_dim": 200, "gamma": 1.0}
    layout = StepLayout(
        settings := settings_for("ComplEx", **values), ScoreSpec.of(settings.model).tables(30, 4)
    )
    assert type(device_loss(settings, layout, triton_device, None)) is FusedLoss
    monkeypatch.setattr(triton_step, "bmm", halved)
    assert type(device_loss(settings, layout, triton_device, None)) is DeviceLoss


def broken(*_):
    raise RuntimeError("no C compiler\nand much more")


@pytest.mark.slow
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
        (triton_step.Step, "gradients", broken, "step cannot be built"),
        (triton_matrices, "merge", lambda *_: None, "matrix product disagrees"),
    ],
)
def test_a_faulty_kernel_gives_way(triton_device, monkeypatch, caplog, module, name, fake, message):
    monkeypatch.setattr(module, name, fake)
    choice._note_once.cache_clear()
    model = {triton_pairs: "TransE_l1", triton_matrices: "RESCAL"}.get(module, "DistMult")
    for _ in range(2):
        check_updates(settings_for(model, **TINY), triton_device, steps=1)
    assert caplog.text.count(message) == 1 and "the plain one is used" in caplog.text


@pytest.mark.slow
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
    assert set(names) == {
        *("_scores", "_gradients", "_merge", "_add_parts", "_accumulate", "_adagrad"),
        *("_forward", "_losses", "_backward", "_transformed", "_merge_products"),
    }
    assert {target.removesuffix("a") for target in targets} == {f"sm_{capability}"}
