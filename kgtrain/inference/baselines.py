"""Rankers that are not trained, and that a model should beat."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise

import numpy as np

from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Side, Triples, find, runs
from kgtrain.data.known import Adjacency, query_keys, split_keys
from kgtrain.inference.ranks import Ranker
from kgtrain.kernels.cpu.ranking import count_at_least, vote

BASELINES = {"frequency": "relation frequency", "neighbour_vote": "the shared-neighbour vote"}
MOST_TRIPLES = 20_000_000  # in training. Each takes about 100 bytes here.
_SCORES_AT_ONCE = 1 << 20


class _Facts:
    """The training triples as answers for one side, by relation and then anchor."""

    def __init__(self, train: Triples, side: Side) -> None:
        keys = query_keys(train, side)
        order = np.argsort(keys)
        self._keys, self._answers = keys[order], train[order, ANSWER_COLUMN[side]]
        self._last: tuple[int, tuple[Ids, Ids, Ids]] | None = None

    def of(self, relation: int) -> tuple[Ids, Ids, Ids]:
        """Its facts' anchors, its distinct answers, and each fact's place among those."""
        if (last := self._last) is None or last[0] != relation:
            own = slice(*np.searchsorted(self._keys, [relation << 32, relation + 1 << 32]))
            pool, choices = np.unique(self._answers[own], return_inverse=True)
            self._last = last = relation, (split_keys(self._keys[own])[0], pool, choices)
        return last[1]


def baseline_rankers(train: Triples, entities: int) -> dict[str, Callable[[], Ranker]]:
    facts = {side: _Facts(train, side) for side in SIDES}
    graphs = None, Adjacency(train, entities)
    return {
        name: partial(_Baseline, facts, graph)
        for name, graph in zip(BASELINES, graphs, strict=True)
    }


class _Baseline:
    """By votes, if there is a graph, and those with none by how often they answer the relation.

    Half of the candidates that tie with the true answer count against it: counts tie often.
    """

    def __init__(self, facts: dict[Side, _Facts], graph: Adjacency | None) -> None:
        self._facts, self._graph = facts, graph
        entities = len(graph.starts) - 1 if graph else 0
        self._firsts = np.full(entities, -1)
        self._room = np.zeros(entities, np.float32), np.empty(entities, np.int64)

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        self._side, self._anchors, self._relations = side, anchors, relations

    def rank(
        self, queries: Ids, answers: Ids, excluded: tuple[Ids, Ids], blocks: Iterable[Ids]
    ) -> Ids:
        candidates = np.sort(np.concatenate([[-1], *blocks]))
        pairs = np.unique(excluded[0] << 32 | excluded[1])
        is_struck = np.isin(queries << 32 | answers, pairs)
        struck, owners = split_keys(pairs[find(candidates, split_keys(pairs)[0])[1]])
        competes = find(candidates, answers)[1] & ~is_struck
        left = len(candidates) - 1 - np.bincount(owners, minlength=len(self._anchors))
        above, level = np.zeros(len(answers), np.int64), left[queries]
        for first, last in pairwise(runs(self._relations)):
            voters, pool, choices = self._facts[self._side].of(int(self._relations[first]))
            if not len(pool):
                continue
            is_out = ~find(candidates, pool)[1]
            for start in range(first, last, step := max(1, _SCORES_AT_ONCE // len(pool))):
                stop = min(start + step, last)
                scores = self._scores(self._anchors[start:stop], voters, choices)
                own = np.flatnonzero((start <= queries) & (queries < stop))
                rows, (columns, has_score) = queries[own] - start, find(pool, answers[own])
                lowest = np.float32(-2)  # that of an entity which never answers the relation
                true = np.where(has_score, scores[rows, columns], lowest)
                scores[:, is_out] = -np.inf
                mine = slice(*np.searchsorted(owners, [start, stop]))
                columns, found = find(pool, struck[mine])
                scores[owners[mine][found] - start, columns[found]] = -np.inf
                counts = np.zeros((2, len(own)), np.int64)
                count_at_least(scores, rows, np.nextafter(true, np.inf), counts[0])
                count_at_least(scores, rows, true, counts[1])
                above[own], level[own[has_score]] = counts[0], counts[1, has_score]
        return 1 + above + (level - competes - above + 1) // 2

    def _scores(self, anchors: Ids, voters: Ids, choices: Ids) -> Floats:
        unvoted = (-1 / np.bincount(choices)).astype(np.float32)
        votes = np.zeros((len(anchors), len(unvoted)), np.float32)
        if graph := self._graph:
            firsts = runs(voters)[:-1]
            self._firsts[voters[firsts]] = firsts
            facts = self._firsts, voters, choices
            vote(anchors, graph.starts, graph.others, *facts, *self._room, votes)
            self._firsts[voters[firsts]] = -1
        return np.where(votes > 0, votes, unvoted)
