"""The losses of `scoring.losses` and their gradients, in two passes over each row of scores."""

import numpy as np

from kgtrain.kernels.cpu import LANES
from kgtrain.kernels.jit import Index, OutMatrix, OutVector, Vector, inline, kernel
from kgtrain.kernels.tile_math import exp_nonpositive, fma, if_less, log1p_unit, maximum
from kgtrain.kernels.tiles import Tile, load, load_or, max_lanes, store, sum_lanes, zero

# The score of a negative that does not count. Only an overflow can score as low.
_ABSENT = np.float32(-3e38)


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
            row[own_columns[i]] = _ABSENT
        highest = zero() + _ABSENT
        for k in range(0, len(row), LANES):
            highest = maximum(load_or(row, k, _ABSENT), highest)
        peak, baseline = max_lanes(highest), positives[i] if pairwise else np.float32(0)

        shares, losses, slopes = zero(), zero(), zero()
        for k in range(0, len(row), LANES):
            score = load_or(row, k, _ABSENT)
            share = if_less(score, _ABSENT / 2, 0.0, exp_nonpositive((score - peak) * temperature))
            loss, slope = _excess(score - baseline, hinge, margin)
            shares, losses, slopes = (
                shares + share,
                fma(share, loss, losses),
                fma(share, slope, slopes),
            )
            store(row, k, share * slope)
        scale = weight / sum_lanes(shares)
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
