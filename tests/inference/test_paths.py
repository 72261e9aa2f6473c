"""The paths that explain an answer, against a search of all that there are."""

from itertools import pairwise, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.data.graph import Graph, numbered
from kgtrain.inference.paths import Paths
from tests.support import random_triples


@given(st.integers(0, 999), st.integers(3, 12), st.integers(1, 30), st.integers(1, 9))
def test_paths_are_the_lightest_of_all_that_there_are(seed, entities, size, count):
    train = random_triples(size, entities, 2, seed)
    graph = Graph(numbered(entities), numbered(2), {"train": train})
    facts, (asked,) = {*map(tuple, train.tolist())}, random_triples(1, entities, 2, seed + 1)
    head, _, tail = asked.tolist()
    joined = {frozenset(fact[::2]) for fact in facts}
    weights = [0 for f in facts - {tuple(asked)} if {*f[::2]} == {head, tail}]
    others = {*range(entities)} - {head, tail}
    for stops in [*product(others), *((a, b) for a in others for b in others - {a})]:
        if head != tail and all(
            frozenset(step) in joined for step in pairwise([head, *stops, tail])
        ):
            weights.append(np.prod([np.sum(train[:, ::2] == stop) for stop in stops]))
    found, paths = [], Paths(graph, asked[None]).of(asked, count)
    for path in paths:
        stops = [head]
        for fact in path:
            assert tuple(fact) in facts and stops[-1] in fact[::2]
            stops.append(fact[2] if fact[0] == stops[-1] else fact[0])
        assert stops[-1] == tail
        found.append(np.prod(graph.degrees[stops[1:-1]]) * (len(path) > 1))
    assert found == sorted(weights)[:count] and len({*map(str, paths)}) == len(paths)
