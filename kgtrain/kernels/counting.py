"""The passes over a block of scores that turn it into ranks."""

from kgtrain.kernels.cpu import LANES
from kgtrain.kernels.jit import Index, Matrix, OutIndex, Vector, kernel
from kgtrain.kernels.tile_math import fma, if_less
from kgtrain.kernels.tiles import load, load_or, sum_lanes, zero

_BELOW_ALL = -float("inf")


@kernel
def all_finite(values: Matrix) -> bool:
    poison = zero()  # zero times an infinity or a NaN is a NaN
    for row in range(len(values)):
        for k in range(0, values.shape[1], LANES):
            poison = fma(load(values[row], k), 0.0, poison)
    return sum_lanes(poison) == 0


@kernel
def count_at_least(scores: Matrix, rows: Index, thresholds: Vector, counts: OutIndex) -> None:
    """counts[i] += how many of `scores[rows[i]]` reach `thresholds[i]`, up to 2 ** 24 a call."""
    for i in range(len(rows)):
        total = zero()
        for k in range(0, scores.shape[1], LANES):
            total += if_less(load_or(scores[rows[i]], k, _BELOW_ALL), thresholds[i], 0.0, 1.0)
        counts[i] += int(sum_lanes(total))
