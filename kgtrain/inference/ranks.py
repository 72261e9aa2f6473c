"""The ranks of true answers among candidates that go by in blocks."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Side, find
from kgtrain.core.errors import KgtrainError
from kgtrain.heads.link.fused_scorer import Scorer
from kgtrain.kernels.cpu.ranking import all_finite, count_at_least
from kgtrain.kernels.top import NOT_FINITE


class Ranker(Protocol):
    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        """As a `Scorer`."""

    def rank(
        self, queries: Ids, answers: Ids, excluded: tuple[Ids, Ids], blocks: Iterable[Ids]
    ) -> Ids:
        """1 + the number of other candidates that score at least as high as each true answer.

        Answer i belongs to query `queries[i]`. `excluded` lists the (queries, entities) pairs that
        do not compete. Each block of candidates is sorted, and no candidate comes twice.
        """


def with_excluded(
    blocks: Iterable[Ids], excluded: tuple[Ids, Ids]
) -> Iterator[tuple[Ids, tuple[Ids, Ids]]]:
    """Each block, with the (rows, columns) of its scores that do not compete."""
    order = np.argsort(excluded[1])
    queries, entities = excluded[0][order], excluded[1][order]
    for candidates in blocks:
        start, stop = np.searchsorted(entities, [candidates[0], candidates[-1] + 1])
        columns, found = find(candidates, entities[start:stop])
        yield candidates, (queries[start:stop][found], columns[found])


class HostRanker:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        self._scorer.ask(side, anchors, relations)

    def rank(
        self, queries: Ids, answers: Ids, excluded: tuple[Ids, Ids], blocks: Iterable[Ids]
    ) -> Ids:
        true_scores = _finite(self._scorer.scores(answers))[queries, np.arange(len(answers))]
        ranks = np.ones(len(answers), np.int64)
        for candidates, struck in with_excluded(blocks, excluded):
            scores = _finite(self._scorer.scores(candidates))
            scores[struck] = -np.inf
            count_at_least(scores, queries, true_scores, ranks)
            columns, found = find(candidates, answers)
            ranks -= found & (scores[queries, columns] >= true_scores)  # it does not rival itself
        return ranks


def _finite(scores: Floats) -> Floats:
    if not all_finite(scores):
        raise KgtrainError(NOT_FINITE)
    return scores
