"""`Scorer`s for the retrieval head: alone, and mixed with a link head."""

from collections.abc import Callable, Mapping

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Side
from kgtrain.heads.link.fused_scorer import Scorer
from kgtrain.heads.text import network as text

# Fills the third with the products of the rows of the first two.
Multiply = Callable[[Floats, Floats, Floats], None]


def in_float64(queries: Floats, rows: Floats, out: Floats) -> None:
    """Rounded once, so that BLAS's order of summing cannot break a tie."""
    out[...] = queries.astype(float) @ rows.T.astype(float)


class TextScorer:
    def __init__(self, tables: Mapping[str, Floats], multiply: Multiply) -> None:
        self._tables, self._multiply = tables, multiply

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        self._anchors = anchors
        self._queries, self._loops = text.stored_queries(
            self._tables, side, anchors, relations, np.float32
        )

    def scores(self, candidates: Ids) -> Floats:
        scores = np.empty((len(self._queries), len(candidates)), np.float32)
        self._multiply(self._queries, self._tables[text.VECTORS][candidates], scores)
        text.add_loops(scores, self._loops, self._anchors, candidates)
        return scores


class MixedScorer:
    def __init__(self, tables: Mapping[str, Floats], link: Scorer, retrieval: Scorer) -> None:
        self._tables, self._heads = tables, (link, retrieval)

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        self._anchors = anchors[:, None]
        for head in self._heads:
            head.ask(side, anchors, relations)

    def scores(self, candidates: Ids) -> Floats:
        link, retrieval = (head.scores(candidates) for head in self._heads)
        return text.mixed(self._tables, link, retrieval, self._anchors, candidates)
