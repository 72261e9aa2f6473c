"""The ranks of true answers among candidates that go by in blocks."""

from collections.abc import Iterable

import numpy as np

from kgtrain.arrays import Floats, Ids, find
from kgtrain.errors import KgtrainError
from kgtrain.kernels.counting import all_finite, count_at_least
from kgtrain.search.scorer import Scorer


def rank_answers(
    scorer: Scorer, queries: Ids, answers: Ids, excluded: tuple[Ids, Ids], blocks: Iterable[Ids]
) -> Ids:
    """1 + the number of other candidates that score at least as high as each true answer.

    Answer i belongs to the scorer's query `queries[i]`. `excluded` lists the (queries, entities)
    pairs that do not compete. Each block of candidates is sorted, and no candidate comes twice.
    """
    true_scores = _finite(scorer.scores(answers))[queries, np.arange(len(answers))]
    order = np.argsort(excluded[1])
    excluded_queries, excluded_entities = excluded[0][order], excluded[1][order]
    ranks = np.ones(len(answers), np.int64)
    for candidates in blocks:
        scores = _finite(scorer.scores(candidates))
        start, stop = np.searchsorted(excluded_entities, [candidates[0], candidates[-1] + 1])
        columns, found = find(candidates, excluded_entities[start:stop])
        scores[excluded_queries[start:stop][found], columns[found]] = -np.inf
        count_at_least(scores, queries, true_scores, ranks)
        columns, found = find(candidates, answers)
        ranks -= found & (scores[queries, columns] >= true_scores)  # it does not rival itself
    return ranks


def _finite(scores: Floats) -> Floats:
    if not all_finite(scores):
        raise KgtrainError("some scores are not finite, so the model cannot be ranked")
    return scores
