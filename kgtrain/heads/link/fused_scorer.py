"""Scores of a block of queries against a block of candidates, in float32."""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Rows, Side
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu import comparators
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.queries import make_queries
from kgtrain.kernels.cpu.rows import gather


class Scorer(Protocol):
    """Serves one thread. A pair's score does not depend on the block in which it stands."""

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        """Set the m queries. In a projected model, they must share one relation."""

    def scores(self, candidates: Ids) -> Floats:
        """Their (m, n) scores, which the caller may change and the next call may overwrite."""


class FusedScorer:
    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Floats]) -> None:
        self._spec, self._tables = spec, tables
        self._comparator = comparators.for_ranking(spec)
        self._products = Products(bfloat16=False)
        self._gathered, self._projected = Scratch(), Scratch()
        self._query_rows, self._scores = Scratch(), Scratch()

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        side, relations = self._spec.directed(side, relations, len(self._tables[RELATIONS]))
        self._relation = int(relations[0])
        self._queries = self._query_rows(len(anchors), self._spec.query_dim)
        anchor_rows = Rows(self._entities(anchors), np.arange(len(anchors)))
        relation_rows = Rows(self._tables[RELATIONS], relations)
        make_queries(self._spec, side, anchor_rows, relation_rows, self._queries)

    def scores(self, candidates: Ids) -> Floats:
        scores = self._scores(len(self._queries), len(candidates))
        self._comparator.forward(self._queries, self._entities(candidates), scores)
        if math.isfinite(self._spec.model.limit):
            comparators.clamp(scores, self._spec.model.limit)
        return scores

    def _entities(self, ids: Ids) -> Floats:
        spec = self._spec
        rows = self._gathered(len(ids), spec.entity_dim)
        gather(self._tables[ENTITIES], ids, rows)
        if not spec.projected:
            return rows
        projection = self._tables[PROJECTIONS][self._relation].reshape(spec.entity_dim, -1)
        projected = self._projected(len(ids), spec.relation_dim)
        self._products.a_b(rows, projection, projected)
        return projected
