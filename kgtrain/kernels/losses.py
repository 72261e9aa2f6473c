"""The losses of `scoring.losses` and their gradients, in a few passes over each row of scores."""

import numpy as np

from kgtrain.kernels.cpu import LANES
from kgtrain.kernels.jit import Index, MaskMatrix, OutMatrix, OutVector, Vector, inline, kernel
from kgtrain.kernels.tile_math import exp_nonpositive, fma, if_less, log1p_unit, maximum
from kgtrain.kernels.tiles import Tile, load, load_or, max_lanes, store, sum_lanes, zero

# The score of a negative that does not count. Only an overflow can score as low.
ABSENT = np.float32(-3e38)


@inline
def _excess(x: Tile, hinge: bool, margin: float) -> tuple[Tile, Tile]:
    """The loss of a score x that ought to be low, and its slope."""
    if hinge:
        return maximum(x + margin, 0.0), if_less(0.0, x + margin, 1.0, 0.0)
    small = exp_nonpositive(-abs(x))
    return maximum(x, 0.0) + log1p_unit(small), if_less(x, 0.0, small, 1.0) / (1.0 + small)


@kernel
def loss_and_gradient(
    positives: OutVector,
    negatives: OutMatrix,
    weights: Vector,
    own_columns: Index,
    hinge: bool,
    margin: float,
    pairwise: bool,
    temperature: float,
) -> tuple[float, float]:
    """Replace scores (n,) and (n, m) by their gradients. Returns the two weighted sums of losses.

    Triple i is its own negative at `own_columns[i]`, which does not count. That may be empty.
    """
    positive_loss = negative_loss = 0.0
    for i in range(len(positives)):
        row, weight = negatives[i], weights[i]
        if len(own_columns):
            row[own_columns[i]] = ABSENT
        highest = zero() + ABSENT
        for k in range(0, len(row), LANES):
            highest = maximum(load_or(row, k, ABSENT), highest)
        peak, baseline = max_lanes(highest), positives[i] if pairwise else np.float32(0)

        shares, losses, slopes = zero(), zero(), zero()
        for k in range(0, len(row), LANES):
            score = load_or(row, k, ABSENT)
            share = if_less(score, ABSENT / 2, 0.0, exp_nonpositive((score - peak) * temperature))
            loss, slope = _excess(score - baseline, hinge, margin)
            shares, losses, slopes = (
                shares + share,
                fma(share, loss, losses),
                fma(share, slope, slopes),
            )
            store(row, k, share * slope)
        scale = weight / max(sum_lanes(shares), np.float32(0.5))  # 1 or more, unless none counts
        negative_loss += scale * sum_lanes(losses)

        if pairwise:
            positive_loss = negative_loss
            positives[i] = -scale * sum_lanes(slopes)
        else:
            loss, slope = _excess(zero() - positives[i], hinge, margin)
            positive_loss += weight * max_lanes(loss)
            positives[i] = -0.5 * weight * max_lanes(slope)
            scale *= np.float32(0.5)
        for k in range(0, len(row), LANES):
            store(row, k, load(row, k) * scale)
    return positive_loss, negative_loss


@kernel
def strike(scores: OutMatrix, columns: Index, starts: Index, stops: Index) -> None:
    """Leave `columns[starts[i] : stops[i]]` out of row i's loss."""
    for i in range(len(scores)):
        for at in range(starts[i], stops[i]):
            scores[i, columns[at]] = ABSENT


@kernel
def strike_types(scores: OutMatrix, takes: MaskMatrix, types: Index) -> None:
    """Leave column j out of row i's loss, unless `takes[i, types[j]]`."""
    for i in range(len(scores)):
        row, is_taken = scores[i], takes[i]
        for j in range(len(types)):
            row[j] = row[j] if is_taken[np.uint64(types[j])] else ABSENT


@kernel
def softmax_and_gradient(
    positives: OutVector, rivals: OutVector, negatives: OutMatrix, shifts: Vector, weights: Vector
) -> float:
    """Replace scores (n,), (n,) and (n, m) by their gradients. Returns the weighted sum of losses.

    Triple i's softmax is over its positive, its one rival, and its negatives plus `shifts` (m,).
    """
    loss = 0.0
    for i in range(len(positives)):
        row, highest = negatives[i], zero() + max(positives[i], rivals[i])
        for k in range(0, len(row), LANES):
            highest = maximum(load_or(row, k, ABSENT) + load(shifts, k), highest)
        peak, shares = max_lanes(highest), zero()
        for k in range(0, len(row), LANES):
            share = exp_nonpositive(load_or(row, k, ABSENT) + load(shifts, k) - peak)
            shares += share
            store(row, k, share)
        rival = np.exp(rivals[i] - peak)
        others = sum_lanes(shares) + rival
        total = others + np.exp(positives[i] - peak)
        loss += weights[i] * (np.log(total) + (peak - positives[i]))

        scale = weights[i] / total
        positives[i], rivals[i] = -scale * others, scale * rival
        for k in range(0, len(row), LANES):
            store(row, k, load(row, k) * scale)
    return loss
