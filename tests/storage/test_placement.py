"""Which rank gets each entity and each edge."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core import arrays
from kgtrain.data import partitions
from kgtrain.storage.shards import ListedPlacement, Placement
from tests.support import random_triples


@given(st.integers(1, 6), st.lists(st.integers(0, 5), min_size=1), st.integers(1, 9))
def test_a_placement_gives_each_rank_its_rows_in_order(ranks, owners, size):
    ids = np.arange(len(owners))
    with patch.object(arrays.blocks_of, "__defaults__", (size,)):
        listed = ListedPlacement(np.array(owners, np.int16) % ranks, ranks)
    for placement in (Placement(len(ids), ranks), listed):
        for rank in range(ranks):
            own = ids[placement.owners(ids) == rank]
            assert placement.places(own).tolist() == [*range(placement.count(rank))]
            assert placement.ids(rank, np.arange(len(own))).tolist() == own.tolist()


@given(st.integers(1, 200), st.integers(1, 5), st.integers(1, 7), st.integers(0, 99))
def test_edges_follow_their_tails_as_far_as_even_shares_allow(edges, count, ranks, seed):
    triples = random_triples(edges, 20, 1, seed)
    parts = np.random.default_rng(seed).integers(count, size=20).astype(np.int16)
    owners = partitions.partition_by_tail(triples, parts, ranks, seed)
    sizes = np.bincount(owners, minlength=ranks)
    assert len(sizes) == ranks and np.ptp(sizes) <= 1
    if ranks == parts.max() + 1:
        wanted = np.bincount(parts[triples[:, 2]], minlength=ranks)
        assert np.sum(owners == parts[triples[:, 2]]) == np.minimum(wanted, sizes).sum()


@given(st.integers(1, 300), st.integers(1, 7), st.integers(1, 50), st.integers(0, 99))
def test_edges_follow_their_answers_as_far_as_even_shares_allow(edges, ranks, size, seed):
    answers = np.sort(random_triples(edges, 20, 1, seed)[:, 2])
    with patch.object(arrays.blocks_of, "__defaults__", (size,)):
        owners = partitions.partition_by_answer(answers, np.zeros(20, bool), ranks, seed)
    wanted = Placement(20, ranks).owners(answers.astype(np.int64))
    sizes, counts = (np.bincount(each, minlength=ranks) for each in (owners, wanted))
    assert np.ptp(sizes) <= 1 and np.sum(owners == wanted) == np.minimum(counts, sizes).sum()


def test_edges_are_evened_among_billions(monkeypatch):
    """Only the first block of four billion edges is there."""
    owners = np.tile(np.array([0, 0, 0, 1], np.int16), 10_000)
    every = np.broadcast_to(np.int16(0), 4 * 10**9)
    monkeypatch.setattr(partitions, "counted", lambda *_: np.array([2001, 1999]) * 10**6)
    monkeypatch.setattr(partitions, "blocks_of", lambda _: [owners])
    partitions._with_even_edges(every, 2, np.random.default_rng(0))
    assert 10_002 < owners.sum() < 10_040


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ids_that_recur_in_a_pattern_are_spread_over_the_ranks(ranks):
    counts = np.bincount(Placement(10**5, ranks).owners(np.arange(1, 10**5, 2 * ranks)))
    assert len(counts) == ranks and counts.min() > 0.9 * counts.mean()
