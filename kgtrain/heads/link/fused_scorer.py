"""The link head's scores by the CPU's kernels, which give a pair the same bits in any block."""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Rows, Side
from kgtrain.core.scorer import Prepared, located
from kgtrain.heads.base import Arrays
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu import comparators
from kgtrain.kernels.cpu.jit import FEATURES
from kgtrain.kernels.cpu.near import NearScores
from kgtrain.kernels.cpu.precision import has_fast_int16
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.queries import make_queries
from kgtrain.kernels.cpu.rows import gather

# With fewer queries, or fewer floats in each, rounding the rows costs more than it saves.
_LEAST_QUERIES, _LEAST_WIDTH = 64, 64


class _ThreadBuffers(threading.local):
    def __init__(self, spec: ScoreSpec) -> None:
        self.comparator, self.products = comparators.for_ranking(spec), Products()
        self.queries, self.gathered, self.projected, self.scores = (Scratch() for _ in range(4))
        self.near = NearScores(comparators.TERMS[spec.comparator], spec.offset)


class _Screened(Prepared):
    """Queries whose scores are ranked from int16 products, for as long as that pays."""

    def __init__(
        self,
        scores: Callable[[Ids | None], Floats],
        queries: Floats,
        gathered: Callable[[Ids], Floats],
        work: _ThreadBuffers,
    ) -> None:
        super().__init__(scores)
        self._queries, self._gathered, self._work, self._pays = queries, gathered, work, True

    def scores_near(self, candidates: Ids, queries: Ids, thresholds: Floats) -> Floats:
        if self._pays:
            found = self._work.scores(len(self._queries), len(candidates))
            rows = self._queries, self._gathered(candidates)
            self._pays = self._work.near.forward(*rows, queries, thresholds, found)
        return found if self._pays else self.scores(candidates)

    def pairs(self, queries: Ids, answers: Ids) -> Floats:
        rows = self._gathered(answers), np.arange(len(answers))
        return self._work.near.pairs(self._queries, queries, *rows)


class FusedScorer(LinkScorer):
    """A thread's next `prepare` overwrites the queries of its last."""

    def __init__(self, spec: ScoreSpec, tables: Arrays) -> None:
        super().__init__(spec, tables)
        self._buffers = _ThreadBuffers(spec)
        has_products = spec.comparator in ("dot", "l2") and math.isinf(spec.model.limit)
        self._screens = has_products and spec.query_dim >= _LEAST_WIDTH and has_fast_int16(FEATURES)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        spec, work, limit = self._spec, self._buffers, self._spec.model.limit
        turn, rows = self._directed(side, relations)
        queries, first = work.queries(len(anchors), spec.query_dim), rows[0]
        if spec.model.fused:
            if spec.projected:
                own = Rows(self._gathered(anchors, first), np.arange(len(anchors)))
            else:
                own = located(self._tables[ENTITIES], anchors)
            make_queries(spec, turn, own, Rows(self._tables[RELATIONS], rows), queries)
        else:
            queries[...] = self.vectors(side, anchors, relations)

        def scores(candidates: Ids | None) -> Floats:
            ids = np.arange(self.entities) if candidates is None else candidates
            found = work.scores(len(queries), len(ids))
            work.comparator.forward(queries, self._gathered(ids, first), found)
            if math.isfinite(limit):
                comparators.clamp(found, limit)
            return found

        if self._screens and len(queries) >= _LEAST_QUERIES:
            return _Screened(scores, queries, partial(self._gathered, relation=first), work)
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
