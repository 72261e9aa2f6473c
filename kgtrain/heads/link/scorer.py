"""The link head's scores in NumPy, which is there at once. Ranking has faster kinds of this."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import (
    ANSWER_COLUMN,
    OTHER_SIDE,
    SIDES,
    Floats,
    Ids,
    Side,
    Triples,
    blocks_of,
    runs,
)
from kgtrain.core.scorer import Prepared, Scorer, as_queries, finite, queries_of
from kgtrain.heads.base import Arrays
from kgtrain.kernels.scan import Scan, exactly
from kgtrain.kernels.scores import bounded, project, query, scored

_FLOATS_AT_ONCE = 1 << 17


class LinkScorer(Scorer):
    def __init__(self, spec: ScoreSpec, tables: Arrays) -> None:
        super().__init__(len(tables[ENTITIES]), len(tables[RELATIONS]) // (1 + spec.inverse))
        self._given, self._tables, self._scan = (
            spec,
            tables,
            Scan(tables[ENTITIES], spec.comparator),
        )
        # With inverse relations the two ends have their own scores.
        self.sides, self.by_relation = SIDES[: 1 + spec.inverse], spec.projected
        if spec.model.query and not (spec.projected or spec.model.is_scaled):
            self.search = tables[ENTITIES], spec.comparator
        slowness = 1000 if spec.own else 1 if spec.comparator in ("dot", "l2") else 8
        self.dimension, self.slowness = spec.query_dim, slowness + spec.entity_dim * spec.projected

    @cached_property
    def _spec(self) -> ScoreSpec:
        """With its module's weights. That loads PyTorch, so it waits until there is a question."""
        if not self._given.has_module:
            return self._given
        from kgtrain.heads.link.modules import for_scoring

        return for_scoring(self._given, self._tables)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        spec = self._spec
        if spec.own:
            queries = as_queries(side, anchors, relations)
            return Prepared(partial(self._one_by_one, ANSWER_COLUMN[side], queries))
        vectors = self.vectors(side, anchors, relations)

        def scores(candidates: Ids | None) -> Floats:
            if not spec.projected:
                return self._bounded(self._scan.scores(vectors, candidates))
            count = self.entities if candidates is None else len(candidates)
            found = np.empty((len(anchors), count), np.float32)
            for part, _, relation in self._parts(side, relations):
                matrix = partial(project, projections=self._tables[PROJECTIONS][relation])
                found[part] = self._scan.scores(vectors[part], candidates, matrix)
            return self._bounded(found)

        return Prepared(scores)

    def others(self) -> list[Scorer]:
        spec = self._given
        is_two_way = spec.model.query and not spec.model.is_one_way
        return [_FromOtherEnd(spec, self._tables)] if spec.inverse and is_two_way else []

    def _operator(self, side: Side, relations: Ids) -> tuple[Side, Ids]:
        """The operator's side, and the relations' rows."""
        return self._spec.directed(side, relations, len(self._tables[RELATIONS]))

    def _directed(self, side: Side, relations: Ids) -> tuple[Side, Ids]:
        """For ranking, whose scorers project a block of candidates once for all its queries."""
        assert not self.by_relation or (relations == relations[0]).all(), "one relation at a time"
        return self._operator(side, relations)

    def _bounded(self, compared: Floats) -> Floats:
        """A limit would hide an overflow."""
        spec = self._spec
        return bounded(spec, finite(compared) if math.isfinite(spec.model.limit) else compared)

    def vectors(self, side: Side, anchors: Ids, relations: Ids) -> Floats:
        vectors = np.empty((len(anchors), self._spec.query_dim), np.float32)
        for part, turn, rows in self._parts(side, relations):
            own = self._entities(anchors[part], rows)
            vectors[part] = query(self._spec, own, self._tables[RELATIONS][rows], turn)
        return vectors

    def answer_scores(self, side: Side, triples: Triples) -> np.ndarray:
        (anchors, relations), scores = queries_of(triples, side), np.empty(len(triples))
        answers = triples[:, ANSWER_COLUMN[side]].astype(np.int64)
        for part, turn, rows in self._parts(side, relations):
            scores[part] = self._matched(anchors[part], rows, answers[part], turn)
        return scores

    def _matched(self, anchors: Ids, relations: Ids, answers: Ids, side: Side) -> np.ndarray:
        spec, table, rows = self._spec, self._tables[ENTITIES], self._tables[RELATIONS][relations]
        if spec.own:
            import torch

            a, r, c = (torch.from_numpy(x[:, None]) for x in (table[anchors], rows, table[answers]))
            return scored(spec, a, r, c, side).flatten().numpy()
        vectors = query(spec, self._entities(anchors, relations), rows.astype(float), side)
        return bounded(spec, exactly(spec.comparator, vectors, self._entities(answers, relations)))

    def _entities(self, ids: Ids, relation: Ids) -> np.ndarray:
        rows = self._tables[ENTITIES][ids].astype(float)
        return project(rows, self._tables[PROJECTIONS][relation]) if self._spec.projected else rows

    def _parts(self, side: Side, relations: Ids) -> Iterator[tuple[Ids, Side, Ids]]:
        """(positions, the operator's side, rows of relations). Those of a matrix share one row."""
        spec = self._spec
        turn, rows = self._operator(side, relations)
        has_matrix = spec.projected or spec.model.has_matrices
        order = np.argsort(rows, kind="stable") if has_matrix else np.arange(len(rows))
        size = max(1, _FLOATS_AT_ONCE // max(spec.entity_dim, spec.relation_dim))
        for start, stop in pairwise(runs(rows[order]) if has_matrix else [0, len(rows)]):
            for part in blocks_of(order[start:stop], size):
                yield part, turn, rows[part[0] if has_matrix else part]


class _FromOtherEnd(LinkScorer):
    """With inverse relations: the score of the anchor, were it asked for from the candidate."""

    def _operator(self, side: Side, relations: Ids) -> tuple[Side, Ids]:
        return "head", super()._operator(OTHER_SIDE[side], relations)[1]
