"""The retrieval head's scores, from stored tables alone."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kgtrain.config.options import ComputeSettings
from kgtrain.core.arrays import ANSWER_COLUMN, Floats, Ids, Side, Triples, blocks_of
from kgtrain.core.scorer import Prepared, Scorer, queries_of
from kgtrain.heads.base import Arrays
from kgtrain.heads.text import network as text
from kgtrain.kernels.scan import Scan, exactly

_TRIPLES_AT_ONCE = 1024


class TextScorer(Scorer):
    def __init__(self, tables: Arrays, compute: ComputeSettings | None) -> None:
        super().__init__(len(tables[text.VECTORS]), len(tables[text.PREDICATES]))
        self._tables, self._compute = tables, compute
        self._scan, self.search = Scan(tables[text.VECTORS], "dot"), (tables[text.VECTORS], "dot")
        self.dimension = tables[text.VECTORS].shape[1]
        self.has_threads = not compute or not compute.fused or bool(compute.gpus)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        vectors, loops = text.stored_queries(self._tables, side, anchors, relations, np.float32)
        multiply = self._product(vectors)

        def scores(candidates: Ids | None) -> Floats:
            if candidates is None:
                found = self._scan.scores(vectors, None)
                found[np.arange(len(anchors)), anchors] += loops
            else:
                text.add_loops(found := multiply(candidates), loops, anchors, candidates)
            return found

        return Prepared(scores)

    def _product(self, vectors: Floats) -> Callable[[Ids], Floats]:
        """With some entities'. For ranking, the order of a sum must not be able to break a tie."""
        compute, rows = self._compute, self._scan.rows
        if compute is None:
            return partial(self._scan.scores, vectors)
        if compute.gpus:
            from kgtrain.kernels.cuda.devices import device_of

            send = device_of(compute).send
            sent = send(vectors).double()
            return lambda ids: (sent @ send(rows[ids]).double().T).float().cpu().numpy()
        if not compute.fused:
            return lambda ids: (vectors.astype(float) @ rows[ids].T.astype(float)).astype("f")
        from kgtrain.kernels.cpu.products import Products

        products = Products(bfloat16=False)

        def fused(ids: Ids) -> Floats:
            products.a_bt(vectors, rows[ids], out := np.empty((len(vectors), len(ids)), np.float32))
            return out

        return fused

    def vectors(self, side: Side, anchors: Ids, relations: Ids) -> Floats:
        return text.stored_queries(self._tables, side, anchors, relations, np.float32)[0]

    def answer_scores(self, side: Side, triples: Triples) -> np.ndarray:
        parts = [np.empty(0)]
        for own in blocks_of(triples, _TRIPLES_AT_ONCE):
            vectors, loops = text.stored_queries(self._tables, side, *queries_of(own, side), float)
            answers = self._scan.rows[own[:, ANSWER_COLUMN[side]]]
            parts.append(exactly("dot", vectors, answers) + loops * (own[:, 0] == own[:, 2]))
        return np.concatenate(parts)
