"""The register-blocked loop that sums a term over every pair of a row and a column.

Matrix products and distances differ only in that term. Each sum runs in order of depth, so a
pair gets the same bits wherever it stands, which is what lets ranking see true ties.
"""

from kgtrain.kernels.cpu import LANES, REGISTERS
from kgtrain.kernels.jit import Matrix, OutMatrix, inline, kernel
from kgtrain.kernels.tile_math import fma, fma_pairs, rsqrt_estimate, sqrt
from kgtrain.kernels.tiles import Tile, across, down, keep_rolled, load_tile, store_tile, zeros_of

# PAIRS is DOT on bfloat16 pairs. ROUGH_MODULUS takes the CPU's estimate of each root.
DOT, PAIRS, L1, L2, MODULUS, ROUGH_MODULUS = range(6)

# Added to a squared modulus, so that the root of zero has a (zero) gradient.
TINY = 1e-30

_ROWS = 8 if REGISTERS == 32 else 5
_wide, _narrow = zeros_of(_ROWS, 2), zeros_of(_ROWS, 1)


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
def multiply(term: int, a: Matrix, b: Matrix, out: OutMatrix, add: bool) -> None:
    """out (m, n) = a (m, k) @ b (k, n), or `+=`. `a` may be a transposed view."""
    rows, columns = out.shape
    edge = columns - columns % (2 * LANES)
    for j in range(0, edge, 2 * LANES):
        for i in range(0, rows, _ROWS):
            wide = load_tile(_wide(), out, i, j) if add else _wide()
            store_tile(out, i, j, _product(wide, term, a, b, i, j))
    for j in range(edge, columns, LANES):
        for i in range(0, rows, _ROWS):
            narrow = load_tile(_narrow(), out, i, j) if add else _narrow()
            store_tile(out, i, j, _product(narrow, term, a, b, i, j))


@inline
def _distance(total: Tile, term: int, a: Matrix, b: Matrix, i: int, j: int) -> Tile:
    if term == L1:
        for k in range(len(b)):
            total += abs(down(total, a, i, k) - across(total, b, k, j))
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
def distances(term: int, a: Matrix, b: Matrix, offset: float, out: OutMatrix) -> None:
    """out (m, n) = offset - the distance from each row of a (m, k) to each column of b (k, n)."""
    rows, columns = out.shape
    for j in range(0, columns, LANES):
        for i in range(0, rows, _ROWS):
            store_tile(out, i, j, offset - _distance(_narrow(), term, a, b, i, j))
