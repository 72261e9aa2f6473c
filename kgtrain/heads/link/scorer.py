"""A model's scores for the answers to queries, and for whole triples.

A *query* is a row like a triple, with one `column` missing. What stands there is passed over.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from kgtrain.config.custom import CUSTOM
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    RELATION_COLUMN,
    SIDE_OF,
    SIDES,
    Floats,
    Ids,
    Side,
    Triples,
    answered,
    blocks_of,
    runs,
)
from kgtrain.kernels.scan import Scan, exactly
from kgtrain.kernels.scores import bounded, project, query, scored
from kgtrain.kernels.top import finite

_FLOATS_AT_ONCE = 1 << 17


class Links:
    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Floats]) -> None:
        self.spec, self._tables = spec, tables
        self.scan = Scan(tables[ENTITIES], spec.comparator)
        # Whether the best answers are the rows of that scan which are nearest to some vector.
        self.is_search = not spec.projected and spec.model.name != CUSTOM
        self._rows_at_once = max(1, _FLOATS_AT_ONCE // max(spec.entity_dim, spec.relation_dim))

    def count(self, column: int) -> int:
        """Of all candidates."""
        relations = len(self._tables[RELATIONS]) // (1 + self.spec.inverse)
        return relations if column == RELATION_COLUMN else len(self._tables[ENTITIES])

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        """(m, n), as a `Scan` gives them."""
        if column == RELATION_COLUMN or self.spec.own:
            return self._one_by_one(column, queries, candidates)
        vectors = self.vectors(SIDE_OF[column], queries)
        if not self.spec.projected:
            return bounded(self.spec, finite(self.scan.scores(vectors, candidates)))
        count = self.count(column) if candidates is None else len(candidates)
        scores = np.empty((len(queries), count), np.float32)
        for part, _, relation in self._parts(SIDE_OF[column], queries):
            matrix = partial(project, projections=self._tables[PROJECTIONS][relation])
            scores[part] = self.scan.scores(vectors[part], candidates, matrix)
        return bounded(self.spec, finite(scores))

    def vectors(self, side: Side, queries: Triples) -> Floats:
        """With which entities are compared."""
        vectors = np.empty((len(queries), self.spec.query_dim), np.float32)
        for part, turn, relations in self._parts(side, queries):
            anchors = self._entities(queries[part, ANCHOR_COLUMN[side]], relations)
            vectors[part] = query(self.spec, anchors, self._tables[RELATIONS][relations], turn)
        return vectors

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        """Of each as an answer for `column`, in float64, and rounded once.

        With inverse relations the two ends have their own scores, and a whole triple their mean.
        """
        sides = SIDES[: 1 + self.spec.inverse] if column == RELATION_COLUMN else [SIDE_OF[column]]
        scores = np.zeros(len(triples))
        for side in sides:
            for part, turn, relations in self._parts(side, triples):
                ends = triples[part, :: 2 if side == "tail" else -2].astype(np.int64)
                scores[part] += self._matched(ends[:, 0], relations, ends[:, 1], turn)
        return finite((scores / len(sides)).astype(np.float32))

    def _matched(self, anchors: Ids, relations: Ids, answers: Ids, side: Side) -> np.ndarray:
        spec, table, rows = self.spec, self._tables[ENTITIES], self._tables[RELATIONS][relations]
        if spec.own:
            import torch

            a, r, c = (torch.from_numpy(x[:, None]) for x in (table[anchors], rows, table[answers]))
            return scored(spec, a, r, c, side).flatten().numpy()
        vectors = query(spec, self._entities(anchors, relations), rows.astype(float), side)
        return bounded(spec, exactly(spec.comparator, vectors, self._entities(answers, relations)))

    def _one_by_one(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        ids = np.arange(self.count(column)) if candidates is None else candidates
        scores = np.empty((len(queries), len(ids)), np.float32)
        for part in blocks_of(np.arange(len(queries)), max(1, _FLOATS_AT_ONCE // len(ids))):
            triples = answered(queries[part].repeat(len(ids), 0), column, np.tile(ids, len(part)))
            scores[part] = self.exact(triples, column).reshape(len(part), -1)
        return scores

    def _entities(self, ids: Ids, relation: Ids) -> np.ndarray:
        rows = self._tables[ENTITIES][ids].astype(float)
        return project(rows, self._tables[PROJECTIONS][relation]) if self.spec.projected else rows

    def _parts(self, side: Side, triples: Triples) -> Iterator[tuple[Ids, Side, Ids]]:
        """(positions, the operator's side, rows of relations). Those of a matrix share one row."""
        relations = triples[:, 1].astype(np.int64)
        turn, rows = self.spec.directed(side, relations, len(self._tables[RELATIONS]))
        has_matrix = self.spec.projected or self.spec.model.has_matrices
        order = np.argsort(rows, kind="stable") if has_matrix else np.arange(len(rows))
        for start, stop in pairwise(runs(rows[order]) if has_matrix else [0, len(rows)]):
            for part in blocks_of(order[start:stop], self._rows_at_once):
                yield part, turn, rows[part[0] if has_matrix else part]
