"""The loss and its gradients, against a loop over sets, on one rank and on several."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.data.graph import Graph, numbered
from kgtrain.distributed.group import Group
from kgtrain.distributed.supervisor import run_job
from kgtrain.heads.text import network as text
from kgtrain.heads.text.loss import ContrastiveBatch, ContrastiveSampler, RetrievalLoss
from tests.heads.text.support import oracle_query, oracle_vector
from tests.support import assert_close, random_triples

ENTITIES, RELATIONS, WIDTH = 14, 2, 6
TRAIN = random_triples(60, ENTITIES - 1, RELATIONS)  # with loops and repeats, and not the last one
TRAINED = (*text.LEARNED, text.ANCHORS)


def random_tables(entities=ENTITIES):
    random = np.random.default_rng(0)
    shapes = text.shapes(entities, RELATIONS, WIDTH)
    tables = {name: torch.tensor(random.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    for name in TRAINED:
        tables[name].requires_grad_()
    return tables


def sampler_of(train, entities=ENTITIES):
    return ContrastiveSampler(ArrayEdgeSampler(train, None), train, entities, 0, 0)


def gradients_of(tables):
    grads = {name: tables[name].grad for name in TRAINED}
    return {k: np.zeros(tables[k].shape) if v is None else v.numpy() for k, v in grads.items()}


def stepped(
    triples, negatives, group=None, train=TRAIN, hard=0, tables=None, met=None, domains=None
):
    tables = tables or random_tables()
    sampler = sampler_of(train, len(tables[text.ANCHORS]))
    head = RetrievalLoss(tables, train, sampler, group or Group(), Timers(), False, domains=domains)
    triples, negatives = triples.astype(np.int64), np.array(negatives, np.int64)
    batch = ContrastiveBatch(triples, weights_of(triples), negatives, np.random.default_rng(0))

    def features(ids, *_):
        ([] if met is None else met).append(ids)
        return (tables[text.ANCHORS][ids],) * 2

    return head.step(batch, features, hard), gradients_of(tables)


def weights_of(triples):
    return (1 + triples[:, 0] % 3).astype(np.float32)


def oracle(triples, negatives, takes=lambda *_: True):
    tables, facts = random_tables(), {*map(tuple, TRAIN.tolist())}
    candidates = {*triples[:, ::2].ravel().tolist(), *negatives}
    features, total = tables[text.ANCHORS], 0
    vectors = {c: oracle_vector(tables, features[c]) for c in candidates}
    for (h, r, t), weight in zip(triples.tolist(), weights_of(triples).tolist(), strict=True):
        for anchor, answer, is_turned in [(h, t, False), (t, h, True)]:
            query, loop = oracle_query(tables, features[anchor], r, is_turned)
            logits = {}
            for c in (c for c in candidates if takes(r, is_turned, c)):
                if c == answer or ((c, r, anchor) if is_turned else (anchor, r, c)) not in facts:
                    expected = len(triples) * np.sum(TRAIN[:, ::2] == c) / len(TRAIN)
                    missed = np.exp(-expected) * (1 - len(negatives) / (ENTITIES - 1))
                    logits[c] = query @ vectors[c] + (loop if c == anchor else -np.log(1 - missed))
            total += weight * (torch.stack([*logits.values()]).logsumexp(0) - logits[answer])
    (loss := total / (2 * len(triples))).backward()
    return loss.item(), gradients_of(tables)


def assert_same(found, wanted):
    assert found[0] == pytest.approx(wanted[0], abs=1e-10)
    for name, gradient in wanted[1].items():
        np.testing.assert_allclose(found[1][name], gradient, atol=1e-10)


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, len(TRAIN) - 1), min_size=1, max_size=8),
    st.sets(st.integers(0, ENTITIES - 2)),
)
def test_the_loss_and_gradients_are_those_of_a_loop_over_sets(positions, negatives):
    assert_same(stepped(TRAIN[positions], [*negatives]), oracle(TRAIN[positions], negatives))


def test_typed_negatives_leave_the_other_types_out_of_each_softmax():
    types = np.arange(ENTITIES) % 3
    names = numbered(ENTITIES), numbered(RELATIONS)
    graph = Graph(*names, {}, types=pa.array([str(each) for each in types]))
    own = TRAIN[:3]
    domains, every = Domains.of(graph, own, ""), range(ENTITIES - 1)

    def takes(relation, is_turned, entity):
        return types[entity] in types[own[own[:, 1] == relation, 0 if is_turned else 2]]

    assert_same(typed := stepped(own, every, domains=domains), oracle(own, every, takes))
    assert typed[0] < stepped(own, every)[0]


def test_with_every_entity_it_is_a_full_softmax_without_the_other_answers():
    sampler, every = sampler_of(TRAIN), range(ENTITIES - 1)
    assert sampler.batch(3, 5, -1).negatives.tolist() == [*every]
    assert not sampler.logq(np.array(every), 5, len(every)).any()
    assert_same(stepped(TRAIN[:5], every), oracle(TRAIN[:5], every))


def test_a_query_with_only_its_answer_left_has_no_loss_and_no_gradient():
    train = np.array([[h, 0, t] for h in range(3) for t in range(3)], np.int32)
    loss, gradients = stepped(train[[1, 5]], [], train=train)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_mined_negatives_score_high_and_are_no_answers():
    count, met = 200, []
    train = np.array(
        [[0, 0, t] for t in range(1, 40)] + [[k, 1, k] for k in range(count - 20)], np.int32
    )
    tables = random_tables(count)
    stale = tables[text.VECTORS].clone()
    stepped(train[:1], [], train=train, hard=400, tables=tables, met=met)
    wanted = set()
    for anchor, is_turned, known in [(0, False, range(1, 40)), (1, True, [0])]:
        scores = stale @ oracle_query(tables, tables[text.ANCHORS][anchor], 0, is_turned)[0]
        order = [c for c in scores.argsort(descending=True).tolist() if c < count - 20]
        wanted |= {*[c for c in order if c not in known][3:30]}
    assert {*met[1].tolist()} == wanted - {0, 1}
    assert_close(tables[text.VECTORS][1], oracle_vector(tables, tables[text.ANCHORS][1]).detach())


def test_typed_mining_finds_only_negatives_that_the_softmax_counts():
    count, met = 200, []
    train = np.array([[k, 0, k + 4] for k in range(0, count - 4, 4)], np.int32)
    train = np.vstack([train, [[k, 1, k] for k in range(count)]]).astype(np.int32)
    types = pa.array([str(k % 4) for k in range(count)])
    domains = Domains.of(Graph(numbered(count), numbered(RELATIONS), {}, types=types), train, "")
    own = {"train": train, "tables": random_tables(count), "domains": domains}
    stepped(train[:1], [], hard=100, met=met, **own)
    assert len(met[1]) > 20 and not (met[1] % 4).any()


def parts_of(sizes):
    triples = np.split(TRAIN[: sum(sizes)], np.cumsum(sizes)[:-1])
    return [(own, [2 * k, 2 * k + 7][: len(own)]) for k, own in enumerate(triples)]


@dataclass
class Ranks:
    cases: list
    folder: Path

    def run(self, group, report):
        for number, sizes in enumerate(self.cases):
            loss, gradients = stepped(*parts_of(sizes)[group.rank], group)
            np.savez(self.folder / f"{number}_{group.rank}", loss=loss, **gradients)


@pytest.mark.parametrize("cases", [[(4, 4), (1, 9)], [(3, 3, 3), (5, 2, 0), (0, 0, 2)]])
def test_ranks_give_the_loss_and_gradients_of_one_process_on_the_joined_batch(cases, tmp_path):
    run_job(Ranks(cases, tmp_path), len(cases[0]), 600, print)
    for number, sizes in enumerate(cases):
        ranks = [np.load(tmp_path / f"{number}_{rank}.npz") for rank in range(len(sizes))]
        summed = {name: sum(rank[name] for rank in ranks) for name in TRAINED}
        negatives = [each for _, own in parts_of(sizes) for each in own]
        for rank in ranks:
            assert_same((rank["loss"], summed), stepped(TRAIN[: sum(sizes)], negatives))
