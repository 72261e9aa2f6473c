"""The plain losses and their gradients, in a few passes over each row of scores.

The gradient of a query is its answer less the softmax's mean of the candidates. The answer is one
draw from the data, so taking that mean from k draws adds about 1 / k to the variance. In return,
two of a step's three matrix products become sparse.
"""

import numpy as np

from kgtrain.core.arrays import Floats, Ids
from kgtrain.kernels.cpu.jit import LANES, FlagMatrix, Index, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.rows import bucket_of
from kgtrain.kernels.cpu.tile_math import exp_nonpositive, fma, if_less, log1p_unit, maximum
from kgtrain.kernels.cpu.tiles import (
    Tile,
    lanes_set,
    load,
    load_or,
    lowest_bit,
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
    """The loss of a score x that ought to be low, and its derivative."""
    if hinge:
        return maximum(x + margin, 0.0), if_less(0.0, x + margin, 1.0, 0.0)
    small = exp_nonpositive(-abs(x))
    return maximum(x, 0.0) + log1p_unit(small), if_less(x, 0.0, small, 1.0) / (1.0 + small)


@kernel
def loss_and_gradient(
    positives: Out[Vector],
    negatives: Out[Matrix],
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

        shares, losses, grads = zero(), zero(), zero()
        for k in range(0, len(row), LANES):
            score = load_or(row, k, ABSENT)
            share = if_less(score, ABSENT / 2, 0.0, exp_nonpositive((score - peak) * temperature))
            loss, grad = _excess(score - baseline, hinge, margin)
            shares += share
            losses, grads = fma(share, loss, losses), fma(share, grad, grads)
            store(row, k, share * grad)
        scale = weight / max(sum_lanes(shares), np.float32(0.5))  # 1 or more, unless none counts
        negative_loss += scale * sum_lanes(losses)

        if pairwise:
            positive_loss = negative_loss
            positives[i] = -scale * sum_lanes(grads)
        else:
            loss, grad = _excess(zero() - positives[i], hinge, margin)
            positive_loss += weight * max_lanes(loss)
            positives[i] = -0.5 * weight * max_lanes(grad)
            scale *= np.float32(0.5)
        for k in range(0, len(row), LANES):
            store(row, k, load(row, k) * scale)
    return positive_loss, negative_loss


@kernel
def _mask(
    scores: Out[Matrix],
    candidates: Index,
    answers: Index,
    anchors: Index,
    last: Out[Index],
    previous: Out[Index],
) -> None:
    """The columns of a bucket form a list: `last[bucket]`, then `previous` of that, and so on."""
    for j in range(len(candidates)):
        bucket = bucket_of(candidates[j], len(last))
        previous[j], last[bucket] = last[bucket], j
    for i in range(len(scores)):
        for own in (answers[i], anchors[i]):
            j = last[bucket_of(own, len(last))]
            while j != _NONE:
                if candidates[j] == own:
                    scores[i, j] = ABSENT
                j = previous[j]


def mask(scores: Floats, candidates: Ids, answers: Ids, anchors: Ids) -> None:
    """Leave each row's answer and anchor out of its loss, wherever they are candidates."""
    last = np.full(2 << len(candidates).bit_length(), _NONE)
    _mask(scores, candidates, answers, anchors, last, np.empty_like(candidates))


@kernel
def mask_types(scores: Out[Matrix], takes: FlagMatrix, types: Index) -> None:
    """Leave column j out of row i's loss, unless `takes[i, types[j]]`."""
    for i in range(len(scores)):
        row, is_taken = scores[i], takes[i]
        for j in range(len(types)):
            row[j] = row[j] if is_taken[np.uint64(types[j])] else ABSENT


@kernel
def softmax_and_gradient(
    positives: Out[Vector],
    anchors: Out[Vector],
    negatives: Out[Matrix],
    logq: Vector,
    weights: Vector,
) -> float:
    """Replace scores (n,), (n,) and (n, m) by their gradients. Returns the weighted sum of losses.

    Triple i's softmax is over its positive, its anchor, and its negatives plus `logq` (m,).
    """
    loss = 0.0
    for i in range(len(positives)):
        row, highest = negatives[i], zero() + max(positives[i], anchors[i])
        for k in range(0, len(row), LANES):
            highest = maximum(load_or(row, k, ABSENT) + load(logq, k), highest)
        peak, shares = max_lanes(highest), zero()
        for k in range(0, len(row), LANES):
            share = exp_nonpositive(load_or(row, k, ABSENT) + load(logq, k) - peak)
            shares += share
            store(row, k, share)
        anchor = np.exp(anchors[i] - peak)
        others = sum_lanes(shares) + anchor
        total = others + np.exp(positives[i] - peak)
        loss += weights[i] * (np.log(total) + (peak - positives[i]))

        scale = weights[i] / total
        positives[i], anchors[i] = -scale * others, scale * anchor
        for k in range(0, len(row), LANES):
            store(row, k, load(row, k) * scale)
    return loss


@kernel
def _draw(
    grads: Matrix,
    samples: int,
    dither: Vector,
    phases: Vector,
    lanes: Out[Vector],
    last: Out[Index],
    previous: Out[Index],
    rows: Out[Index],
    values: Out[Vector],
) -> None:
    """Round the small gradients of each row at random, without bias, to zero or to one quantum.

    A quantum is 1 / `samples` of the row's sum. Each lane sums its gradients from a random start,
    and keeps those that pass a whole quantum, so a row keeps at most `samples` + LANES of them.
    Column j's entries form a list: `last[j]`, then `previous` of that, and so on.
    """
    count = 0
    for i in range(len(grads)):
        row, total = grads[i], zero()
        for k in range(0, len(row), LANES):
            total += load(row, k)
        quantum = sum_lanes(total) / np.float32(samples)
        if not quantum > 1e-30:
            continue
        level = (load(phases, 0) + dither[i]) * quantum
        level = if_less(level, quantum, level, level - quantum)
        for k in range(0, len(row), LANES):
            grad = load(row, k)
            level += if_less(grad, quantum, grad, quantum)
            kept = if_less(level, quantum, 0.0, if_less(0.0, grad, maximum(grad, quantum), 0.0))
            level = if_less(level, quantum, level, level - quantum)
            drawn = lanes_set(kept)
            store(lanes, 0, kept)
            while drawn and count < len(rows):
                lane, drawn = lowest_bit(drawn), drawn & (drawn - 1)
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
    d_queries: Out[Matrix],
    d_candidates: Out[Matrix],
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
            query, d_query, grad = queries[rows[entry]], d_queries[rows[entry]], values[entry]
            entry = previous[entry]
            later = rows[max(0, entry if entry != _NONE else last[min(j + 1, len(last) - 1)])]
            for k in range(0, width, LANES):
                prefetch(queries[later], k)
                prefetch(d_queries[later], k)
                store(d_query, k, fma(grad, load(candidate, k), load(d_query, k)))
                store(d_candidate, k, fma(grad, load(query, k), load(d_candidate, k)))


def sampled_backward(
    samples: int, dither: Floats, q: Floats, c: Floats, grads: Floats, dq: Floats, dc: Floats
) -> None:
    """As `Dot.backward` on average, for `grads` (m, n) >= 0 and `dither` (m,) uniform in [0, 1)."""
    capacity = len(q) * min(samples + LANES, len(c))
    last, previous, rows = np.full(len(c), _NONE), np.empty(capacity, int), np.zeros(capacity, int)
    lists = last, previous, rows, np.empty(capacity, np.float32)
    _draw(grads, samples, dither, _PHASES, np.empty(LANES, np.float32), *lists)
    _spread(*lists, q, c, dq, dc)
