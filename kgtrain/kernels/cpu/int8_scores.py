"""A step's scores from int8 rows, at about twice the rate of 16 bits.

A score is then off by a few thousandths of its two norms' product, which training does not feel.
Gradients vary too widely in size for so few bits.
"""

import math

from kgtrain.core.arrays import Floats
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu.jit import LANES, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.products import PANEL, ROWS, transpose, wide
from kgtrain.kernels.cpu.tile_math import (
    add_int8_products,
    fma,
    from_int8_sums,
    maximum,
    quad_int8,
    sqrt,
    unsigned,
)
from kgtrain.kernels.cpu.tiles import (
    Tile,
    across,
    down,
    keep_rolled,
    load,
    load_tile,
    max_lanes,
    store,
    store_tile,
    sum_lanes,
    zero,
    zeros_of,
)

_HALF_NORM = math.isqrt(2**15 - 1)  # so that the products of two rows' halves fit an int16
_LARGEST, _LEAST_SCALE = 64, 1e-15
_row = zeros_of(1, 2)


@inline
def _quarters(row: Vector, n: int, k: int) -> tuple[Tile, Tile, Tile, Tile]:
    a, b, c, d = row[:n], row[n : 2 * n], row[2 * n : 3 * n], row[3 * n :]
    return load(a, k), load(b, k), load(c, k), load(d, k)


@kernel
def _quantise(rows: Matrix, is_unsigned: bool, quads: Out[Matrix], scales: Out[Vector]) -> None:
    """The k-th floats of a row's four quarters make a quad."""
    n = quads.shape[1]
    norm = _HALF_NORM - math.sqrt(2 * n) / 2  # which leaves room for rounding
    for i in range(len(rows)):
        first, second, peak = zero(), zero(), zero() + _LEAST_SCALE
        for k in range(0, n, LANES):
            a, b, c, d = _quarters(rows[i], n, k)
            first, second = first + fma(a, a, b * b), second + fma(c, c, d * d)
            peak = maximum(maximum(maximum(abs(a), abs(b)), maximum(abs(c), abs(d))), peak)
        low, high = sum_lanes(first), sum_lanes(second)
        larger = zero() + 0.5 * (low + high + abs(low - high))  # a NaN stays one
        scale = maximum(sqrt(larger) * (1 / norm), max_lanes(peak) / _LARGEST)
        scales[i], factor = max_lanes(scale), 1.0 / scale
        for k in range(0, n, LANES):
            a, b, c, d = _quarters(rows[i], n, k)
            quad = quad_int8(a, b, c, d, factor)
            store(quads[i], k, unsigned(quad) if is_unsigned else quad)


@kernel
def _multiply(
    a: Matrix, by_row: Matrix, b: Matrix, by_column: Matrix, panel: Out[Matrix], out: Out[Matrix]
) -> None:
    """As `multiply_turned`. The scales are (1, m) and (1, n). Columns past the last are stale."""
    for j in range(0, len(b), PANEL):
        transpose(b[j : j + PANEL], panel)
        excess, scales = _row(), load_tile(_row(), by_column, 0, j)  # what being unsigned adds
        for k in range(len(panel)):
            excess = add_int8_products(unsigned(zero()), across(excess, panel, k, 0), excess)
        for i in range(0, len(a), ROWS):
            total = wide()
            for k in range(len(panel)):
                keep_rolled(total)
                total = add_int8_products(down(total, a, i, k), across(total, panel, k, 0), total)
            sums = from_int8_sums(total, excess)
            store_tile(out, i, j, sums * down(total, by_row.T, i, 0) * scales)


class Int8Scores:
    """One serves one thread."""

    def __init__(self) -> None:
        self._quads, self._scales = (Scratch(), Scratch()), (Scratch(), Scratch())
        self._panel = Scratch()

    def a_bt(self, a: Floats, b: Floats, out: Floats) -> None:
        """out = a @ b.T."""
        left, right = self._quantised(a, 0), self._quantised(b, 1)
        _multiply(*left, *right, self._panel(left[0].shape[1], PANEL), out)

    def _quantised(self, rows: Floats, place: int) -> tuple[Floats, Floats]:
        quads = self._quads[place](len(rows), (rows.shape[1] + 3) // 4)
        _quantise(rows, place == 0, quads, (scales := self._scales[place](1, len(rows)))[0])
        return quads, scales
