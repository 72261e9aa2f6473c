"""The link head's scores by the CPU's kernels, which give a pair the same bits in any block."""

import math
import threading

import numpy as np

from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Rows, Side
from kgtrain.core.scorer import Prepared, located
from kgtrain.heads.base import Arrays
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu import comparators
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.queries import make_queries
from kgtrain.kernels.cpu.rows import gather


class _ThreadBuffers(threading.local):
    def __init__(self, spec: ScoreSpec) -> None:
        self.comparator, self.products = comparators.for_ranking(spec), Products(bfloat16=False)
        self.queries, self.gathered, self.projected, self.scores = (Scratch() for _ in range(4))


class FusedScorer(LinkScorer):
    """A thread's next `prepare` overwrites the queries of its last."""

    def __init__(self, spec: ScoreSpec, tables: Arrays) -> None:
        super().__init__(spec, tables)
        self._buffers = _ThreadBuffers(spec)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        spec, work, limit = self._spec, self._buffers, self._spec.model.limit
        side, relations = self._directed(side, relations)
        queries, first = work.queries(len(anchors), spec.query_dim), relations[0]
        if spec.projected:
            own = Rows(self._gathered(anchors, first), np.arange(len(anchors)))
        else:
            own = located(self._tables[ENTITIES], anchors)
        make_queries(spec, side, own, Rows(self._tables[RELATIONS], relations), queries)

        def scores(candidates: Ids | None) -> Floats:
            ids = np.arange(self.entities) if candidates is None else candidates
            found = work.scores(len(queries), len(ids))
            work.comparator.forward(queries, self._gathered(ids, first), found)
            if math.isfinite(limit):
                comparators.clamp(found, limit)
            return found

        return Prepared(scores)

    def _gathered(self, ids: Ids, relation: int) -> Floats:
        spec, work = self._spec, self._buffers
        rows = work.gathered(len(ids), spec.entity_dim)
        gather(*located(self._tables[ENTITIES], ids), rows)
        if not spec.projected:
            return rows
        projection = self._tables[PROJECTIONS][relation].reshape(spec.entity_dim, -1)
        work.products.a_b(rows, projection, out := work.projected(len(ids), spec.relation_dim))
        return out
