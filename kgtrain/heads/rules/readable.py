"""Rules for people: the best of a relation, and those that support one answer."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kgtrain.core.arrays import Ids, best, find, spans
from kgtrain.data.graph import Graph, shown_entity, shown_relation
from kgtrain.heads.rules.graph import RuleGraph
from kgtrain.heads.rules.mining import LEAST_SUPPORT, Rules
from kgtrain.kernels.cpu.features import PRIOR
from kgtrain.kernels.cpu.paths import BODY, END, FIRST, LOW, PARENT, STOP

LEAST_CONFIDENCE = 0.05  # of a rule that counts as support
_BY_STEP = 0.97  # of rules that are about as sure, the shortest is shown first
_MOST_EDGES = 64  # of an entity, whose rules with a constant are tried
_MOST_CONSTANTS, _MOST_COUNTED = 100, 1 << 22  # of a relation; and edges, for one of those
Fact = tuple[int, int, int]


class Rule(NamedTuple):
    """In directed relations. With `constants` it is relation(X, first) <- body(X, second)."""

    confidence: float
    support: int
    relation: int
    body: tuple[int, ...]
    constants: tuple[int, ...] = ()
    grounding: tuple[Fact, ...] = ()

    def row(self, graph: Graph) -> dict[str, Any]:
        """X is always the head of the fact that it concludes, and Y the tail."""
        own, other = ("Y", "X") if self.relation & 1 else ("X", "Y")
        if self.constants:
            first, second = (shown_entity(graph, entity) for entity in self.constants)
            atoms = [(own, self.relation, first), (own, self.body[0], second)]
        else:
            stops = [own, *"ABCDE"[: len(self.body) - 1][:: 1 if own == "X" else -1], other]
            steps = [*zip(stops, self.body, stops[1:], strict=False)]
            atoms = [(own, self.relation, other), *steps[:: 1 if own == "X" else -1]]
        facts = (_fact(*atom) for atom in atoms)
        head, *body = (f"{shown_relation(graph, r)}({h}, {t})" for h, r, t in facts)
        text, confidence = f"{head} <- {', '.join(body)}", float(f"{self.confidence:.3g}")
        return {"confidence": confidence, "support": self.support, "rule": text}


def _fact(start: Any, relation: int, end: Any) -> tuple[Any, int, Any]:
    return (end, relation >> 1, start) if relation & 1 else (start, relation >> 1, end)


def _surest(rules: list[Rule], count: int) -> list[Rule]:
    return sorted(rules, key=lambda rule: -rule.confidence * _BY_STEP ** len(rule.body))[:count]


class RuleReader:
    def __init__(self, graph: RuleGraph, rules: Rules) -> None:
        self._graph, self._rules = graph, rules

    def of_relation(self, relation: int, count: int) -> list[Rule]:
        """The surest path rules, and then as many with a constant.

        A path rule has a confidence from each end. It stands once, with the higher.
        """
        paths: dict[tuple[int, ...], Rule] = {}
        places = np.flatnonzero(self._heads >> 1 == relation)
        for place in places[best(self._merits(places), 2 * count)].tolist():
            rule = self._path_rule(place)
            mirrored = tuple(step ^ 1 for step in rule.body[::-1])
            paths.setdefault(mirrored if rule.relation & 1 else rule.body, rule)
        constants = [r for back in (0, 1) for r in self._constant_rules(2 * relation + back, count)]
        return [*paths.values()][:count] + _surest(constants, count)

    def supporting(self, anchor: int, relation: int, answer: int, count: int) -> list[Rule]:
        """The surest, each with a grounding. None rests on the fact itself."""
        found = [*self._paths(anchor, relation, answer, count)]
        found += self._constants(anchor, relation, answer)
        found += self._constants(answer, relation ^ 1, anchor)
        return _surest([rule for rule in found if rule.confidence >= LEAST_CONFIDENCE], count)

    @cached_property
    def _heads(self) -> Ids:
        return self._rules.keys % self._rules.base

    @cached_property
    def _edge_counts(self) -> tuple[Ids, Ids]:
        """Each distinct edge, and the entities that have it."""
        return np.unique(self._graph.edges, return_counts=True)

    def _merits(self, places: Ids) -> np.ndarray:
        rules = self._rules
        lengths = (rules.base ** np.arange(1, rules.longest + 1)).searchsorted(rules.keys[places])
        return rules.confidences[places] * _BY_STEP**lengths

    def _path_rule(self, place: int) -> Rule:
        rules, key = self._rules, int(self._rules.keys[place])
        confidence, support = float(rules.confidences[place]), int(rules.counts[place, 0])
        return Rule(confidence, support, key % rules.base, (*rules.body(key),))

    def _paths(self, anchor: int, relation: int, answer: int, count: int) -> Iterator[Rule]:
        rules = self._rules
        paths, weights, bodies = self._graph.walk(anchor, rules.budgets)
        last = bodies[-1, STOP]
        ends = np.flatnonzero((paths[:last, END] == answer) & (weights[:last] > 0))
        ends = ends[np.argsort(-weights[ends], kind="stable")]  # so hubs ground a rule last
        keys = (
            bodies[bodies[:, FIRST].searchsorted(ends, "right") - 1, BODY] * rules.base + relation
        )
        keys, firsts = np.unique(keys, return_index=True)
        if not len(rules.keys):
            return
        places, is_rule = find(rules.keys, keys)
        is_rule &= rules.confidences[places] >= LEAST_CONFIDENCE
        for k in best(np.where(is_rule, self._merits(places), -np.inf), count).tolist():
            rule, stops, path = self._path_rule(places[k]), list[int](), ends[firsts[k]]
            while path >= 0:
                stops, path = [int(paths[path, END]), *stops], paths[path, PARENT]
            yield rule._replace(grounding=(*map(_fact, stops, rule.body, stops[1:]),))

    def _constants(self, entity: int, relation: int, constant: int) -> Iterator[Rule]:
        """Counted without the entity itself."""
        graph = self._graph
        others = graph.answers(constant, relation ^ 1)
        others, own = others[others != entity], graph.edges_of(entity)
        for edge in own[:: 1 + len(own) // _MOST_EDGES].tolist() if len(others) else ():
            body, end = edge >> 32, edge & LOW
            sharing = graph.answers(end, body ^ 1)
            support = int(find(*sorted([others, sharing], key=len, reverse=True))[1].sum())
            if support >= LEAST_SUPPORT and end != constant:  # or a path rule says the same
                figures = support / (len(sharing) - 1 + PRIOR), support
                grounding = (_fact(entity, body, end),)
                yield Rule(*figures, relation, (body,), (constant, end), grounding)

    def _constant_rules(self, relation: int, count: int) -> Iterator[Rule]:
        """For the relation's commonest answers."""
        graph, (edges, sizes) = self._graph, self._edge_counts
        own = slice(*edges.searchsorted([relation << 32, relation + 1 << 32]))
        common = np.where(sizes[own] >= LEAST_SUPPORT, sizes[own], -np.inf)
        for head in edges[own][best(common, _MOST_CONSTANTS)].tolist():
            members = graph.answers(head & LOW, relation ^ 1)
            if (degrees := graph.degrees(members)).sum() > _MOST_COUNTED:
                continue
            theirs = graph.edges[spans(graph.starts[members], degrees)[1]]
            bodies, support = np.unique(theirs[theirs & LOW != head & LOW], return_counts=True)
            bodies, support = (each[support >= LEAST_SUPPORT] for each in (bodies, support))
            confidences = support / (sizes[edges.searchsorted(bodies)] + PRIOR)
            for k in best(confidences, count).tolist():
                body, constants = (int(bodies[k] >> 32),), (head & LOW, int(bodies[k] & LOW))
                yield Rule(float(confidences[k]), int(support[k]), relation, body, constants)
