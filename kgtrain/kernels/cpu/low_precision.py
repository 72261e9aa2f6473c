"""Matrix products of operands that are rounded to 16 bits, at about twice the rate.

One float's place holds a pair of them, which one instruction multiplies by another pair.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kgtrain.core.arrays import Floats
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu.jit import LANES, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.precision import BFLOAT16, INT16, beside_scores, has_amx
from kgtrain.kernels.cpu.products import (
    PAIRS,
    PANEL,
    ROWS,
    Products,
    multiply,
    multiply_turned,
    narrow,
    transpose,
    wide,
)
from kgtrain.kernels.cpu.tile_math import (
    add_int16_products,
    fma,
    from_int32,
    maximum,
    pair_int16,
    pair_lanes,
    power_of_two_below,
    sqrt,
)
from kgtrain.kernels.cpu.tiles import (
    Tile,
    across,
    down,
    keep_rolled,
    load,
    max_lanes,
    store,
    store_tile,
    sum_lanes,
    zero,
)

# An int16 vector's norm is at most this, before rounding. So each value fits, and by the
# Cauchy-Schwarz inequality no sum of products leaves an int32.
NORM = 32_000
_LEAST_SQUARE = 1e-24  # of a norm. Smaller ones may have lost terms to underflow.
_LEAST_FOR_AMX = 2**20  # multiplications, which pay for a call of PyTorch


@kernel
def _pair_columns(a: Matrix, out: Out[Matrix]) -> None:
    """The k-th floats of a row's two halves make a pair."""
    half = out.shape[1]
    for i in range(len(a)):
        for k in range(0, half, LANES):
            store(out[i], k, pair_lanes(load(a[i, :half], k), load(a[i, half:], k)))


@kernel
def _pair_rows(a: Matrix, out: Out[Matrix]) -> None:
    for i in range(len(out)):
        for k in range(0, a.shape[1], LANES):
            second = load(a[len(out) + i], k) if len(out) + i < len(a) else zero()
            store(out[i], k, pair_lanes(load(a[i], k), second))


class Bfloat16Products(Products):
    def __init__(self) -> None:
        super().__init__()
        self._left, self._right = Scratch(), Scratch()

    def a_b(self, a: Floats, b: Floats, out: Floats) -> None:
        multiply(PAIRS, self._by_column(a, self._left), self._by_row(b, self._right), out)

    def at_b(self, a: Floats, b: Floats, out: Floats) -> None:
        multiply(PAIRS, self._by_row(a, self._left).T, self._by_row(b, self._right), out)

    def a_bt(self, a: Floats, b: Floats, out: Floats) -> None:
        a, b = self._by_column(a, self._left), self._by_column(b, self._right)
        multiply_turned(PAIRS, a, b, self._panel(b.shape[1], PANEL), out)

    def _by_column(self, a: Floats, scratch: Scratch) -> Floats:
        """An operand whose columns are summed over."""
        _pair_columns(a, pairs := scratch(a.shape[0], (a.shape[1] + 1) // 2))
        return pairs

    def _by_row(self, a: Floats, scratch: Scratch) -> Floats:
        """An operand whose rows are summed over."""
        _pair_rows(a, pairs := scratch((a.shape[0] + 1) // 2, a.shape[1]))
        return pairs


class AmxProducts(Products):
    """PyTorch's library rounds to bfloat16 for the matrix unit. Without one it may keep float32."""

    _lock, _users, _before = threading.Lock(), 0, ""

    def __init__(self) -> None:
        self._small = Bfloat16Products()

    def a_b(self, a: Floats, b: Floats, out: Floats) -> None:
        if not self._multiplied(a, b, out):
            self._small.a_b(a, b, out)

    def at_b(self, a: Floats, b: Floats, out: Floats) -> None:
        if not self._multiplied(a.T, b, out):
            self._small.at_b(a, b, out)

    def a_bt(self, a: Floats, b: Floats, out: Floats) -> None:
        if not self._multiplied(a, b.T, out):
            self._small.a_bt(a, b, out)

    def _multiplied(self, a: Floats, b: Floats, out: Floats) -> bool:
        import torch

        if is_large := out.size * len(b) >= _LEAST_FOR_AMX:
            with self._rounding():
                torch.mm(torch.from_numpy(a), torch.from_numpy(b), out=torch.from_numpy(out))
        return is_large

    @classmethod
    @contextmanager
    def _rounding(cls) -> Iterator[None]:
        """The setting is the whole process's, so the last thread to leave puts it back."""
        import torch

        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        with cls._lock:
            if not cls._users:
                cls._before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
            cls._users += 1
        try:
            yield
        finally:
            with cls._lock:
                cls._users -= 1
                if not cls._users:
                    matmul.fp32_precision = cls._before


@inline
def _scale(square: Tile) -> Tile:
    """What 1 stands for in a vector of this squared norm. A power of two adds no error."""
    return power_of_two_below(sqrt(maximum(square, _LEAST_SQUARE)) * (2 / NORM))


@kernel
def _quantise_rows(a: Matrix, out: Out[Matrix], scales: Out[Vector]) -> None:
    """As `_pair_columns`, with a scale for each row."""
    half = out.shape[1]
    for i in range(len(a)):
        low, high, first, second = a[i, :half], a[i, half:], zero(), zero()
        for k in range(0, half, LANES):
            x, y = load(low, k), load(high, k)
            first, second = fma(x, x, first), fma(y, y, second)
        scale = _scale(zero() + sum_lanes(first + second))
        scales[i], factor = max_lanes(scale), 1.0 / scale
        for k in range(0, half, LANES):
            store(out[i], k, pair_int16(load(low, k), load(high, k), factor))


@kernel
def _quantise_columns(a: Matrix, out: Out[Matrix], scales: Out[Vector]) -> None:
    """As `_pair_rows`, with a scale for each column."""
    half, width = out.shape
    for i in range(half):
        for k in range(0, width, LANES):
            x, y = load(a[i], k), load(a[half + i], k) if half + i < len(a) else zero()
            store(scales, k, fma(x, x, fma(y, y, load(scales, k) if i else zero())))
    for k in range(0, width, LANES):
        store(scales, k, 1.0 / _scale(load(scales, k)))
    for i in range(half):
        for k in range(0, width, LANES):
            x, y = load(a[i], k), load(a[half + i], k) if half + i < len(a) else zero()
            store(out[i], k, pair_int16(x, y, load(scales, k)))
    for k in range(0, width, LANES):
        store(scales, k, 1.0 / load(scales, k))


@inline
def _sums(total: Tile, a: Matrix, b: Matrix, i: int, j: int) -> Tile:
    for k in range(len(b)):
        keep_rolled(total)
        total = add_int16_products(down(total, a, i, k), across(total, b, k, j), total)
    return from_int32(total)


@kernel
def _multiply_int16(
    a: Matrix, by_row: Matrix, b: Matrix, by_column: Matrix, out: Out[Matrix]
) -> None:
    """As `multiply`. The scales are (1, m) and (1, n)."""
    rows, columns = out.shape
    edge = columns - columns % PANEL
    for j in range(0, edge, PANEL):
        for i in range(0, rows, ROWS):
            sums = _sums(wide(), a, b, i, j) * down(wide(), by_row.T, i, 0)
            store_tile(out, i, j, sums * across(wide(), by_column, 0, j))
    for j in range(edge, columns, LANES):
        for i in range(0, rows, ROWS):
            tile = _sums(narrow(), a, b, i, j) * down(narrow(), by_row.T, i, 0)
            store_tile(out, i, j, tile * across(narrow(), by_column, 0, j))


@kernel
def _multiply_int16_turned(
    a: Matrix, by_row: Matrix, b: Matrix, by_column: Matrix, panel: Out[Matrix], out: Out[Matrix]
) -> None:
    """As `multiply_turned`."""
    for start in range(0, len(b), PANEL):
        some = slice(start, start + PANEL)
        turned = panel[:, : len(b[some])]
        transpose(b[some], turned)
        _multiply_int16(a, by_row, turned, by_column[:, some], out[:, some])


class _Int16Operand:
    def __init__(self) -> None:
        self._pairs, self._scales = Scratch(), Scratch()

    def rows(self, a: Floats) -> tuple[Floats, Floats]:
        """The pairs, and the scales (1, n) of an operand whose rows are vectors."""
        pairs, self.scales = self._pairs(len(a), (a.shape[1] + 1) // 2), self._scales(1, len(a))
        _quantise_rows(a, pairs, self.scales[0])
        return pairs, self.scales

    def columns(self, a: Floats) -> tuple[Floats, Floats]:
        width = a.shape[1]
        pairs, self.scales = self._pairs((len(a) + 1) // 2, width), self._scales(1, width)
        _quantise_columns(a, pairs, self.scales[0])
        return pairs, self.scales


class Int16Products(Products):
    """Each vector is scaled to about one norm, and rounded. The sums of products are exact."""

    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = _Int16Operand(), _Int16Operand()

    def a_b(self, a: Floats, b: Floats, out: Floats) -> None:
        _multiply_int16(*self.left.rows(a), *self.right.columns(b), out)

    def at_b(self, a: Floats, b: Floats, out: Floats) -> None:
        pairs, scales = self.left.columns(a)
        _multiply_int16(pairs.T, scales, *self.right.columns(b), out)

    def a_bt(self, a: Floats, b: Floats, out: Floats) -> None:
        panel = self._panel((b.shape[1] + 1) // 2, PANEL)
        _multiply_int16_turned(*self.left.rows(a), *self.right.rows(b), panel, out)


def products_in(precision: str) -> Products:
    if (precision := beside_scores(precision)) == BFLOAT16:
        return AmxProducts() if has_amx() else Bfloat16Products()
    return Int16Products() if precision == INT16 else Products()
