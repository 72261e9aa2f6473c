"""The register-blocked loop over every pair of a row and a column, and matrix products by it.

Matrix products and distances differ only in that term. Each sum runs in order of depth, so a
pair gets the same bits wherever it stands, which is what lets ranking see true ties.
"""

from kgtrain.core.arrays import Floats
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu.jit import LANES, REGISTERS, Matrix, Out, inline, kernel
from kgtrain.kernels.cpu.tile_math import fma, fma_pairs, rsqrt_estimate, sqrt
from kgtrain.kernels.cpu.tiles import (
    Tile,
    across,
    down,
    keep_rolled,
    load_tile,
    store_tile,
    transposed,
    zeros_of,
)

# PAIRS is DOT on bfloat16 pairs. ROUGH_MODULUS takes the CPU's estimate of each root.
DOT, PAIRS, L1, L2, MODULUS, ROUGH_MODULUS, SCALED_L1 = range(7)
# Added to a squared modulus, so that the root of zero has a (zero) gradient.
TINY = 1e-30
ROWS = 8 if REGISTERS == 32 else 5
PANEL = 2 * LANES  # the columns of a wide tile
wide, narrow = zeros_of(ROWS, 2), zeros_of(ROWS, 1)
_square = zeros_of(LANES, 1)


@inline
def _product(total: Tile, term: int, a: Matrix, b: Matrix, i: int, j: int) -> Tile:
    if term == PAIRS:
        for k in range(len(b)):
            total = fma_pairs(down(total, a, i, k), across(total, b, k, j), total)
    else:
        for k in range(len(b)):
            keep_rolled(total)
            total = fma(down(total, a, i, k), across(total, b, k, j), total)
    return total


@kernel
def multiply(term: int, a: Matrix, b: Matrix, out: Out[Matrix]) -> None:
    """out (m, n) = a (m, k) @ b (k, n). `a` may be a transposed view."""
    rows, columns = out.shape
    edge = columns - columns % PANEL
    for j in range(0, edge, PANEL):
        for i in range(0, rows, ROWS):
            store_tile(out, i, j, _product(wide(), term, a, b, i, j))
    for j in range(edge, columns, LANES):
        for i in range(0, rows, ROWS):
            store_tile(out, i, j, _product(narrow(), term, a, b, i, j))


@inline
def _distance(total: Tile, term: int, a: Matrix, b: Matrix, i: int, j: int) -> Tile:
    if term == L1:
        for k in range(len(b)):
            total += abs(down(total, a, i, k) - across(total, b, k, j))
        return total
    if term == SCALED_L1:  # whose rows of `a` have their scales behind them
        for k in range(len(b)):
            scaled = down(total, a, i, len(b) + k) * across(total, b, k, j)
            total += abs(down(total, a, i, k) - scaled)
        return total
    if term == L2:
        for k in range(len(b)):
            gap = down(total, a, i, k) - across(total, b, k, j)
            total = fma(gap, gap, total)
        return sqrt(total)
    half = len(b) // 2
    for k in range(half):
        real = down(total, a, i, k) - across(total, b, k, j)
        imaginary = down(total, a, i, half + k) - across(total, b, half + k, j)
        square = fma(real, real, fma(imaginary, imaginary, TINY))
        inverse = rsqrt_estimate(square)
        if term == ROUGH_MODULUS:
            total = fma(square, inverse, total)
        else:  # one Newton step, which is twice the root
            root = square * inverse
            total = fma(root, fma(-root, inverse, 3.0), total)
    return total if term == ROUGH_MODULUS else 0.5 * total


@kernel
def distances(term: int, a: Matrix, b: Matrix, offset: float, out: Out[Matrix]) -> None:
    """out (m, n) = offset - the distance from each row of a (m, k) to each column of b (k, n)."""
    rows, columns = out.shape
    for j in range(0, columns, LANES):
        for i in range(0, rows, ROWS):
            store_tile(out, i, j, offset - _distance(narrow(), term, a, b, i, j))


@kernel
def transpose(a: Matrix, out: Out[Matrix]) -> None:
    for i in range(0, a.shape[0], LANES):
        for j in range(0, a.shape[1], LANES):
            store_tile(out, j, i, transposed(load_tile(_square(), a, i, j)))


@kernel
def multiply_turned(term: int, a: Matrix, b: Matrix, panel: Out[Matrix], out: Out[Matrix]) -> None:
    """`multiply` by b.T, which is turned a panel at a time, so that it never leaves the cache."""
    for start in range(0, len(b), panel.shape[1]):
        rows = b[start : start + panel.shape[1]]
        turned = panel[:, : len(rows)]
        transpose(rows, turned)
        multiply(term, a, turned, out[:, start : start + len(rows)])


class Products:
    """Float32 products for one thread. Those of `low_precision` take and give float32 too."""

    def __init__(self) -> None:
        self._panel = Scratch()

    def a_b(self, a: Floats, b: Floats, out: Floats) -> None:
        """out = a @ b."""
        multiply(DOT, a, b, out)

    def at_b(self, a: Floats, b: Floats, out: Floats) -> None:
        """out = a.T @ b."""
        multiply(DOT, a.T, b, out)

    def a_bt(self, a: Floats, b: Floats, out: Floats) -> None:
        """out = a @ b.T."""
        multiply_turned(DOT, a, b, self._panel(b.shape[1], PANEL), out)
