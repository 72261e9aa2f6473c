"""Matrix products of float32 arrays, whose operands are rounded to bfloat16 or left alone."""

from kgtrain.arrays import Floats
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.cpu import LANES
from kgtrain.kernels.jit import Matrix, OutMatrix, kernel
from kgtrain.kernels.sweep import DOT, PAIRS, multiply
from kgtrain.kernels.tile_math import pair_lanes, pair_neighbours
from kgtrain.kernels.tiles import load, load_tile, store, store_tile, transposed, zero, zeros_of

_square = zeros_of(LANES, 1)


@kernel
def transpose(a: Matrix, out: OutMatrix) -> None:
    for i in range(0, a.shape[0], LANES):
        for j in range(0, a.shape[1], LANES):
            store_tile(out, j, i, transposed(load_tile(_square(), a, i, j)))


@kernel
def _multiply_turned(
    term: int, a: Matrix, b: Matrix, panel: OutMatrix, out: OutMatrix, add: bool
) -> None:
    """`multiply` by b.T, which is turned a panel at a time, so that it never leaves the cache."""
    for start in range(0, len(b), panel.shape[1]):
        rows = b[start : start + panel.shape[1]]
        turned = panel[:, : len(rows)]
        transpose(rows, turned)
        multiply(term, a, turned, out[:, start : start + len(rows)], add)


@kernel
def _pair_columns(a: Matrix, out: OutMatrix) -> None:
    for i in range(len(a)):
        for k in range(0, out.shape[1], LANES):
            store(out[i], k, pair_neighbours(load(a[i], 2 * k), load(a[i], 2 * k + LANES)))


@kernel
def _pair_rows(a: Matrix, out: OutMatrix) -> None:
    for i in range(len(out)):
        for k in range(0, a.shape[1], LANES):
            second = load(a[2 * i + 1], k) if 2 * i + 1 < len(a) else zero()
            store(out[i], k, pair_lanes(load(a[2 * i], k), second))


class Products:
    """Products for one thread. Sums and results are float32 at either precision."""

    def __init__(self, bfloat16: bool) -> None:
        self.bfloat16 = bfloat16
        self._term = PAIRS if bfloat16 else DOT
        self._left, self._right, self._panel = Scratch(), Scratch(), Scratch()

    def a_b(self, a: Floats, b: Floats, out: Floats, add: bool = False) -> None:
        """out = a @ b."""
        left, right = self._by_column(a, self._left), self._by_row(b, self._right)
        multiply(self._term, left, right, out, add)

    def at_b(self, a: Floats, b: Floats, out: Floats, add: bool = False) -> None:
        """out = a.T @ b."""
        left, right = self._by_row(a, self._left), self._by_row(b, self._right)
        multiply(self._term, left.T, right, out, add)

    def a_bt(self, a: Floats, b: Floats, out: Floats, add: bool = False) -> None:
        """out = a @ b.T."""
        a, b = self._by_column(a, self._left), self._by_column(b, self._right)
        _multiply_turned(self._term, a, b, self._panel(b.shape[1], 2 * LANES), out, add)

    def _by_column(self, a: Floats, scratch: Scratch) -> Floats:
        """An operand whose columns are summed over."""
        if not self.bfloat16:
            return a
        pairs = scratch(a.shape[0], (a.shape[1] + 1) // 2)
        _pair_columns(a, pairs)
        return pairs

    def _by_row(self, a: Floats, scratch: Scratch) -> Floats:
        """An operand whose rows are summed over."""
        if not self.bfloat16:
            return a
        pairs = scratch((a.shape[0] + 1) // 2, a.shape[1])
        _pair_rows(a, pairs)
        return pairs
