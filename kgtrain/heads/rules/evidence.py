"""What the rules and the graph say of the candidates for a query, as features."""

import threading
from functools import lru_cache

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Mask
from kgtrain.heads.rules.graph import RuleGraph
from kgtrain.heads.rules.mining import Rules
from kgtrain.kernels.cpu import features as kernels
from kgtrain.kernels.cpu.paths import EMPTY

_ANCHOR = kernels.PATH_FEATURES
_CANDIDATE = _ANCHOR + kernels.ANCHOR_FEATURES
FEATURES = _CANDIDATE + kernels.CANDIDATE_FEATURES
# A feature enters as the logarithm of itself plus this: about the least value that matters.
_COUNT, _SHARE, _SMALL = 1.0, 0.01, 1e-5
FLOORS = np.array(
    [*[_COUNT] * 4, *[_SMALL] * 4, 1e-4, 1e-4, _COUNT, *[0.003] * 7, _COUNT, _COUNT]
    + [0.003] * 5 + [1e-4, 1e-4]
    + [_SHARE] * 8 + [1e-3] * 3 + [_SHARE] * 2
    + [*[_SHARE] * 5, _COUNT, 0.003, *[_SHARE] * 4, *[_COUNT] * 9],
    np.float32,
)  # fmt: skip


class _Workspace(threading.local):
    def __init__(self, paths: int) -> None:
        self.fired = np.empty((paths, kernels.FIRED_COLUMNS), np.float32)
        self.reached, self.votes = np.empty(paths, np.int64), np.empty(paths, np.float32)
        self.items, self.rarest = np.full((kernels.ITEM_SLOTS, 3), EMPTY), np.empty((64, 3), int)
        self.weights = np.empty((64, 2), np.float32)
        self.used = np.empty(kernels.ITEM_SLOTS // 2, np.int64)


class Evidence:
    """The rules may have been mined on another graph of the same relations."""

    def __init__(self, graph: RuleGraph, rules: Rules) -> None:
        self.graph, self.rules = graph, rules
        self._index = rules.keys, rules.table, rules.values
        self._typical = lru_cache(16)(rules.typical)
        self._work = _Workspace(int(rules.budgets.sum()) + 1)

    def complete(
        self,
        anchor: int,
        relation: int,
        shortlist: Ids,
        kept: int,
        allowed: Mask | None,
        out: Floats,
    ) -> None:
        """Put the rules' best, of the `allowed` entities, in a shortlist after its first `kept`.

        `out` is (candidates, FEATURES), and gets those that need no scores.
        """
        graph, rules, work, marks = self.graph, self.rules, self._work, self.graph.work.marks
        walk = graph.walk(anchor, rules.budgets)
        scratch = marks, work.fired, work.reached, work.votes
        arguments = *graph.arrays, relation, rules.base, *walk, *self._index, *scratch
        count = kernels.fire(*arguments)
        reached, votes = work.reached[:count], work.votes[:count]
        if allowed is not None:
            votes *= allowed[reached]
        heap = np.empty(len(shortlist) - kept, np.float32), np.empty(len(shortlist) - kept, int)
        kernels.add_by_votes(reached, votes, kept, marks, *heap, shortlist)
        kernels.path_features(*walk, work.fired, shortlist, marks, out[:, :_ANCHOR])
        query = *graph.arrays, anchor, relation, shortlist
        kernels.anchor_constants(
            *query, marks, work.rarest, work.weights, out[:, _ANCHOR:_CANDIDATE]
        )

    def finish(
        self, anchor: int, relation: int, shortlist: Ids, shares: Floats, out: Floats
    ) -> None:
        """The other features, given each candidate's probability by the scores."""
        query, work = (*self.graph.arrays, anchor, relation, shortlist), self._work
        scratch = self.graph.work.marks, work.items, work.used
        typical = self._typical(relation ^ 1)
        kernels.candidate_constants(*query, shares, typical, *scratch, out[:, _CANDIDATE:])
