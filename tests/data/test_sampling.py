import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.settings import Settings
from kgtrain.data import partitions
from kgtrain.data.edges import ArrayEdgeSampler, EdgeOrder, edge_sampler, has_dgl
from kgtrain.data.graph import Graph, numbered
from kgtrain.heads.link.sampler import Sampler
from kgtrain.training.shared_graph import SharedGraph
from tests.support import random_triples

SETTINGS = Settings.pick({"batch_size": 10, "neg_sample_size": 4})


def sampler(triples, weights=None, seed=0, partition=0, **values):
    settings = SETTINGS.changed(seed=seed, **values)
    return Sampler(ArrayEdgeSampler(triples, weights), 50, settings, partition)


def same(a, b):
    return all(map(np.array_equal, vars(a).values(), vars(b).values()))


@given(st.integers(1, 300), st.integers(1, 12), st.integers(0, 99))
def test_a_random_partition_covers_each_edge_once_and_evenly(edges, parts, seed):
    sizes = np.bincount(partitions.partition_randomly(edges, parts, seed), minlength=parts)
    assert len(sizes) == parts and sizes.sum() == edges and np.ptp(sizes) <= 1


@given(st.lists(st.integers(0, 40), min_size=1, max_size=80).filter(any), st.integers(1, 30))
def test_a_relation_has_one_owner_unless_it_is_too_frequent(counts, parts):
    relations = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    np.random.default_rng(0).shuffle(relations)
    owners = partitions.partition_by_relation(relations, parts, 0)
    sizes, limit = np.bincount(owners, minlength=parts), len(relations) * min(0.05, 1 / parts)
    assert len(sizes) == parts and sizes.sum() == len(relations)
    assert np.ptp(sizes) <= max(1, limit) and (sizes.all() or len(relations) < parts)
    for relation, count in enumerate(counts):
        shares = np.bincount(owners[relations == relation], minlength=parts)
        assert np.ptp(shares) <= 1 if count > limit else shares.max() == count


def test_equally_frequent_relations_are_partitioned_strictly():
    relations = np.arange(400, dtype=np.int32) % 40
    owners = partitions.partition_by_relation(relations, 4, 0).reshape(10, 40)
    assert (owners == owners[0]).all() and np.bincount(owners[0]).tolist() == [10] * 4


@given(st.sampled_from([1, 2, 5, 12, 13, 127, 128, 129, 300]), st.integers(0, 9))
def test_each_side_sees_each_edge_once_a_pass_with_its_weight(edges, seed):
    triples = np.arange(edges, dtype=np.int32)[:, None] + np.array([0, 1000, 2000], np.int32)
    draws = sampler(triples, np.arange(edges, dtype=np.float32), seed)
    for turn, (side, anchor, answer) in enumerate([("tail", 0, 2000), ("head", 2000, 0)]):
        batches = [draws.batch(step) for step in range(turn, 2 * edges, 2)]
        for batch in batches:
            assert batch.side == side and batch.negatives.shape == (3, 4)  # rounded up to chunks
            columns = batch.anchors - anchor, batch.relations - 1000, batch.answers - answer
            assert (np.array(columns) == batch.weights).all()
        passes = np.concatenate([batch.weights for batch in batches]).reshape(12, edges)
        assert (np.sort(passes) == np.arange(edges)).all()
        assert edges < 12 or len(np.unique(passes, axis=0)) == 12


@given(st.integers(1, 3000), st.integers(0, 99), st.integers(0, 10**9))
def test_any_pass_of_an_order_is_a_permutation(edges, seed, number):
    positions = EdgeOrder(edges, seed).positions(number * edges, edges)
    assert np.array_equal(np.sort(positions), np.arange(edges))


def test_neighbours_in_an_order_are_unrelated():
    tenths = EdgeOrder(1_000_003, 0).positions(0, 200_000) * 10 // 1_000_003
    for gap in (1, 2, 1001):  # the last is the width of its grid
        pairs = np.bincount(10 * tenths[gap:] + tenths[:-gap])
        assert pairs == pytest.approx([2000] * 100, rel=0.1)


@pytest.mark.parametrize("rel_part", [False, True])
def test_partitions_hold_each_edge_once_with_its_weight_and_share_the_graphs_memory(rel_part):
    triples = random_triples(300, 50, 40)
    weights = (triples @ [1, 50, 2000]).astype(np.float32)
    graph = Graph(numbered(50), numbered(40), {"train": triples.copy()}, weights)
    shared = SharedGraph.partitioned(graph, SETTINGS.changed(rel_part=rel_part), 3)
    parts = [shared.partition(number) for number in range(3)]
    assert sorted(np.concatenate([part for part, _ in parts]).tolist()) == sorted(triples.tolist())
    for part, own in [*parts, (graph.splits["train"], graph.weights)]:
        assert len(part) > 80 and (part @ [1, 50, 2000] == own).all()
        assert np.shares_memory(part, graph.splits["train"])


def test_a_batch_follows_from_seed_partition_and_step():
    triples = random_triples(500, 50, 3)
    walked = sampler(triples)
    batches = [walked.batch(step) for step in range(6000)]
    assert all(same(sampler(triples).batch(step), batches[step]) for step in (5999, 0, 5460, 17))
    assert not same(sampler(triples, seed=1).batch(0), batches[0])
    assert not same(sampler(triples, partition=1).batch(0), batches[0])


def test_sorting_by_relation_only_reorders_a_batch():
    triples, weights = random_triples(500, 50, 5), np.arange(500, dtype=np.float32)
    grouped = sampler(triples, weights, model_name="TransR")
    for step in range(20):
        batches = grouped.batch(step), sampler(triples, weights).batch(step)
        first, second = (sorted(zip(*list(vars(b).values())[1:5], strict=True)) for b in batches)
        assert first == second and (np.diff(batches[0].relations) >= 0).all()


def test_negatives_are_uniform_over_all_entities():
    draws = sampler(np.zeros((1, 3), np.int32))
    counts = Counter(int(e) for step in range(5000) for e in draws.batch(step).negatives.flat)
    assert sorted(counts) == list(range(50))
    assert list(counts.values()) == pytest.approx([1200] * 50, rel=0.12)


@pytest.mark.parametrize(("count", "in_chunk"), [(7, False), (7, True), (0, True), (-1, False)])
def test_corrected_samples_estimate_the_sum_over_all_entities(count, in_chunk):
    random, triples = np.random.default_rng(0), random_triples(5000, 50, 3)
    triples[:, 2] = (50 * random.random(5000) ** 2).astype(int)  # hubs, on one side only
    terms = random.exponential(size=50)
    values = {"neg_sample_size": count, "neg_deg_sample": in_chunk, "chunk_size": 5}
    draws = sampler(triples, loss_genre="Softmax", **values)
    for turn in range(2):
        sums = []
        for batch in map(draws.batch, range(turn, 8000, 2)):
            candidates, weights = batch.negatives, np.exp(batch.logq)
            if in_chunk:  # as each chunk's first triple sees them
                candidates = np.hstack([batch.answers.reshape(2, 5)[:, 1:], candidates])
                weights = weights[:, 1:]
            sums += list((terms[candidates] * weights).sum(axis=1))
        assert np.mean(sums) == pytest.approx(terms.sum(), rel=0.02)
        assert (np.std(sums) < 1e-4) == (count == -1)


@pytest.mark.skipif(not has_dgl(), reason="DGL has no wheel for this platform")
@pytest.mark.parametrize("weighted", [False, True])
def test_dgl_is_the_default_and_draws_as_arrays_do(weighted):
    triples = random_triples(333, 50, 3)
    weights = np.linspace(1, 2, 333, dtype=np.float32) if weighted else None
    edges = edge_sampler(triples, weights, 50)
    assert type(edges.graph).__name__ == "DGLGraph"
    through_dgl, plain = Sampler(edges, 50, SETTINGS, 0), sampler(triples, weights)
    assert all(same(through_dgl.batch(step), plain.batch(step)) for step in range(100))


@pytest.mark.parametrize(("version", "is_used"), [("1.1.3+cu118", True), ("2.1.0", False)])
def test_only_a_dgl_that_imports_is_used(tmp_path, monkeypatch, version, is_used):
    (info := tmp_path / "dgl-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: dgl\nVersion: {version}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert has_dgl() == is_used
