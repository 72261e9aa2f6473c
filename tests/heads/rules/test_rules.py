"""Paths, rules and features, against counting them in the obvious way."""

from collections import Counter, defaultdict
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core.timers import Period
from kgtrain.heads.rules import mining
from kgtrain.heads.rules.evidence import FEATURES, Evidence
from kgtrain.heads.rules.graph import RuleGraph
from kgtrain.heads.rules.readable import RuleReader
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu import features
from tests.support import random_triples

ENTITIES, RELATIONS = 9, 2
GRAPHS = st.lists(
    st.tuples(*(st.integers(0, n - 1) for n in (ENTITIES, RELATIONS, ENTITIES))),
    min_size=1,
    max_size=14,
)


def graph_of(triples, entities=ENTITIES, relations=RELATIONS):
    return RuleGraph([np.array(triples, np.int32)], entities, relations)


def edges_of(triples):
    edges = defaultdict(set)
    for head, relation, tail in triples:
        edges[head].add((2 * relation, tail))
        edges[tail].add((2 * relation + 1, head))
    return edges


def simple_paths(edges, start, longest):
    """(relations, entities) of each."""
    found, level = [], [((), (start,))]
    for _ in range(longest):
        level = [
            ((*body, relation), (*stops, end))
            for body, stops in level
            for relation, end in edges[stops[-1]]
            if end not in stops
        ]
        found += level
    return found


def walked(graph, start, budgets):
    paths, _, bodies = graph.walk(start, np.array(budgets))
    for body, first, stop, length in bodies[1:].tolist():
        relations = tuple(body // graph.base**k % graph.base - 1 for k in range(length))[::-1]
        for path in range(first, stop):
            stops = []
            while path >= 0:
                stops, path = [paths[path, 0], *stops], paths[path, 1]
            yield relations, tuple(stops)


def mined(graph, threads=1):
    return mining.mine(graph, Threads(threads), Period())


def counts_of(rules):
    keys = rules.keys.tolist()
    return {
        (tuple(rules.body(key)), key % rules.base): tuple(own)
        for key, own in zip(keys, rules.counts.tolist(), strict=True)
    }


@given(GRAPHS, st.integers(0, ENTITIES - 1))
def test_a_walk_lists_every_path_that_repeats_no_entity(triples, start):
    expected = simple_paths(edges_of(triples), start, 5)
    assert sorted(walked(graph_of(triples), start, [5000] * 5)) == sorted(expected)


@given(GRAPHS, st.integers(0, ENTITIES - 1), st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_a_walk_keeps_to_its_budgets(triples, start, budgets):
    found = [*walked(graph_of(triples), start, budgets)]
    assert len({*found}) == len(found)
    assert {*found} <= {*simple_paths(edges_of(triples), start, len(budgets))}
    assert all(count <= budgets[n - 1] for n, count in Counter(len(p[0]) for p in found).items())


def test_a_walk_that_is_short_of_budget_avoids_the_hub():
    triples = [(0, 0, 1), (0, 0, 2), (2, 0, 3), *((1, 1, k) for k in range(4, 100))]
    ends = {stops[-1] for _, stops in walked(graph_of(triples, 100), 0, [10, 10])}
    assert ends == {1, 2, 3}


@given(GRAPHS)
def test_confidences_are_those_of_a_brute_force_count(triples):
    edges, graph = edges_of(triples), graph_of(triples)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mining, "_LEAST_BUDGET", mining.BUDGET)
        rules = mined(graph)
    pairs = defaultdict(set)
    for start in range(ENTITIES):
        for body, stops in simple_paths(edges, start, mining.LONGEST):
            pairs[body].add((start, stops[-1]))
    expected = {}
    for (body, joined), relation in product(pairs.items(), range(2 * RELATIONS)):
        support = sum((relation, y) in edges[x] for x, y in joined)
        asking = sum(any(own == relation for own, _ in edges[x]) for x, _ in joined)
        if support >= 2 and body != (relation,):
            expected[body, relation] = support, asking, len(joined)
    assert counts_of(rules) == expected
    for (body, relation), values in zip(counts_of(rules), rules.values, strict=True):
        support, asking, _ = expected[body, relation]
        mirrored = expected[tuple(step ^ 1 for step in body[::-1]), relation ^ 1]
        assert values[:2] == pytest.approx([support / (asking + 5), support / (mirrored[1] + 5)])


def test_rules_do_not_depend_on_the_threads_or_on_how_counts_are_merged(monkeypatch):
    graph = graph_of(random_triples(900, 100, 3), 100, 3)
    alone = counts_of(mined(graph))
    monkeypatch.setattr(mining, "_COUNTS_AT_ONCE", 10)
    assert len(alone) > 100 and counts_of(mined(graph, 3)) == alone


def test_a_graph_past_the_budget_is_mined_from_a_sample(monkeypatch):
    one_way = [(k, 0, 1000 + k) for k in range(1000)]
    graph = graph_of([*one_way, *((t, 1, h) for h, _, t in one_way)], 2000)
    monkeypatch.setattr(mining, "_WORK", 1400)  # a walk tries 7 paths, and half of the starts ask
    support, asking, _ = counts_of(mined(graph))[(3,), 0]
    assert 50 < support == asking < 200


def shortlisted(graph, rules, anchor, relation, shortlist, kept):
    evidence, shortlist = Evidence(graph, rules), np.array(shortlist)
    out = np.zeros((len(shortlist), FEATURES), np.float32)
    evidence.complete(anchor, relation, shortlist, kept, None, out)
    evidence.finish(anchor, relation, shortlist, np.zeros(len(shortlist), np.float32), out)
    assert not (graph.work.marks.any() or graph.work.by_relation[0].any())
    return shortlist.tolist(), out


@pytest.mark.parametrize("seed", range(5))
def test_features_are_those_of_a_brute_force_count(seed):
    triples = random_triples(70, 16, RELATIONS, seed).tolist()
    edges, graph, anchor, relation = edges_of(triples), graph_of(triples, 16), seed, seed % 4
    rules, known = mined(graph), {end for own, end in edges[anchor] if own == relation}
    confidences = dict(zip(counts_of(rules), rules.confidences, strict=True))
    candidates = sorted({*range(16)} - known)
    listed, out = shortlisted(graph, rules, anchor, relation, [*candidates, -1], len(candidates))
    assert listed == [*candidates, -1]
    paths = [*walked(graph, anchor, rules.budgets)]

    def having(edge):
        return {entity for entity in range(16) if edge in edges[entity]}

    for candidate, row in zip(candidates, out, strict=False):
        bodies = [body for body, stops in paths if stops[-1] == candidate]
        assert row[:4].tolist() == [sum(min(len(b), 4) == n for b in bodies) for n in (1, 2, 3, 4)]
        best = sorted([0, 0, 0, *(confidences.get((b, relation), 0) for b in {*bodies})])[:-4:-1]
        assert row[15:18] == pytest.approx(best)
        askers = having((relation, candidate))
        shares = [len(having(e) & askers) / (len(having(e)) + 5) for e in edges[anchor]]
        assert row[features.PATH_FEATURES] == pytest.approx(max(shares))
        shares = [len(having(e) & known) / (len(having(e)) + 5) for e in edges[candidate]]
        row = row[features.PATH_FEATURES + features.ANCHOR_FEATURES :]
        assert row[0] == pytest.approx(max(shares))
        assert row[11:13].tolist() == [len(edges[candidate]), len(askers)]


def families(count):
    """Relation 1 is two steps of relation 0, and the first family lacks its fact of that."""
    parents = [(3 * k + step, 0, 3 * k + step + 1) for k in range(count) for step in (0, 1)]
    return [*parents, *((3 * k, 1, 3 * k + 2) for k in range(1, count))]


def test_rules_put_their_best_on_a_shortlist_and_displace_the_last():
    graph = graph_of(families(20), 60)
    listed, out = shortlisted(graph, mined(graph), 0, 2, [50, 51, 52, 53], 3)
    assert listed == [50, 51, 52, 2] and out[3, 15] == pytest.approx(19 / 24)


def test_an_answer_is_supported_by_its_rule_and_a_fact_never_by_itself():
    graph = graph_of(families(20), 60)
    reader = RuleReader(graph, mined(graph))
    for anchor in (0, 3):
        (rule,) = reader.supporting(anchor, 2, anchor + 2, 5)
        assert (rule.body, rule.support, rule.confidence) == ((0, 0), 19, 19 / 24)
        assert rule.grounding == ((anchor, 0, anchor + 1), (anchor + 1, 0, anchor + 2))
    assert reader.supporting(0, 2, 5, 5) == []


def test_a_rule_with_a_constant_is_counted_alike_in_a_list_and_for_an_answer():
    triples = [*((k, 0, 20) for k in range(10)), *((k, 1, 21) for k in range(1, 8))]
    graph = graph_of(triples, 22)
    reader = RuleReader(graph, mined(graph))
    (listed,) = (rule for rule in reader.of_relation(1, 5) if rule.constants)
    assert listed[:5] == (7 / 15, 7, 2, (0,), (21, 20))
    (own,) = (rule for rule in reader.supporting(0, 2, 21, 5) if rule.constants)
    assert own == (7 / 14, 7, 2, (0,), (21, 20), ((0, 0, 20),))  # of the nine others
