"""Ranks by a mixture, whose scores come in whole rows, and its gain over the base."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    RELATION_COLUMN,
    SIDES,
    Ids,
    Side,
    Triples,
)
from kgtrain.inference.context import Grounds
from kgtrain.inference.evaluator import for_other_rankers
from kgtrain.inference.interpolation import Remembering
from kgtrain.inference.metrics import paired
from kgtrain.inference.scope import Scope

SPARSE = 10  # training triples, or fewer, of a query's own entity


class RowRanker:
    """A `Ranker`."""

    def __init__(self, grounds: Grounds) -> None:
        self._grounds = grounds

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        self._column, self._queries = ANSWER_COLUMN[side], np.zeros((len(anchors), 3), np.int32)
        self._queries[:, ANCHOR_COLUMN[side]], self._queries[:, RELATION_COLUMN] = (
            anchors,
            relations,
        )

    def rank(
        self, queries: Ids, answers: Ids, excluded: tuple[Ids, Ids], blocks: Iterable[Ids]
    ) -> Ids:
        is_out, ranks = np.ones(len(self._grounds.graph.entities), bool), np.empty_like(answers)
        for candidates in blocks:
            is_out[candidates] = False
        for part, scores in self._grounds.scans(self._column, self._queries):
            mine, is_struck = np.flatnonzero(np.isin(queries, part)), np.isin(excluded[0], part)
            rows = queries[mine] - part[0]
            true_scores = scores[rows, answers[mine]]
            scores[:, is_out] = -np.inf
            scores[excluded[0][is_struck] - part[0], excluded[1][is_struck]] = -np.inf
            for place, row, score in zip(mine, rows, true_scores, strict=True):
                is_rival = scores[row] >= score
                ranks[place] = 1 + np.count_nonzero(is_rival) - is_rival[answers[place]]
        return ranks


def mixed_ranks(
    source: Remembering,
    triples: Triples,
    known: Sequence[Triples],
    settings: EvalSettings,
    compute: ComputeSettings,
    scope: Scope,
) -> Ids:
    """Of triples that have been chosen already. NumPy's own threads do the work."""
    whole, alone = replace(settings, eval_percent=1.0), replace(compute, num_thread=1)
    evaluator = for_other_rankers(
        len(source.graph.entities), triples, known, whole, alone, 0, scope
    )
    return evaluator.ranks(lambda: RowRanker(source))


def sparse_only(grounds: Grounds, triples: Triples, ranks: Ids) -> Ids:
    anchors = triples[:, [ANCHOR_COLUMN[side] for side in SIDES]].T
    return ranks * (grounds.graph.degrees[anchors] <= SPARSE)


def comparison(source: Remembering, triples: Triples, ranks: Ids, base: Ids) -> dict[str, Any]:
    """In types that JSON has."""
    return {
        "kind": source.recall.kind,
        **source.mix.to_json(),
        "all": paired(ranks, base),
        "sparse": paired(sparse_only(source, triples, ranks), base),
    }
