"""The scorer on the plain formulas."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import torch
from torch import Tensor

from kgtrain.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES, Floats, Ids, Side, Triples, runs
from kgtrain.scoring.scores import compare, project, query, scored
from kgtrain.scoring.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec

_QUERIES_AT_ONCE = 8  # bounds a distance's (queries, candidates, width) tensor
_FLOATS_AT_ONCE = 1 << 20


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
        if self._spec.operator != "bilinear":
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

    def of_triples(self, triples: Triples) -> Floats:
        """With inverse relations, a triple's score is the mean of those of its two sides."""
        spec, sides = self._spec, SIDES[: 1 + self._spec.inverse]
        size = max(1, _FLOATS_AT_ONCE // max(table.shape[1] for table in self._tables.values()))
        scores = np.zeros(len(triples))
        for side, start in product(sides, range(0, len(triples), size)):
            block = triples[start : start + size, :, None].astype(np.int64)
            turn, ids = spec.directed(side, block[:, 1], len(self._tables[RELATIONS]))
            ends = [self._rows(ENTITIES, block[:, c[side]]) for c in (ANCHOR_COLUMN, ANSWER_COLUMN)]
            if spec.projected:
                ends = [project(rows, self._rows(PROJECTIONS, ids[:, 0])) for rows in ends]
            part = scored(spec, ends[0], self._rows(RELATIONS, ids), ends[1], turn)
            scores[start : start + size] += part.flatten().numpy() / len(sides)
        return scores.astype(np.float32)

    def _rows(self, table: str, ids: Ids) -> Tensor:
        dtype = np.float32 if self._spec.own else np.float64  # which is what it was trained on
        return torch.from_numpy(np.array(self._tables[table][ids], dtype))

    def _entities(self, ids: Ids) -> Tensor:
        return self._projected(self._rows(ENTITIES, ids))

    def _projected(self, rows: Tensor) -> Tensor:
        if self._spec.projected:
            return project(rows, self._rows(PROJECTIONS, self._relation))
        return rows
