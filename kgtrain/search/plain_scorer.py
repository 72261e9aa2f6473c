"""The scorer on the plain formulas."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from kgtrain.arrays import Floats, Ids, Side, runs
from kgtrain.scoring.scores import compare, project, query, scored
from kgtrain.scoring.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec

_QUERIES_AT_ONCE = 8  # bounds a distance's (queries, candidates, width) tensor


class PlainScorer:
    """Works in float64 and rounds once, so that BLAS's order of summing cannot break a tie."""

    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Floats]) -> None:
        self._spec, self._tables = spec, tables

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        side, relations = self._spec.directed(side, relations, len(self._tables[RELATIONS]))
        self._relation, self._side = relations[0], side
        if self._spec.own:
            self._operands = self._entities(anchors), self._rows(RELATIONS, relations)
            return
        if not self._spec.model.has_matrices:
            rows = self._entities(anchors), self._rows(RELATIONS, relations)
            self._queries = query(self._spec, *rows, side)
            return
        starts = runs(relations)[:-1]  # a matrix is not copied for each query
        groups = zip(np.split(anchors, starts[1:]), relations[starts], strict=True)
        self._queries = torch.cat(
            [
                query(self._spec, self._entities(group), self._rows(RELATIONS, relation), side)
                for group, relation in groups
            ]
        )

    def scores(self, candidates: Ids) -> Floats:
        rows = self._entities(candidates)
        if self._spec.own:
            pairs = zip(*(each.split(_QUERIES_AT_ONCE) for each in self._operands), strict=True)
            parts = [scored(self._spec, a, r, rows, self._side) for a, r in pairs]
        else:
            parts = [compare(self._spec, q, rows) for q in self._queries.split(_QUERIES_AT_ONCE)]
        return torch.cat(parts).float().numpy()

    def _rows(self, table: str, ids: Ids) -> Tensor:
        dtype = np.float32 if self._spec.own else np.float64  # which is what it was trained on
        return torch.from_numpy(np.array(self._tables[table][ids], dtype))

    def _entities(self, ids: Ids) -> Tensor:
        return self._projected(self._rows(ENTITIES, ids))

    def _projected(self, rows: Tensor) -> Tensor:
        if self._spec.projected:
            return project(rows, self._rows(PROJECTIONS, self._relation))
        return rows
