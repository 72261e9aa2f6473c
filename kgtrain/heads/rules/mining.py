"""Path rules, and how they are counted.

A rule says that two entities which a path of certain relations joins have a certain relation. Its
*support* is the number of such pairs that do. Its *confidence* divides that by the pairs whose
first entity has the relation at all (AMIE's partial completeness), plus `PRIOR`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from kgtrain.core.arrays import Floats, Ids, find, runs
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Period
from kgtrain.heads.rules.graph import RuleGraph
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu import paths as kernels
from kgtrain.kernels.cpu.features import PRIOR
from kgtrain.kernels.cpu.paths import FIRST, LENGTH, STOP

LEAST_SUPPORT = 2
LONGEST, BUDGET = 6, 1 << 15  # of a path, and the paths of one length from one entity
_WORK = 6e8  # paths that mining may walk, in each of its two passes
_COUNTS = 4e7  # of support, that it may have to merge
_PILOT = 256  # entities whose walks tell the length and the cost
_EDGES_A_PATH, _LEAST_BUDGET = 4, 1 << 10  # a small graph has a smaller budget
_LAST = 8  # the longest paths have one such part of it
_MOST_RULES, _COUNTS_AT_ONCE, _COUNTS_OF_WALK = 1 << 21, 1 << 21, 1 << 18
_MOST_TYPED, _TYPED_ENTITIES = 512, 1 << 14


@dataclass(frozen=True)
class Rules:
    relations: int
    budgets: Ids  # the most paths of each length from one entity
    keys: Ids  # `body * base + relation`, sorted
    counts: Ids  # (rules, 3): the support, the pairs of the confidence, and all pairs of the body
    # Relations tell an entity's type. For the commonest: the share of the entities with the
    # column's that have the row's.
    typed: Ids
    shares: Floats

    @property
    def base(self) -> int:
        return 2 * self.relations + 1

    @property
    def longest(self) -> int:
        return len(self.budgets)

    @cached_property
    def confidences(self) -> np.ndarray:
        return self.counts[:, 0] / (self.counts[:, 1] + PRIOR)

    def body(self, key: int) -> list[int]:
        """The directed relations of a rule's path."""
        digits = [key // self.base**power % self.base for power in range(self.longest, 0, -1)]
        return [digit - 1 for digit in digits if digit]

    @cached_property
    def table(self) -> Ids:
        """A hash table of the bodies."""
        bodies = len(runs(self.keys // self.base))
        table = np.full((2 << bodies.bit_length(), 3), kernels.EMPTY)
        kernels.index_bodies(self.keys, self.base, table)
        return table

    @cached_property
    def values(self) -> Floats:
        """(rules, 4), as `kernels.features.fire` takes them."""
        rest, relations = np.divmod(self.keys, self.base)
        mirrored = np.zeros_like(rest)
        for _ in range(self.longest):
            rest, digits = np.divmod(rest, self.base)
            mirrored = np.where(digits, mirrored * self.base + (digits - 1 ^ 1) + 1, mirrored)
        confidences, (support, _, pairs) = self.confidences, self.counts.T
        places, is_rule = find(
            np.append(self.keys, 2**63 - 1), mirrored * self.base + (relations ^ 1)
        )
        theirs = np.append(confidences, 0)[places] * is_rule
        return np.stack([confidences, theirs, support / (pairs + PRIOR), support], 1, dtype="f4")

    def typical(self, relation: int) -> Floats:
        """For each directed relation, the share of the entities with it that have this one."""
        found = np.zeros(2 * self.relations, np.float32)
        if len(rows := np.flatnonzero(self.typed == relation)):
            found[self.typed] = self.shares[rows[0]]
        return found


def mine(graph: RuleGraph, threads: Threads, period: Period) -> Rules:
    """From all entities, or from a sample that the budget and the period allow.

    The result does not depend on the threads.
    """
    order = generator(0, Stream.RULES).permutation(np.flatnonzero(np.diff(graph.starts)))
    budgets = _budgets(graph, order[:_PILOT])
    empty = np.empty(0, np.int64), np.empty((0, 3), np.int64)
    rules = Rules(graph.relations, budgets, *empty, *_types(graph, order[:_TYPED_ENTITIES]))
    starts = order[: _afforded(graph, rules, order[:_PILOT])]
    shares = [starts[k :: threads.count] for k in threads.numbers]
    found = threads.map(partial(_support, graph, rules, period.share(0.5)), shares)
    keys, support = _summed(np.concatenate([counts for counts, _ in found])).T
    least = LEAST_SUPPORT
    if len(support) > _MOST_RULES:
        least = max(least, np.partition(support, -_MOST_RULES - 1)[-_MOST_RULES - 1] + 1)
    rules = replace(rules, keys=keys[support >= least])
    count = partial(_pairs, graph, rules, rules.table, period)
    pairs = sum(threads.map(count, [own for _, own in found]))
    return replace(rules, counts=np.column_stack([support[support >= least], pairs]))


def _budgets(graph: RuleGraph, starts: Ids) -> Ids:
    """Paths grow until a typical entity has many, and then the likeliest take one more step."""
    most = max(length for length in range(1, LONGEST + 1) if graph.base ** (length + 1) < 2**63)
    budget = min(max(len(graph.edges) // _EDGES_A_PATH, _LEAST_BUDGET), BUDGET)
    counts = np.zeros((max(len(starts), 1), most + 1))
    for own, start in zip(counts, starts.tolist(), strict=False):
        bodies = graph.walk(start, np.full(most, budget))[2]
        own[:] = np.bincount(bodies[:, LENGTH], bodies[:, STOP] - bodies[:, FIRST], most + 1)
    is_full = np.median(counts, axis=0) > budget // _LAST
    whole = next((length for length in range(2, most) if is_full[length]), most)
    return np.array([*[budget] * whole, budget // _LAST][:most])


def _afforded(graph: RuleGraph, rules: Rules, starts: Ids) -> int:
    paths = 1 + sum(graph.walk(start, rules.budgets)[2][-1, STOP] for start in starts.tolist())
    counts = 1 + sum(map(len, _counts(graph, rules, starts)))
    return int(len(starts) * min(_WORK / paths, _COUNTS / counts))


def _counts(graph: RuleGraph, rules: Rules, starts: Ids) -> Iterator[Ids]:
    """For each start, rows of a rule's key and of its support there."""
    work, out = graph.work, np.empty((_COUNTS_OF_WALK, 2), np.int64)
    links = np.empty(graph.degrees(starts).max(initial=0), np.int64)
    for start in starts.tolist():
        paths, _, bodies = graph.walk(start, rules.budgets)
        scratch = work.marks, links, work.by_relation
        yield out[: kernels.count_support(*graph.arrays, paths, bodies, *scratch, out)].copy()


def _support(graph: RuleGraph, rules: Rules, period: Period, starts: Ids) -> tuple[Ids, Ids]:
    """With the starts that it got to."""
    parts, waiting, done = [np.empty((0, 2), np.int64)], 0, 0
    for counts in _counts(graph, rules, starts):
        parts.append(counts)
        waiting, done = waiting + len(counts), done + 1
        if waiting > max(_COUNTS_AT_ONCE, len(parts[0])):
            parts, waiting = [_summed(np.concatenate(parts))], 0
        if period.is_over():
            break
    return _summed(np.concatenate(parts)), starts[:done]


def _summed(counts: Ids) -> Ids:
    """Rows of a key and a count, with each key once."""
    keys, values = counts[np.argsort(counts[:, 0])].T
    firsts = runs(keys)[: -1 if len(keys) else 0]
    return np.column_stack([keys[firsts], np.add.reduceat(values, firsts)])


def _pairs(graph: RuleGraph, rules: Rules, table: Ids, period: Period, starts: Ids) -> Ids:
    work, pairs = graph.work, np.zeros((len(rules.keys), 2), np.int64)
    for start in starts.tolist():
        paths, _, bodies = graph.walk(start, rules.budgets)
        scratch = work.marks, work.by_relation
        kernels.count_pairs(*graph.arrays, paths, bodies, rules.keys, table, *scratch, pairs)
        if period.is_cancelled():
            break
    return pairs


def _types(graph: RuleGraph, entities: Ids) -> tuple[Ids, Floats]:
    kinds = [np.unique(graph.edges_of(entity) >> 32) for entity in entities.tolist()]
    rows, columns = np.arange(len(kinds)).repeat([*map(len, kinds)]), np.concatenate(kinds)
    relations, counts = np.unique(columns, return_counts=True)
    typed = np.sort(relations[np.argsort(-counts, kind="stable")[:_MOST_TYPED]])
    places, is_typed = find(typed, columns)
    has = np.zeros((len(entities), len(typed)), np.float32)
    has[rows[is_typed], places[is_typed]] = 1
    both = has.T @ has
    return typed, (both + both.diagonal()[:, None] / len(has)) / (both.diagonal() + 1)
