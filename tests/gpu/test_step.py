"""The device's step and sampler: against the oracle, and for what a CUDA graph asks of them."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.gpu_host import launches, recipes_on_a_gpu
from kgtrain.config.cost import RunFacts
from kgtrain.config.spec import ScoreSpec, TableSpec
from kgtrain.core import arrays
from kgtrain.core.arrays import SIDES
from kgtrain.core.timers import Timers
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.heads.link import device_batches
from kgtrain.heads.link.device_batches import DeviceSampler, StepLayout
from kgtrain.heads.link.device_step import DeviceSteps
from kgtrain.heads.link.sampler import Negatives, Support
from kgtrain.kernels.cuda import runs
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.updates import Layout, Runs, Update
from tests import oracle
from tests.gpu.support import DeviceTrainer
from tests.heads.link.test_heads import PRODUCTS, TERMS, VARIANTS
from tests.support import (
    MODELS,
    Trainer,
    assert_close,
    objective_of,
    random_batch,
    random_tables,
    random_triples,
    settings_for,
)

LR = 0.05
CASES = [
    *((model, VARIANTS[name]) for model in MODELS for name in ("in-chunk", "softmax-mixed")),
    *((model, values) for model in ("ComplEx", "TransE_l1") for values in VARIANTS.values()),
    *(
        (model, VARIANTS[variant] | TERMS[term])
        for model in PRODUCTS
        for term in TERMS
        for variant in ("uniform", "softmax-mixed")
        if term != "relations" or model not in ("RESCAL", "QuatE")
    ),
    ("TransR", VARIANTS["adversarial"] | {"double_rel": True}),
    ("TransE_l2", VARIANTS["in-chunk"] | {"fused": False}),
]


def check_updates(settings, device, steps=2, tolerance=2e-4):
    start = random_tables(settings)
    trainer = DeviceTrainer(settings, start, device, 1e-4)
    tables = {name: values.astype(np.float64) for name, values in start.items()}
    states = {name: state.astype(np.float64) for name, state in trainer.arrays("state").items()}
    for seed in range(steps):
        batch = random_batch(settings, SIDES[seed % 2], seed=seed)
        losses, blocks = oracle.step(settings, tables, batch)
        assert trainer.take(batch, LR) == pytest.approx(losses, rel=tolerance)
        if settings.loss.relation_prediction:  # its rows are one update with the triples' own
            both = zip(blocks[2][1:], blocks[3][1:], strict=True)
            blocks[2:] = [("relations", *map(np.concatenate, both))]
        if settings.train.row_wise:
            oracle.adagrad(tables, states, blocks, LR)
            continue
        for name, gradient in oracle.dense(tables, blocks).items():
            states[name] += gradient**2
            tables[name] -= LR * gradient / np.sqrt(states[name])
    for name, table in trainer.arrays("values").items():
        assert_close(table - start[name], tables[name] - start[name], tolerance)
        assert_close(trainer.arrays("state")[name], states[name], tolerance)
    return trainer


@pytest.mark.parametrize("optimizer", ["RowAdagrad", "Adagrad"])
@pytest.mark.parametrize(("model", "values"), CASES)
def test_updates_equal_the_oracles(device, model, values, optimizer):
    check_updates(settings_for(model, optimizer=optimizer, **values), device)


@pytest.mark.parametrize("model", ["ComplEx", "RotatE", "RESCAL"])
def test_so_do_the_steps_after_a_capture(device, model, caplog):
    check_updates(settings_for(model, **VARIANTS["in-chunk"]), device, steps=9, tolerance=1e-3)
    assert not caplog.records


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
@pytest.mark.parametrize("model", ["ComplEx", "TransE_l2"])
def test_rounded_products_are_close(device, model, precision):
    settings = settings_for(model, precision=precision, **VARIANTS["in-chunk"])
    used = check_updates(settings, device, tolerance=0.03).steps.precision
    by_default = "TF32" if device.has_tensor_cores else "float32"
    assert used == (by_default if precision == "auto" else precision)


@pytest.mark.parametrize("model", ["TransE_l1", "TransE_l2", "RotatE"])
def test_a_distance_of_zero_has_no_gradient(device, model):
    settings = settings_for(model, regularization_coef=0.0)
    tables = random_tables(settings)
    tables["entities"][:], tables["relations"][:] = 0.25, 0
    trainer = DeviceTrainer(settings, tables, device, 1.0)
    trainer.take(random_batch(settings, "tail"), LR)
    for name, table in trainer.arrays("values").items():
        assert_close(table + 1, tables[name] + 1, 1e-6)


class Recording(TorchDispatchMode):
    """Lists each operation, and refuses those at which a GPU would be waited for."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if "index.Tensor" in str(operation) or "index_put" in str(operation):
            assert all(each is None or each.dtype != torch.bool for each in arguments[1]), "a mask"
        else:
            assert not tags & set(operation.tags), operation
        assert operation != torch.ops.aten.lift_fresh.default, "a value from the host"
        result = operation(*arguments, **keywords or {})
        self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        """As a CUDA graph does: the same operations on the same memory, and no Python."""
        made = {}
        for operation, arguments, keywords, result in self.calls:
            now = tree_map_only(torch.Tensor, lambda t: made.get(id(t), t), (arguments, keywords))
            with torch.no_grad():
                new = operation(*now[0], **now[1])
            made.update(zip(map(id, tree_leaves(result)), tree_leaves(new), strict=True))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x.index_put_((x > 0,), x[0]),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_the_recording_notices_a_wait(fault):
    values = torch.ones(3)
    with Recording(), pytest.raises(AssertionError):
        fault(values)


class Meta(Device):
    """Its tensors have no values, so nothing can be read back, or take its shape from them."""

    place = torch.device("meta")
    has_triton = False


def resident(settings, device, edges=100):
    trainer = DeviceTrainer(settings, random_tables(settings), device)
    held = random_triples(edges, 30, 4), np.linspace(1, 2, edges, dtype=np.float32)
    sampler = DeviceSampler(*held, settings, trainer.layout, device)
    return DeviceSteps(sampler.batch, trainer.store, trainer.loss, Timers())


@pytest.mark.parametrize(("model", "values"), CASES[:16] + CASES[44::3])
def test_sampling_and_a_step_read_nothing_back(model, values, stand_in):
    for device in (Meta(), Device()):
        steps = resident(settings_for(model, **values), device)
        with Recording() as recording:
            for step in (0, 1):
                steps.take(step, step + 1, LR)
        made = [each for call in recording.calls for each in tree_leaves(call[-1])]
        assert {tensor.device for tensor in made if tensor.ndim} == {device.place}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_asks_for_no_batched_outer_product(model, fused, stand_in):
    """PyTorch's kernel for those overflows on CUDA."""
    for values in VARIANTS["in-chunk"], VARIANTS["one-by-one"], VARIANTS["softmax-mixed"]:
        steps = resident(settings_for(model, fused=fused, **values), Device())
        with Recording() as recording:
            steps.take(1, 2, LR)
        depths = [call[1][0].shape[-1] for call in recording.calls if "bmm" in str(call[0])]
        assert 1 not in depths and (depths or model not in PRODUCTS or "hidden_dim" in values)


def test_a_step_of_complex_takes_at_most_25_launches():
    pytest.importorskip("triton")
    facts, edges = RunFacts(2000, 100, 483_142), random_triples(1000, 2000, 100)
    for settings in recipes_on_a_gpu(["ComplEx"], facts).values():
        assert 10 < sum(launches(settings, edges, facts.entities, facts.relations)) <= 25


def plain_batch(settings, side, seed):
    return random_batch(settings, side, seed=seed)


def typed_batch(settings, side, seed=0):
    """Its first triple takes no type."""
    batch, random = random_batch(settings, side, seed=seed), np.random.default_rng(seed)
    takes = random.random((len(batch.anchors), 4)) < 0.5
    takes[0] = False
    return replace(batch, takes=takes, types=random.integers(3, size=batch.logq.shape))


def supported_batch(settings, side, seed=0):
    batch, random = random_batch(settings, side, seed=seed), np.random.default_rng(seed)
    size = len(batch.anchors)
    entities = random.integers(30, size=(size, objective_of(settings).support_width))
    counted = random.random(entities.shape) < 0.3
    entities[:, 0], counted[:, 0] = batch.answers, True
    weights = random.random(entities.shape, np.float32) * counted
    shared = random.random((size, batch.logq.shape[1])) < 0.7
    support = Support(entities, weights / weights.sum(1, keepdims=True), counted, shared)
    return replace(batch, support=support)


DECODER = {"objective": ["memory"], "loss_genre": "Softmax", "distillation": 0.3}
MASKED = [
    *(
        (model, VARIANTS[variant], typed_batch)
        for model in ("TransE_l2", "TransR", "SimplE")
        for variant in ("in-chunk", "pairwise-hinge", "softmax-mixed")
    ),
    ("ComplEx", DECODER | TERMS["N3"] | {"inverse_relations": True}, supported_batch),
    ("ComplEx", DECODER | {"neg_deg_sample": True}, supported_batch),
    ("DistMult", DECODER | {"neg_sample_size": -1, "regularization_coef": 0.01}, supported_batch),
]


# The CPU's row-wise Adagrad counts the gradients of these terms as further occurrences.
BY_COORDINATE = [
    ("ComplEx", DECODER | TERMS[term], supported_batch, "Adagrad") for term in ("DURA", "relations")
]


@pytest.mark.parametrize(
    ("model", "values", "batch_of", "optimizer"),
    [(*case, name) for case in MASKED for name in ("RowAdagrad", "Adagrad")] + BY_COORDINATE,
)
def test_types_and_soft_labels_are_as_in_the_plain_step(device, model, values, batch_of, optimizer):
    settings = settings_for(model, optimizer=optimizer, **values)
    start = random_tables(settings)
    plain = Trainer(settings.changed(fused=False), start)
    for table in plain.tables.values():
        table.state.array[...] = 1e-4
    trainer = DeviceTrainer(settings, start, device, 1e-4)
    for seed in range(3):
        losses, gradients = plain.compute(batch := batch_of(settings, SIDES[seed % 2], seed))
        plain.store.push(gradients, LR)
        assert trainer.take(batch, LR) == pytest.approx(losses, rel=2e-4)
    for name, table in trainer.arrays("values").items():
        assert_close(table - start[name], plain.values[name] - start[name], 2e-4)
        assert_close(trainer.arrays("state")[name], plain.tables[name].state.array, 2e-4)


@pytest.mark.parametrize(
    ("model", "values", "batch_of"),
    [*((model, VARIANTS["softmax-mixed"], plain_batch) for model in MODELS), *MASKED[::2]],
)
def test_a_recorded_step_serves_other_batches_and_rates(model, values, batch_of, stand_in):
    class Recorder(Device):
        def replayed(self, *works):
            return [partial(run, work, Recording()) for work in works]

    def run(work, recording):
        if recording.calls:
            return recording.replay()
        with recording:
            work()

    settings = settings_for(model, **values)
    direct, replayed = (
        DeviceTrainer(settings, random_tables(settings), each) for each in (Device(), Recorder())
    )
    for seed in range(6):
        batch, lr = batch_of(settings, SIDES[seed % 2], seed), LR / (1 + seed)
        assert replayed.take(batch, lr) == pytest.approx(direct.take(batch, lr))
    for name, table in direct.arrays("values").items():
        assert_close(replayed.arrays("values")[name], table)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(0, 3))
def test_runs_list_the_occurrences_of_each_id(ids, spare):
    distinct = sorted(set(ids))
    order, starts, found = (x.tolist() for x in Runs.of(torch.tensor(ids), len(distinct) + spare))
    assert found == distinct + [-1] * spare
    for slot, each in enumerate(found):
        assert order[starts[slot] : starts[slot + 1]] == [k for k, x in enumerate(ids) if x == each]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(0, 30), st.booleans())
def test_the_host_packs_a_step_as_pytorch_does(ids, cut, are_huge):
    spans = slice(0, min(cut, len(ids))), slice(min(cut, len(ids)), len(ids))
    layout = Layout({"t": TableSpec(10, 1, 1)}, {"t": len(ids)}, [Update("t", s) for s in spans])
    ids = np.array(ids) << 59 * are_huge
    words, distinct = runs.pack(layout, {"t": ids}, {"t": runs.stable_order(ids)})
    assert words.tolist() == layout.pack({"t": torch.from_numpy(ids)}).tolist()
    assert [d.tolist() for d in distinct] == [sorted({*ids[u.span]}) for u in layout.updates]


def test_the_hash_is_the_hosts(device):
    values = np.random.default_rng(0).integers(2**64, size=100, dtype=np.uint64)
    hashed = device_batches.scrambled(device.send(values.view(np.int64))).cpu().numpy()
    assert np.array_equal(hashed.view(np.uint64), arrays.scrambled(values))


def drawn(settings, triples, device, steps, weights=None):
    """Of each step: (anchors, relations, answers) by triple, negatives by chunk, and the floats."""
    layout = StepLayout(settings, ScoreSpec.of(settings.model).tables(30, 4))
    source, size = DeviceSampler(triples, weights, settings, layout, device), layout.triples
    for step in steps:
        _, words, inputs = source.batch(step)
        words, floats = words.cpu(), inputs["floats"].cpu()
        entities, relations = (ids.numpy() for ids in layout.unpack(words)[0].values())
        asked = np.stack([entities[:size], relations, entities[size : 2 * size]], 1)
        yield asked, entities[2 * size :].reshape(layout.chunks, -1), floats.numpy()


@pytest.mark.parametrize("edges", [1, 6, 39, 210])
def test_each_pass_of_each_side_has_every_edge_once_with_its_weight(device, edges):
    triples, weights = random_triples(edges, 30, 4), np.arange(edges, dtype=np.float32)
    for turn in (0, 1):
        steps = range(turn, 300, 2)  # more than one draw
        asked, _, floats = zip(
            *drawn(settings_for("DistMult"), triples, device, steps, weights), strict=True
        )
        places = np.concatenate([each[:39] for each in floats]).astype(int)
        assert np.array_equal(np.concatenate(asked), triples[places, :: 1 - 2 * turn])
        passes = places[: len(places) // edges * edges].reshape(-1, edges)
        assert (np.sort(passes) == np.arange(edges)).all()
        assert edges < 39 or len(np.unique(passes, axis=0)) > 0.9 * len(passes)


@pytest.mark.parametrize("loss", ["Softmax", "Hinge"])
def test_negatives_are_uniform_and_a_softmaxs_distinct(device, loss):
    settings = settings_for("DistMult", loss_genre=loss, neg_deg_sample=True)
    triples = random_triples(100, 30, 4)
    reference, counts = Negatives(ArrayEdgeSampler(triples, None), 30, settings), np.zeros(30)
    for step, (asked, negatives, floats) in enumerate(drawn(settings, triples, device, range(600))):
        np.add.at(counts, negatives, 1)
        if loss == "Softmax":
            assert all(len(set(chunk)) == 13 for chunk in negatives)
            relations, answers = asked.T[1:].reshape(2, 3, 13)
            logq = reference.logq(SIDES[step % 2], relations, answers, negatives)
            assert_close(floats[39:], logq.ravel())
    assert np.abs(counts - counts.mean()).max() < 4 * np.sqrt(counts.mean())


def test_a_batch_follows_from_the_seed_and_the_step(device, monkeypatch):
    def batch(steps, on=device, seed=0):
        settings = settings_for("DistMult", seed=seed)
        return [*drawn(settings, random_triples(100, 30, 4), on, steps)][-1][:2]

    first = batch([0, 300, 7])
    monkeypatch.setattr(device_batches, "_MOST_STEPS", 2)
    assert all(map(np.array_equal, batch([7], Device()), first))
    assert not any(map(np.array_equal, batch([7], seed=1), first))
