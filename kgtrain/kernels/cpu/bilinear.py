"""RESCAL's query operator, whose relation is a square matrix M: h M for tails, M t for heads.

These matrices come from main memory, which sets the pace. So triples are taken in runs of one
relation, `order[bounds[r] : bounds[r + 1]]`, and each row of M serves its whole run at once.
"""

from kgtrain.kernels.cpu.jit import LANES, Index, Mask, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.rows import penalty_gradient
from kgtrain.kernels.cpu.tile_math import fma
from kgtrain.kernels.cpu.tiles import load, prefetch, store, sum_lanes, zero

_AHEAD = 1024  # floats; the CPU's own prefetcher stops at each page


@inline
def _accumulate(by_row: bool, row: Vector, a: int, vector: Vector, out: Out[Vector]) -> None:
    """Row a's part in out = vector M (`by_row`) or in out = M vector."""
    if by_row:
        for k in range(0, len(row), LANES):
            prefetch(row, k + _AHEAD)
            store(out, k, fma(vector[a], load(row, k), load(out, k) if a else zero()))
    else:
        total = zero()
        for k in range(0, len(row), LANES):
            prefetch(row, k + _AHEAD)
            total = fma(load(row, k), load(vector, k), total)
        out[a] = sum_lanes(total)


@kernel
def apply(
    tail: bool,
    entities: Matrix,
    anchors: Index,
    relations: Matrix,
    ids: Index,
    order: Index,
    bounds: Index,
    queries: Out[Matrix],
) -> None:
    width = entities.shape[1]
    for run in range(len(bounds) - 1):
        members = order[bounds[run] : bounds[run + 1]]
        matrix = relations[ids[members[0]]]
        for a in range(width):
            for i in members:
                row = matrix[a * width : (a + 1) * width]
                _accumulate(tail, row, a, entities[anchors[i]], queries[i])


@kernel
def backward(
    tail: bool,
    entities: Matrix,
    anchors: Index,
    relations: Matrix,
    ids: Index,
    order: Index,
    bounds: Index,
    d_queries: Matrix,
    d_anchors: Out[Matrix],
    coefficient: float,
    norm: int,
    slots: Index,
    first: Mask,
    sums: Out[Matrix],
    squares: Out[Vector],
) -> float:
    """Write the anchors' gradients, and merge the matrices' as `rows.merge` would.

    One triple's gradient is an outer product plus the penalty's, and is never stored.
    """
    width, penalty = entities.shape[1], 0.0
    for run in range(len(bounds) - 1):
        members = order[bounds[run] : bounds[run + 1]]
        matrix, slot = relations[ids[members[0]]], slots[members[0]]
        mean_square = 0.0
        for a in range(width):
            start, stop = a * width, (a + 1) * width
            row, total = matrix[start:stop], sums[slot, start:stop]
            square, powers = zero(), zero()
            for i in members:
                anchor, d_query = entities[anchors[i]], d_queries[i]
                _accumulate(not tail, row, a, d_query, d_anchors[i])
                left, right = (anchor[a], d_query) if tail else (d_query[a], anchor)
                for k in range(0, width, LANES):
                    x = load(row, k)
                    grad = penalty_gradient(x, norm)
                    powers = fma(grad, x, powers)
                    g = fma(left, load(right, k), grad * (coefficient * norm))
                    square = fma(g, g, square)
                    store(total, k, g if first[i] else g + load(total, k))
            mean_square += sum_lanes(square) / width**2
            penalty += coefficient * sum_lanes(powers)
        squares[slot] = mean_square + (0 if first[members[0]] else squares[slot])
    return penalty
