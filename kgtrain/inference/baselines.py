"""Scorers that are not trained, and that a model should beat."""

import threading

import numpy as np

from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Side, Triples, find, runs
from kgtrain.core.scorer import Block, Prepared, Scorer
from kgtrain.data.known import Adjacency, pair_keys, query_keys, split_keys
from kgtrain.kernels.cpu.ranking import count_at_least, vote

BASELINES = {"frequency": "relation frequency", "neighbour_vote": "the shared-neighbour vote"}
MOST_TRIPLES = 20_000_000  # in training. Each takes about 100 bytes here.
_SCORES_AT_ONCE = 1 << 20
_LOWEST = -2.0  # the score of an entity that never answers the relation


class _Answers:
    """The training triples as answers for one side, by relation and then anchor."""

    def __init__(self, train: Triples, side: Side) -> None:
        keys = query_keys(train, side)
        order = np.argsort(keys)
        self._keys, self._answers = keys[order], train[order, ANSWER_COLUMN[side]]
        self._last: tuple[int, tuple[Ids, Ids, Ids]] | None = None

    def of(self, relation: int) -> tuple[Ids, Ids, Ids]:
        """Its facts' anchors, its pool of answers with a last that is none, and their places."""
        if (last := self._last) is None or last[0] != relation:
            own = slice(*np.searchsorted(self._keys, [relation << 32, relation + 1 << 32]))
            pool, choices = np.unique(self._answers[own].astype(np.int64), return_inverse=True)
            anchors = split_keys(self._keys[own])[0]
            self._last = last = relation, (anchors, np.append(pool, 2**31), choices)
        return last[1]


def baseline_scorers(train: Triples, entities: int, relations: int) -> dict[str, Scorer]:
    facts = {side: _Answers(train, side) for side in SIDES}
    graphs = zip(BASELINES, (None, Adjacency(train, entities)), strict=True)
    return {name: _Baseline(entities, relations, facts, graph) for name, graph in graphs}


class _Workspace(threading.local):
    def __init__(self, entities: int) -> None:
        self.firsts = np.full(entities, -1)
        self.scratch = np.zeros(entities, np.float32), np.empty(entities, np.int64)


class _Baseline(Scorer):
    """By votes, if there is a graph, and those with none by how often they answer the relation.

    Only the relation's own answers are scored, and all other entities tie below them.
    """

    ties, by_relation, block_scale = "realistic", True, 1 << 14  # counts tie often

    def __init__(
        self, entities: int, relations: int, facts: dict[Side, _Answers], graph: Adjacency | None
    ) -> None:
        super().__init__(entities, relations)
        self._facts, self._graph = facts, graph
        self._workspace = _Workspace(entities if graph else 0)

    def queries_at_once(self, side: Side, relation: int) -> int:
        return _SCORES_AT_ONCE // len(self._facts[side].of(relation)[1]) or 1

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        voters, pool, choices = self._facts[side].of(int(relations[0]))
        unvoted = np.append(-1 / np.bincount(choices), _LOWEST).astype(np.float32)
        votes = np.zeros((len(anchors), len(pool)), np.float32)
        if (graph := self._graph) and len(voters):
            firsts, starts = self._workspace.firsts, runs(voters)[:-1]
            firsts[voters[starts]] = starts
            facts = firsts, voters, choices
            vote(anchors, graph.starts, graph.others, *facts, *self._workspace.scratch, votes)
            firsts[voters[starts]] = -1
        return _PoolScores(np.where(votes > 0, votes, unvoted), pool, self.entities)


class _PoolScores(Prepared):
    """The last column stands for every entity outside the pool."""

    def __init__(self, values: Floats, pool: Ids, entities: int) -> None:
        super().__init__(
            lambda ids: values[:, _columns(pool, np.arange(entities) if ids is None else ids)]
        )
        self._values, self._pool = values, pool

    def pairs(self, queries: Ids, answers: Ids) -> Floats:
        return self._values[queries, _columns(self._pool, answers)]

    def count(self, block: Block, queries: Ids, thresholds: Floats) -> Ids:
        candidates, scores = block.candidates, self._values.copy()
        is_candidate = find(candidates, self._pool)[1]
        scores[:, ~is_candidate] = -np.inf
        masked = np.unique(pair_keys(*block.masked))
        places, rows = split_keys(masked)
        columns = _columns(self._pool, candidates[places])
        scores[rows, columns] = -np.inf
        outside = np.bincount(rows[columns == len(self._pool) - 1], minlength=len(scores))
        rest = len(candidates) - np.count_nonzero(is_candidate) - outside
        is_masked = find(np.append(-1, masked), pair_keys(queries, block.own))[1]
        competes = (block.own >= 0) & ~is_masked
        itself = competes & (self.pairs(queries, candidates[block.own]) >= thresholds)
        counts = rest[queries] * (thresholds <= _LOWEST) - itself
        for own, out in zip(thresholds, counts, strict=True):
            count_at_least(scores, queries, own, out)
        return counts


def _columns(pool: Ids, entities: Ids) -> Ids:
    places, found = find(pool, entities)
    return np.where(found, places, len(pool) - 1)
