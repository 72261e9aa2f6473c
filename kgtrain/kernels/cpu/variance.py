"""Sums over the rows of sparse gradients, and the correction of one by a snapshot's."""

from kgtrain.kernels.cpu.jit import LANES, Index, Matrix, Out, Vector, kernel
from kgtrain.kernels.cpu.rows import upcoming
from kgtrain.kernels.cpu.tile_math import fma
from kgtrain.kernels.cpu.tiles import load, prefetch, store, sum_lanes, zero


@kernel
def correct(
    sums: Out[Matrix],
    squares: Out[Vector],
    old: Matrix,
    total: Matrix,
    slots: Index,
    counts: Vector,
) -> None:
    """sums[i] += total[s] / counts[s] - old[i], where s = slots[i].

    Row-wise Adagrad's `squares` gain what the row's own has gained, so its step stays bounded.
    """
    width = sums.shape[1]
    for i in range(len(slots)):
        if counts[slots[i]] < 2:  # the two terms are one and the same
            continue
        whole, later, share = total[slots[i]], total[upcoming(slots, i)], 1 / counts[slots[i]]
        gain = zero()
        for k in range(0, width, LANES):
            prefetch(later, k)
            g = load(sums[i], k)
            v = fma(load(whole, k), share, g - load(old[i], k))
            gain = fma(v - g, v + g, gain)
            store(sums[i], k, v)
        squares[i] += max(0, sum_lanes(gain) / width)


@kernel
def inner(a: Matrix, of_a: Index, b: Matrix, of_b: Index) -> float:
    """The sum of a[of_a] * b[of_b]."""
    total = 0.0
    for i in range(len(of_a)):
        x, y, part = a[of_a[i]], b[of_b[i]], zero()
        for k in range(0, len(x), LANES):
            part = fma(load(x, k), load(y, k), part)
        total += sum_lanes(part)
    return total


@kernel
def squared_gap(a: Matrix, b: Matrix, ids: Index) -> float:
    """The sum of (a[ids] - b[ids]) ** 2."""
    total = 0.0
    for i in range(len(ids)):
        x, y, part = a[ids[i]], b[ids[i]], zero()
        for k in range(0, len(x), LANES):
            gap = load(x, k) - load(y, k)
            part = fma(gap, gap, part)
        total += sum_lanes(part)
    return total
