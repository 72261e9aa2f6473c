"""The comparators over a block of queries and a block of candidates. One serves one thread."""

import numpy as np

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Floats
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu import distances, products
from kgtrain.kernels.cpu.int8_scores import Int8Scores
from kgtrain.kernels.cpu.low_precision import products_in
from kgtrain.kernels.cpu.precision import BFLOAT16, FLOAT32, INT8
from kgtrain.kernels.cpu.products import transpose

TERMS = {"dot": products.DOT, "l1": products.L1, "l2": products.L2, "modulus": products.MODULUS}
TERMS["scaled_l1"] = products.SCALED_L1


class Dot:
    def __init__(self, precision: str) -> None:
        self._products = products_in(precision)
        self._scores = Int8Scores() if precision == INT8 else self._products

    def forward(self, queries: Floats, candidates: Floats, scores: Floats) -> None:
        """Write the scores (m, n) of queries (m, d) against candidates (n, d)."""
        self._scores.a_bt(queries, candidates, scores)

    def backward(self, q: Floats, c: Floats, d_scores: Floats, dq: Floats, dc: Floats) -> None:
        """Write the gradients of the queries and candidates of the last `forward`."""
        self._products.a_b(d_scores, c, dq)
        self._products.at_b(d_scores, q, dc)


class ExpandedL2(Dot):
    """L2 by way of products, which are the fastest sweeps."""

    def __init__(self, precision: str, offset: float) -> None:
        super().__init__(precision)
        self._bfloat16, self._offset = precision == BFLOAT16, offset
        self._weights, self._by_query, self._by_candidate = Scratch(), Scratch(), Scratch()

    def forward(self, queries: Floats, candidates: Floats, scores: Floats) -> None:
        q_norms, c_norms = self._vectors(scores)
        distances.squared_norms(queries, self._bfloat16, q_norms)
        distances.squared_norms(candidates, self._bfloat16, c_norms)
        super().forward(queries, candidates, scores)
        inverses = self._weights(*scores.shape)
        distances.l2_from_products(q_norms, c_norms, self._offset, scores, inverses)

    def backward(self, q: Floats, c: Floats, d_scores: Floats, dq: Floats, dc: Floats) -> None:
        row_sums, column_sums = self._vectors(d_scores)
        weights = self._weights(*d_scores.shape)
        distances.l2_weights(d_scores, self._bfloat16, weights, row_sums, column_sums)
        super().backward(q, c, weights, dq, dc)
        distances.subtract_scaled(q, row_sums, self._bfloat16, dq)
        distances.subtract_scaled(c, column_sums, self._bfloat16, dc)

    def _vectors(self, scores: Floats) -> tuple[Floats, Floats]:
        return self._by_query(1, scores.shape[0])[0], self._by_candidate(1, scores.shape[1])[0]


class Distance:
    """A distance summed coordinate by coordinate, with no (m, n, d) array."""

    def __init__(self, term: int, offset: float) -> None:
        self._term, self._offset = term, offset
        self._turned = Scratch()

    def forward(self, queries: Floats, candidates: Floats, scores: Floats) -> None:
        turned = self._turned(*candidates.shape[::-1])
        transpose(candidates, turned)
        products.distances(self._term, queries, turned, self._offset, scores)

    def backward(self, q: Floats, c: Floats, d_scores: Floats, dq: Floats, dc: Floats) -> None:
        distances.distances_backward(self._term, q, c, d_scores, dq, dc)


class ScaledDistance(Distance):
    """L1, from candidates that are brought to unit length and then scaled by each query."""

    def __init__(self, offset: float) -> None:
        super().__init__(products.SCALED_L1, offset)
        self._units = Scratch()

    def forward(self, queries: Floats, candidates: Floats, scores: Floats) -> None:
        distances.normalise(candidates, units := self._units(*candidates.shape))
        super().forward(queries, units, scores)

    def backward(self, q: Floats, c: Floats, d_scores: Floats, dq: Floats, dc: Floats) -> None:
        dq[...], dc[...], units = 0, 0, self._units(*c.shape)
        distances.scaled_backward(q, units, d_scores, dq, dc)
        distances.normalise_backward(c, units, dc)


def distance(comparator: str, offset: float) -> Distance:
    term = TERMS[comparator]
    return ScaledDistance(offset) if term == products.SCALED_L1 else Distance(term, offset)


def for_training(spec: ScoreSpec, precision: str) -> Dot | Distance:
    if spec.comparator == "l2":
        return ExpandedL2(precision, spec.offset)
    if spec.comparator == "modulus" and precision != FLOAT32:  # the estimate has 11 bits or more
        return Distance(products.ROUGH_MODULUS, spec.offset)
    return Dot(precision) if spec.comparator == "dot" else for_ranking(spec)


def for_ranking(spec: ScoreSpec) -> Dot | Distance:
    """A float32 comparator, free of cancellation, for use forward only."""
    if spec.comparator == "dot":
        return Dot(FLOAT32)
    return distance(spec.comparator, spec.offset)


def clamp(scores: Floats, limit: float) -> None:
    """Hold scores within ±limit. An overflow stays one, so that it is still noticed."""
    np.clip(scores, -limit, limit, out=scores, where=np.isfinite(scores))
