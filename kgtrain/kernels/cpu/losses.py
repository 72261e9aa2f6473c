"""The plain losses and their gradients, in a few passes over each row of scores.

The gradient of a query is its answer less the softmax's mean of the candidates. The answer is one
draw from the data, so taking that mean from k draws adds about 1 / k to the variance. In return,
two of a step's three matrix products become sparse.
"""

import numpy as np

from kgtrain.core.arrays import Floats
from kgtrain.kernels.cpu.jit import (
    LANES,
    Index,
    MaskMatrix,
    Matrix,
    OutIndex,
    OutMatrix,
    OutVector,
    Vector,
    inline,
    kernel,
)
from kgtrain.kernels.cpu.tile_math import exp_nonpositive, fma, if_less, log1p_unit, maximum
from kgtrain.kernels.cpu.tiles import (
    Tile,
    load,
    load_or,
    max_lanes,
    prefetch,
    store,
    sum_lanes,
    zero,
)

# The score of a negative that does not count. Only an overflow can score as low.
ABSENT = np.float32(-3e38)
_NONE = -1
_PHASES = np.linspace(0, 1, LANES, endpoint=False, dtype=np.float32)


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


@kernel
def _draw(
    slopes: Matrix,
    samples: int,
    dither: Vector,
    phases: Vector,
    lanes: OutVector,
    last: OutIndex,
    previous: OutIndex,
    rows: OutIndex,
    values: OutVector,
) -> None:
    """Round the small slopes of each row at random, without bias, to zero or to one quantum.

    A quantum is 1 / `samples` of the row's sum. Each lane adds up its slopes from a random start,
    and keeps those that pass a whole quantum, so a row keeps at most `samples` + LANES of them.
    Column j's entries form a list: `last[j]`, then `previous` of that, and so on.
    """
    count = 0
    for i in range(len(slopes)):
        row, total = slopes[i], zero()
        for k in range(0, len(row), LANES):
            total += load(row, k)
        quantum = sum_lanes(total) / np.float32(samples)
        if not quantum > 1e-30:
            continue
        level = (load(phases, 0) + dither[i]) * quantum
        level = if_less(level, quantum, level, level - quantum)
        for k in range(0, len(row), LANES):
            slope = load(row, k)
            level += if_less(slope, quantum, slope, quantum)
            kept = if_less(level, quantum, 0.0, if_less(0.0, slope, maximum(slope, quantum), 0.0))
            level = if_less(level, quantum, level, level - quantum)
            if max_lanes(kept) > 0:
                store(lanes, 0, kept)
                for lane in range(LANES):
                    if lanes[lane] > 0 and count < len(rows):
                        rows[count], values[count] = i, lanes[lane]
                        previous[count], last[k + lane] = last[k + lane], count
                        count += 1


@kernel
def _spread(
    last: Index,
    previous: Index,
    rows: Index,
    values: Vector,
    queries: Matrix,
    candidates: Matrix,
    d_queries: OutMatrix,
    d_candidates: OutMatrix,
) -> None:
    """Column by column, so that the candidates, which outgrow the cache, go by once."""
    width = queries.shape[1]
    for i in range(len(queries)):
        for k in range(0, width, LANES):
            store(d_queries[i], k, zero())
    for j in range(len(candidates)):
        candidate, d_candidate, entry = candidates[j], d_candidates[j], last[j]
        for k in range(0, width, LANES):
            store(d_candidate, k, zero())
        while entry != _NONE:
            query, d_query, slope = queries[rows[entry]], d_queries[rows[entry]], values[entry]
            entry = previous[entry]
            later = rows[max(0, entry if entry != _NONE else last[min(j + 1, len(last) - 1)])]
            for k in range(0, width, LANES):
                prefetch(queries[later], k)
                prefetch(d_queries[later], k)
                store(d_query, k, fma(slope, load(candidate, k), load(d_query, k)))
                store(d_candidate, k, fma(slope, load(query, k), load(d_candidate, k)))


def sampled_backward(
    samples: int, dither: Floats, q: Floats, c: Floats, slopes: Floats, dq: Floats, dc: Floats
) -> None:
    """As `Dot.backward` on average, for slopes (m, n) >= 0 and `dither` (m,) uniform in [0, 1)."""
    room = len(q) * min(samples + LANES, len(c))
    last, previous, rows = np.full(len(c), _NONE), np.empty(room, int), np.zeros(room, int)
    lists = last, previous, rows, np.empty(room, np.float32)
    _draw(slopes, samples, dither, _PHASES, np.empty(LANES, np.float32), *lists)
    _spread(*lists, q, c, dq, dc)
