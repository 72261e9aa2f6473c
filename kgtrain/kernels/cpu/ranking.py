"""The passes over a block of scores that turn it into ranks, and the shared-neighbour vote."""

from kgtrain.kernels.cpu.jit import LANES, Index, Matrix, Out, Vector, kernel
from kgtrain.kernels.cpu.tile_math import fma, if_less
from kgtrain.kernels.cpu.tiles import load, load_or, sum_lanes, zero

_BELOW_ALL = -float("inf")
_HUB = 1000  # edges. A neighbour with more says next to nothing, and takes long to go through.


@kernel
def all_finite(values: Matrix) -> bool:
    poison = zero()  # zero times an infinity or a NaN is a NaN
    for row in range(len(values)):
        for k in range(0, values.shape[1], LANES):
            poison = fma(load(values[row], k), 0.0, poison)
    return sum_lanes(poison) == 0


@kernel
def count_at_least(scores: Matrix, rows: Index, thresholds: Vector, counts: Out[Index]) -> None:
    """counts[i] += how many of `scores[rows[i]]` >= `thresholds[i]`, up to 2 ** 24 a call."""
    for i in range(len(rows)):
        total = zero()
        for k in range(0, scores.shape[1], LANES):
            total += if_less(load_or(scores[rows[i]], k, _BELOW_ALL), thresholds[i], 0.0, 1.0)
        counts[i] += int(sum_lanes(total))


@kernel
def vote(
    anchors: Index,
    starts: Index,
    neighbours: Index,
    firsts: Index,
    voters: Index,
    choices: Index,
    likeness: Out[Vector],
    touched: Out[Index],
    votes: Out[Matrix],
) -> None:
    """Add to each anchor's row of `votes`. `likeness` is zero before and after.

    A relation's facts are pairs of `voters`, which are sorted, and the columns of their `choices`.
    An entity's begin at its place in `firsts`, which is -1 if it has none.
    """
    for row in range(len(anchors)):
        anchor, count = anchors[row], 0
        for between in neighbours[starts[anchor] : starts[anchor + 1]]:
            degree = starts[between + 1] - starts[between]
            if degree > _HUB:
                continue
            for voter in neighbours[starts[between] : starts[between + 1]]:
                if firsts[voter] >= 0 and voter != anchor:
                    if likeness[voter] == 0:
                        touched[count] = voter
                        count += 1
                    likeness[voter] += 1 / degree
        for voter in touched[:count]:
            place = firsts[voter]
            while place < len(voters) and voters[place] == voter:
                votes[row, choices[place]] += likeness[voter]
                place += 1
            likeness[voter] = 0
