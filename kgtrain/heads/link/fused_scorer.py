"""The link head's scores by the CPU's kernels, which give a pair the same bits in any block."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Rows, Side
from kgtrain.core.scorer import Prepared, located
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.kernels.buffers import Scratch, matrix
from kgtrain.kernels.cpu import comparators
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.queries import make_queries
from kgtrain.kernels.cpu.rows import gather


class _Workspace(threading.local):
    def __init__(self, spec: ScoreSpec) -> None:
        self.comparator, self.products = comparators.for_ranking(spec), Products(bfloat16=False)
        self.gathered, self.projected, self.scores = Scratch(), Scratch(), Scratch()


class FusedScorer(LinkScorer):
    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Any]) -> None:
        super().__init__(spec, tables)
        self._workspace = _Workspace(spec)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        spec, work, table = self._spec, self._workspace, self._tables[RELATIONS]
        side, relations = spec.directed(side, relations, len(table))
        queries = matrix(len(anchors), spec.query_dim)
        anchor_rows = Rows(self._gathered(anchors, relations[0]), np.arange(len(anchors)))
        make_queries(spec, side, anchor_rows, Rows(table, relations), queries)

        def scores(candidates: Ids | None) -> Floats:
            ids = np.arange(self.entities) if candidates is None else candidates
            found = work.scores(len(queries), len(ids))
            work.comparator.forward(queries, self._gathered(ids, relations[0]), found)
            if math.isfinite(spec.model.limit):
                comparators.clamp(found, spec.model.limit)
            return found

        return Prepared(scores)

    def _gathered(self, ids: Ids, relation: int) -> Floats:
        spec, work = self._spec, self._workspace
        gather(
            *located(self._tables[ENTITIES], ids), rows := work.gathered(len(ids), spec.entity_dim)
        )
        if not spec.projected:
            return rows
        projection = self._tables[PROJECTIONS][relation].reshape(spec.entity_dim, -1)
        work.products.a_b(rows, projection, out := work.projected(len(ids), spec.relation_dim))
        return out
