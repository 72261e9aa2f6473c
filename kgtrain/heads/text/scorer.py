"""`Links` for the retrieval head: alone, and mixed with a link head."""

from collections.abc import Mapping

import numpy as np

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Side,
    Triples,
    blocks_of,
)
from kgtrain.heads.link.scorer import Links
from kgtrain.heads.text import network as text
from kgtrain.kernels.scan import Scan, exactly
from kgtrain.kernels.top import finite

_TRIPLES_AT_ONCE = 1024


def links_of(spec: ScoreSpec, tables: Mapping[str, Floats]) -> Links:
    if not spec.has_text:
        return Links(spec, tables)
    return (MixedLinks if spec.has_link else TextLinks)(spec, tables)


class TextLinks(Links):
    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Floats]) -> None:
        self.spec, self._tables = spec, tables
        self.scan, self.is_search = Scan(tables[text.VECTORS], "dot"), True

    def count(self, column: int) -> int:
        return len(self._tables[text.PHRASES if column == RELATION_COLUMN else text.VECTORS])

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        if column == RELATION_COLUMN:
            return self._one_by_one(column, queries, candidates)
        vectors, loops = self._queries(SIDE_OF[column], queries, np.float32)
        scores, anchors = self.scan.scores(vectors, candidates), queries[:, 2 - column]
        if candidates is None:
            scores[np.arange(len(queries)), anchors] += loops
        else:
            text.add_loops(scores, loops, anchors.astype(np.int64), candidates)
        return finite(scores)

    def vectors(self, side: Side, queries: Triples) -> Floats:
        return self._queries(side, queries, np.float32)[0]

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        sides = [*SIDE_OF.values()] if column == RELATION_COLUMN else [SIDE_OF[column]]
        scores = np.zeros(len(triples))
        for side in sides:
            for part in blocks_of(np.arange(len(triples)), _TRIPLES_AT_ONCE):
                vectors, loops = self._queries(side, own := triples[part], np.float64)
                answers = self.scan.rows[own[:, ANSWER_COLUMN[side]]]
                scores[part] += exactly("dot", vectors, answers) + loops * (own[:, 0] == own[:, 2])
        return finite((scores / len(sides)).astype(np.float32))

    def _queries(self, side: Side, queries: Triples, dtype: type) -> tuple[Floats, Floats]:
        anchors, relations = queries[:, [ANCHOR_COLUMN[side], 1]].T.astype(np.int64)
        return text.stored_queries(self._tables, side, anchors, relations, dtype)


class MixedLinks(Links):
    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Floats]) -> None:
        super().__init__(spec, tables)
        self.heads, self.is_search = (Links(spec, tables), TextLinks(spec, tables)), False

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        if column == RELATION_COLUMN:
            return self._one_by_one(column, queries, candidates)
        link, retrieval = (head.scores(column, queries, candidates) for head in self.heads)
        answers = slice(None) if candidates is None else candidates
        anchors = queries[:, 2 - column, None].astype(np.int64)
        return text.mixed(self._tables, link, retrieval, anchors, answers)

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        link, retrieval = (head.exact(triples, column) for head in self.heads)
        return text.mixed(self._tables, link, retrieval, *triples[:, ::2].T.astype(np.int64))
