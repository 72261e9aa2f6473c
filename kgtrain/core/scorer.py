"""The one interface to scores, for heads, baselines and mixtures alike.

A *query* is a triple with one `column` missing. What stands in that column is passed over.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    RELATION_COLUMN,
    SIDE_OF,
    SIDES,
    Floats,
    Ids,
    Rows,
    Side,
    Triples,
    answered,
    blocks_of,
)
from kgtrain.core.errors import require

NOT_FINITE = "some scores are not finite, so the model cannot be ranked"
_PAIRS_AT_ONCE, _TRIPLES_AT_ONCE = 1 << 17, 256

Ties = Literal["pessimistic", "realistic", "optimistic"]
# An index. For some queries of a side, it gives at least so many entities, or None for all.
Near = Callable[[Side, Ids, Ids, int], Ids | None]


class Block(NamedTuple):
    """Sorted candidates, and which of their (queries, candidates) scores do not count."""

    candidates: Ids
    masked: tuple[Ids, Ids]  # rows and columns
    own: Ids  # for each answer, its column, or -1


class Prepared:
    """Some queries of one side, ready to meet candidates. It serves one thread."""

    # Set where the scores should not be made on the host. It takes a block, each answer's query and
    # (k, answers) thresholds, and returns how many candidates reach each.
    count: Callable[[Block, Ids, Floats], Ids] | None = None

    def __init__(self, scores: Callable[[Ids | None], Floats]) -> None:
        """`scores` gives (queries, candidates) for some candidates, or for all. The caller may
        change them, and the thread's next call may overwrite them.
        """
        self.scores = scores

    @classmethod
    def of_rows(cls, rows: Floats) -> "Prepared":
        """From the scores of all candidates."""
        return cls(lambda ids: rows.copy() if ids is None else rows.take(ids, axis=1))

    def scores_near(self, candidates: Ids, queries: Ids, thresholds: Floats) -> Floats:
        """As `scores`, but one may be rough if that leaves it on the same side of each threshold.

        `thresholds[i]` is for query `queries[i]`, and the next float above it counts as one too.
        """
        return self.scores(candidates)

    def pairs(self, queries: Ids, answers: Ids) -> Floats:
        """Each answer's score for its query, as `scores` gives it."""
        return self.scores(answers)[queries, np.arange(len(answers))]


class Scorer(ABC):
    """Higher is likelier. Threads may share one. Only `prepare` must be written."""

    ties: Ties = "pessimistic"  # so a pair's score must not depend on the block it stands in
    by_relation = False  # whether ranking should prepare one relation's queries at a time
    has_threads = False  # of its own, so ranking starts none
    block_scale = 1  # ranking gives it so many times the usual candidates at once
    dimension, slowness = 400, 1  # a pair takes as long as that many products of this dimension
    sides: Sequence[Side] = SIDES  # whose mean is the score of a whole triple
    # If the best answers are the rows that are nearest to `vectors`: those rows, and the measure.
    search: tuple[Floats, str] | None = None

    def __init__(self, entities: int, relations: int) -> None:
        self.entities, self.relations = entities, relations

    @abstractmethod
    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        """The queries that ask for that side of these anchors and relations."""

    def queries_at_once(self, side: Side, relation: int) -> int:
        """The most that `prepare` should be given, from one of this relation on."""
        return sys.maxsize

    def others(self) -> list["Scorer"]:
        """Scorers of the same parameters that say something more, for a reranker."""
        return []

    def vectors(self, side: Side, anchors: Ids, relations: Ids) -> Floats:
        """Of queries, for a `search`."""
        raise NotImplementedError

    def searching(self, near: Near) -> "Scorer":
        """Itself, or one that asks an index wherever it would score all entities."""
        return self

    def searched(
        self, side: Side, anchors: Ids, relations: Ids, count: int, near: Near
    ) -> Ids | None:
        """Sorted entities, among which each query's best `count` should be. None stands for all."""
        return near(side, anchors, relations, count)

    def answer_scores(self, side: Side, triples: Triples) -> np.ndarray:
        """Of each triple's answer for that side, and in float64 where the scorer can."""
        parts: list[np.ndarray] = [np.empty(0)]
        for block in blocks_of(triples, min(_TRIPLES_AT_ONCE, self.queries_at_once(side, 0))):
            answers = block[:, ANSWER_COLUMN[side]].astype(np.int64)
            prepared = self.prepare(side, *queries_of(block, side))
            parts.append(prepared.pairs(np.arange(len(block)), answers))
        return np.concatenate(parts)

    def candidates(self, column: int) -> int:
        return self.relations if column == RELATION_COLUMN else self.entities

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        """(queries, candidates), of which None stands for all. Relations are tried one by one."""
        if column == RELATION_COLUMN:
            return self._one_by_one(column, queries, candidates)
        side = SIDE_OF[column]
        return finite(self.prepare(side, *queries_of(queries, side)).scores(candidates))

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        """Of each as an answer for `column`, rounded once: the same however it was found."""
        sides = self.sides if column == RELATION_COLUMN else [SIDE_OF[column]]
        total = np.sum([self.answer_scores(side, triples) for side in sides], axis=0)
        return finite((total / len(sides)).astype(np.float32))

    def _one_by_one(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        ids = np.arange(self.candidates(column)) if candidates is None else candidates
        scores = np.empty((len(queries), len(ids)), np.float32)
        for part in blocks_of(np.arange(len(queries)), max(1, _PAIRS_AT_ONCE // len(ids))):
            triples = answered(queries[part].repeat(len(ids), 0), column, np.tile(ids, len(part)))
            scores[part] = self.exact(triples, column).reshape(len(part), -1)
        return scores


class PartialTable:
    """Stands for a table of so many rows, of which only some are here, at their `places`."""

    def __init__(self, rows: Floats, length: int, places: Callable[[Ids], Ids]) -> None:
        self.rows, self.places, self.shape = rows, places, (length, rows.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, ids: Ids) -> Floats:
        return self.rows[self.places(ids)]


def located(table: Any, ids: Ids) -> Rows:
    """In place, unless the table is on disk."""
    if isinstance(table, PartialTable):
        return Rows(table.rows, table.places(ids))
    if isinstance(table, np.ndarray):
        return Rows(table, ids)
    return Rows(table[ids], np.arange(len(ids)))


def queries_of(triples: Triples, side: Side) -> tuple[Ids, Ids]:
    """The anchors and the relations."""
    return triples[:, ANCHOR_COLUMN[side]].astype(np.int64), triples[:, 1].astype(np.int64)


def as_queries(side: Side, anchors: Ids, relations: Ids) -> Triples:
    queries = np.zeros((len(anchors), 3), np.int32)
    queries[:, ANCHOR_COLUMN[side]], queries[:, RELATION_COLUMN] = anchors, relations
    return queries


def finite(scores: Floats) -> Floats:
    require(bool(np.isfinite(scores).all()), NOT_FINITE)
    return scores
