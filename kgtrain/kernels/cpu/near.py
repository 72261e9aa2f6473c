"""Scores for ranking: int16 products, and float32 only where their error could change a rank.

Rounding moves a vector by at most √d / 2 of its scale, and its norm is at most NORM scales. That
bounds the error of a product. A pair's float32 score has the bits that `products` gives it.
"""

import math

import numpy as np

from kgtrain.core.arrays import Floats, Ids
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu.distances import squared_norms
from kgtrain.kernels.cpu.jit import (
    LANES,
    Index,
    IndexMatrix,
    Matrix,
    Out,
    Vector,
    inline,
    kernel,
)
from kgtrain.kernels.cpu.low_precision import NORM, Int16Products
from kgtrain.kernels.cpu.products import DOT, L2
from kgtrain.kernels.cpu.tile_math import fma, if_less, maximum, sqrt
from kgtrain.kernels.cpu.tiles import (
    Tile,
    lanes_set,
    load,
    load_rows,
    lowest_bit,
    store,
    store_tile,
    transposed,
    zero,
    zeros_of,
)

_EPSILON = 2.0**-24  # the relative error of one operation in float32
_TINY = 1e-35  # covers what underflows
_square = zeros_of(LANES, 1)


@kernel
def _score_pairs(
    term: int,
    q: Matrix,
    rows: Index,
    c: Matrix,
    columns: Index,
    offset: float,
    turned: Out[Matrix],
    out: Out[Vector],
) -> None:
    """A pair to a lane, so that each sum runs in order of depth."""
    left, right = turned[:LANES], turned[LANES:]
    for start in range(0, len(rows), LANES):
        total = zero()
        for k in range(0, q.shape[1], LANES):
            store_tile(left, 0, 0, transposed(load_rows(_square(), q, rows, start, k)))
            store_tile(right, 0, 0, transposed(load_rows(_square(), c, columns, start, k)))
            for depth in range(min(LANES, q.shape[1] - k)):
                a, b = load(left[depth], 0), load(right[depth], 0)
                total = fma(a, b, total) if term == DOT else fma(a - b, a - b, total)
        store(out, start, total if term == DOT else offset - sqrt(total))


@inline
def _distance_score(square: Tile, offset: float) -> Tile:
    return offset - sqrt(maximum(square, 0.0))


@kernel
def _list_doubtful(
    term: int,
    products: Matrix,
    by_query: Matrix,
    by_candidate: Matrix,
    errors: Vector,
    offset: float,
    rows: Index,
    thresholds: Vector,
    pairs: Out[IndexMatrix],
) -> int:
    """List the (row, column) of each score that may lie at its threshold. Returns -1 if too many.

    The vectors are given by their scales and, for L2, their squared norms. `errors` bounds a
    product's by the two scales, and a squared distance's by the squared norms.
    """
    count, scales, norms = 0, by_candidate[0], by_candidate[1]
    for i in range(len(rows)):
        row, scale, norm = products[rows[i]], by_query[0, rows[i]], by_query[1, rows[i]]
        low, high = thresholds[i], np.nextafter(thresholds[i], np.float32(np.inf))
        for k in range(0, len(row), LANES):
            product, error = load(row, k), fma(load(scales, k), scale * errors[0], _TINY)
            if term == DOT:
                least, most = product - error, product + error
            else:
                both = load(norms, k) + norm
                square, error = fma(-2.0, product, both), fma(both, errors[1], 2.0 * error)
                least = _distance_score(square + error, offset)
                most = _distance_score(square - error, offset)
            doubts = lanes_set(if_less(most, low, 0.0, if_less(high, least, 0.0, 1.0)))  # NaNs too
            while doubts:
                column, doubts = k + lowest_bit(doubts), doubts & (doubts - 1)
                if column < len(row):
                    if count == pairs.shape[1]:
                        return -1
                    pairs[0, count], pairs[1, count] = rows[i], column
                    count += 1
    return count


@kernel
def _distance_scores(q_norms: Vector, c_norms: Vector, offset: float, scores: Out[Matrix]) -> None:
    for i in range(len(scores)):
        for k in range(0, scores.shape[1], LANES):
            square = fma(-2.0, load(scores[i], k), load(c_norms, k) + q_norms[i])
            store(scores[i], k, _distance_score(square, offset))


class NearScores:
    """For the terms DOT and L2. One serves one thread."""

    def __init__(self, term: int, offset: float) -> None:
        self._term, self._offset, self._products = term, offset, Int16Products()
        self._turned, self._by_query, self._by_candidate = Scratch(), Scratch(), Scratch()

    def pairs(self, q: Floats, rows: Ids, c: Floats, columns: Ids) -> Floats:
        """The float32 score of each `q[rows[i]]` and `c[columns[i]]`."""
        out, turned = np.empty(len(rows), np.float32), self._turned(2 * LANES, LANES)
        _score_pairs(self._term, q, rows, c, columns, self._offset, turned, out)
        return out

    def forward(self, q: Floats, c: Floats, rows: Ids, thresholds: Floats, out: Floats) -> bool:
        """As `Prepared.scores_near`. It gives up where float32 for all would be faster."""
        self._products.a_bt(q, c, out)
        by_query, by_candidate = self._by_query(2, len(q)), self._by_candidate(2, len(c))
        by_query[0], by_candidate[0] = self._products.left.scales, self._products.right.scales
        if self._term == L2:
            squared_norms(q, False, by_query[1])
            squared_norms(c, False, by_candidate[1])
        pairs = np.empty((2, len(rows) + out.size // 16), np.int64)
        vectors = by_query, by_candidate, _errors(q.shape[1]), self._offset
        count = _list_doubtful(self._term, out, *vectors, rows, thresholds, pairs)
        if count < 0:
            return False
        if self._term == L2:
            _distance_scores(by_query[1], by_candidate[1], self._offset, out)
        rows, columns = pairs[:, :count]
        out[rows, columns] = self.pairs(q, rows, c, columns)
        return True


def _errors(width: int) -> Floats:
    """Of rounding to int16, and of float32's own sums. A hundredth more covers the bound's own."""
    summing = (width + 8) * _EPSILON / max(1 - (width + 8) * _EPSILON, _EPSILON)
    product = NORM * math.sqrt(width) + width / 4 + summing * NORM**2
    return np.array([product, 3 * summing], np.float32) * np.float32(1.01)
