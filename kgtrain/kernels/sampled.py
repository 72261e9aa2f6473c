"""The backward pass of a softmax over dot products, through a sample of its pairs.

The gradient of a query is its answer less the softmax's mean of the candidates. The answer is one
draw from the data, so taking that mean from k draws adds about 1 / k to the variance. In return,
two of a step's three matrix products become sparse.
"""

import numpy as np

from kgtrain.arrays import Floats
from kgtrain.kernels.cpu import LANES
from kgtrain.kernels.jit import Index, Matrix, OutIndex, OutMatrix, OutVector, Vector, kernel
from kgtrain.kernels.tile_math import fma, if_less, maximum
from kgtrain.kernels.tiles import load, max_lanes, prefetch, store, sum_lanes, zero

_NONE = -1
_PHASES = np.linspace(0, 1, LANES, endpoint=False, dtype=np.float32)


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


def backward(
    samples: int, dither: Floats, q: Floats, c: Floats, slopes: Floats, dq: Floats, dc: Floats
) -> None:
    """As `Dot.backward` on average, for slopes (m, n) >= 0 and `dither` (m,) uniform in [0, 1)."""
    room = len(q) * min(samples + LANES, len(c))
    last, previous, rows = np.full(len(c), _NONE), np.empty(room, int), np.zeros(room, int)
    lists = last, previous, rows, np.empty(room, np.float32)
    _draw(slopes, samples, dither, _PHASES, np.empty(LANES, np.float32), *lists)
    _spread(*lists, q, c, dq, dc)
