"""A decoder's step, fused and plain, against dense formulas."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kgtrain
from kgtrain.core.arrays import SIDES
from kgtrain.core.errors import KgtrainError
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.data.files import read_targets
from kgtrain.data.targets import Targets
from kgtrain.heads.link.sampler import Sampler
from kgtrain.heads.memory.decoder import collated
from kgtrain.heads.memory.head import DecoderSettings
from tests.heads.memory.support import (
    ENTITIES,
    RELATIONS,
    kindred_model,
    kindred_splits,
    scores_of,
    stored_rows,
)
from tests.support import Trainer, assert_close, batch_of, random_tables, settings_for

DECODER = {"objective": ["memory"], "loss_genre": "Softmax", "inverse_relations": True}
PLAIN = DECODER | {"regularization_coef": 0.0, "batch_size": 39, "chunk_size": 13}


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    """Its third relation has one query of each side, and so no targets."""
    folder, train = tmp_path_factory.mktemp("head"), kindred_splits()["train"]
    train = np.vstack([np.array([[5, 2, 5], [7, 0, 7]], np.int32), train[train[:, 1] < 2]])
    kindred_model(folder / "model", splits={"train": train})
    kgtrain.load(folder / "model").build_memory(path := folder / "memory", temperature=1)
    return SimpleNamespace(train=train, targets=read_targets(path), rows=stored_rows(path))


def batch_for(memory, settings, side, start=0):
    random, count = np.random.default_rng(start), settings.negatives(ENTITIES)
    negatives = np.stack([random.permutation(ENTITIES)[:count] for _ in range(3)])
    logq = random.uniform(0, 2, (3, count + 13 * settings.batch.neg_deg_sample))
    weights, triples = random.uniform(0.5, 2, 39), memory.train[start : start + 39]
    batch = batch_of(triples, negatives, side, weights, logq * (count < ENTITIES))
    return collated(batch, memory.targets, ENTITIES)


def dense_step(memory, settings, tables, batch):
    """The loss, and the gradients of a cross-entropy against the blended target."""
    leaves = {name: torch.tensor(t, dtype=float, requires_grad=True) for name, t in tables.items()}
    alpha, loss, blended = settings.of(DecoderSettings).distillation, 0.0, 0.0
    triples = zip(batch.relations.tolist(), batch.anchors.tolist(), batch.answers, strict=True)
    for k, (relation, anchor, answer) in enumerate(triples):
        known, targets, _ = memory.rows[batch.side, relation, anchor]
        soft, counts = torch.zeros(ENTITIES, dtype=float), torch.zeros(ENTITIES, dtype=float)
        for entity, probability in (targets | {answer: known[answer]}).items():
            soft[entity] = float(probability)
        label = torch.eye(ENTITIES, dtype=float)[answer]
        soft = soft / soft.sum() if soft.sum() else label
        own = batch.answers[k // 13 * 13 :][: 13 * settings.batch.neg_deg_sample]
        for entity, correction in zip(
            [*own, *batch.negatives[k // 13]], batch.logq[k // 13], strict=True
        ):
            counts[entity] += float(np.exp(correction))
        counts[[anchor, *targets]] = 1
        counts[[*known]], counts[answer] = 0, 1
        scores = scores_of(settings, leaves, (batch.side, relation, anchor))
        logs, weight = scores - (counts * scores.exp()).sum().log(), float(batch.weights[k]) / 39
        divergence = (torch.xlogy(soft, soft) - soft * logs).sum()
        loss += weight * (alpha * divergence - (1 - alpha) * logs[answer]).item()
        blended = blended - weight * (alpha * soft + (1 - alpha) * label) @ logs
    return loss, dict(zip(leaves, torch.autograd.grad(blended, [*leaves.values()]), strict=True))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ComplEx", {"neg_sample_size": -1}),
        ("DistMult", {"neg_sample_size": -1, "distillation": 1.0, "inverse_relations": False}),
        ("ComplEx", {"neg_deg_sample": True, "distillation": 0.3}),
        ("ComplEx", {"neg_sample_size": 1, "distillation": 0.0}),  # far fewer than a hub's answers
    ],
)
def test_a_step_equals_the_dense_one(memory, name, values, fused, side):
    settings = settings_for(name, fused=fused, **PLAIN | values)
    trainer = Trainer(settings, tables := random_tables(settings, ENTITIES, RELATIONS))
    trainer.compute(batch_for(memory, settings, side, 50))  # leaves every buffer dirty
    losses, gradients = trainer.compute(batch := batch_for(memory, settings, side))
    loss, expected = dense_step(memory, settings, tables, batch)
    assert losses == pytest.approx({"loss": loss}, rel=2e-5)
    for table, gradient in expected.items():
        assert_close(trainer.dense(gradients)[table], gradient)


@pytest.mark.parametrize("optimizer", ["Adagrad", "RowAdagrad"])
@pytest.mark.parametrize("regularizer", ["N3", "DURA", "Lp"])
def test_the_fused_update_is_the_plain_one_and_spares_other_rows(memory, regularizer, optimizer):
    values = PLAIN | {"regularizer": regularizer, "regularization_coef": 0.01}
    values |= {"optimizer": optimizer, "relation_prediction": 0.5}
    found = []
    for fused in (True, False):
        settings = settings_for("ComplEx", fused=fused, **values)
        trainer = Trainer(settings, tables := random_tables(settings, 2 * ENTITIES, RELATIONS))
        losses, gradients = trainer.compute(batch := batch_for(memory, settings, "tail"))
        trainer.store.push(gradients, 0.1)
        found.append((losses, trainer.values["entities"] - tables["entities"]))
        moved = np.flatnonzero(found[-1][1].any(axis=1))
        assert {*batch.answers} <= {*moved} <= {*trainer.head.needs(batch)["entities"]}
    assert found[0][0] == pytest.approx(found[1][0], rel=2e-5)
    assert_close(found[0][1], found[1][1], 2e-3)


def test_the_sampled_partition_function_is_unbiased(memory):
    settings = settings_for("ComplEx", **PLAIN | {"neg_deg_sample": True})
    sampler = Sampler(ArrayEdgeSampler(memory.train, None), ENTITIES, settings, 0)
    estimated = exact = 0.0
    for step in range(300):
        batch = collated(sampler.batch(step), memory.targets, ENTITIES)
        shares = np.exp(batch.logq).repeat(13, axis=0)
        estimated += batch.support.counted.sum() + shares[batch.support.candidates].sum()
        queries = zip(batch.relations.tolist(), batch.anchors.tolist(), strict=True)
        exact += sum(ENTITIES + 1 - len(memory.rows[batch.side, *query][0]) for query in queries)
    assert estimated == pytest.approx(exact, rel=0.01)


def test_a_step_allocates_nothing_that_grows_with_the_entities(memory):
    settings, peaks = settings_for("ComplEx", hidden_dim=4, **PLAIN), []
    for entities in (2000, 500_000):
        trainer = Trainer(settings, random_tables(settings, entities, RELATIONS))
        sampler = Sampler(ArrayEdgeSampler(memory.train, None), entities, settings, 0)
        batch = sampler.batch(0)
        tracemalloc.start()
        trainer.store.push(trainer.compute(collated(batch, memory.targets, entities))[1], 0.1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_collation_checks_the_labels_and_the_vocabulary(memory):
    batch = batch_of(memory.train[:39], np.zeros((3, 2)), "tail")
    for wrong in ({"answers": batch.answers + 1}, {"relations": 0 * batch.relations + 2}):
        with pytest.raises(KgtrainError, match="no target for a training triple"):
            collated(replace(batch, **wrong), memory.targets, ENTITIES)
    ids = SimpleNamespace(array=memory.targets.arrays["target_ids"] + ENTITIES)
    with pytest.raises(KgtrainError, match="entity that the graph lacks"):
        collated(batch, Targets({**memory.targets.parts, "target_ids": ids}), ENTITIES)


@pytest.mark.parametrize("name", ["answer_offsets", "target_offsets"])
def test_rows_beyond_their_arrays_are_refused(memory, name):
    offsets = memory.targets.arrays[name].copy()
    offsets[3] = 10**6
    with pytest.raises(KgtrainError, match=name):
        Targets({**memory.targets.parts, name: SimpleNamespace(array=offsets)}).check()
