"""Passes over the triples that sift them first, against Python's sets."""

from functools import partial
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core.arrays import ANCHOR_COLUMN, SIDES, blocks_of
from kgtrain.data import known
from kgtrain.data.graph import Graph, numbered
from kgtrain.data.holdout import among, is_seen_in_training

ROWS = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2), st.integers(0, 7)), max_size=20)


def as_triples(rows):
    return np.array(rows, np.int32).reshape(-1, 3)


@given(ROWS, ROWS, st.sampled_from([0, 2, 22]))
def test_a_sieve_loses_no_triple_and_adds_none(train, asked, bits):
    graph, triples = (
        Graph(numbered(8), numbered(3), {"train": as_triples(train)}),
        as_triples(asked),
    )
    ends, relations = {end for row in train for end in row[::2]}, {row[1] for row in train}
    with patch.multiple(known, _MOST_SIEVE_BITS=bits, blocks_of=partial(blocks_of, rows=3)):
        assert among(graph, triples, *graph.trained).tolist() == [row in train for row in asked]
        seen = [h in ends and r in relations and t in ends for h, r, t in asked]
        assert is_seen_in_training(graph, triples).tolist() == seen
        for side in SIDES:
            queries = {(row[ANCHOR_COLUMN[side]], row[1]) for row in asked}
            blocks = known.answering(graph.trained, side, known.query_keys(triples, side))
            found = [tuple(row) for block in blocks for row in block.tolist()]
            assert found == [row for row in train if (row[ANCHOR_COLUMN[side]], row[1]) in queries]
