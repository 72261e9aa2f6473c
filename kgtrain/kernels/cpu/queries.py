"""Query operators, forward and backward, for training and ranking alike.

`sign` is +1 to ask for tails and -1 for heads. Row i works on `entities[anchors[i]]` and
`relations[ids[i]]`, read in place.
"""

import math

import numpy as np

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Rows, Side, runs
from kgtrain.kernels.cpu.jit import LANES, Flags, Index, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.rows import penalty_gradient, upcoming
from kgtrain.kernels.cpu.tile_math import cos_sin, fma
from kgtrain.kernels.cpu.tiles import Tile, load, prefetch, store, sum_lanes, zero

TRANSLATE, SCALE, COMPLEX, ROTATE, SIMPLE = range(5)
_OPERATORS = "translate", "scale", "complex", "rotate", "simple"  # in that order
_AHEAD = 1024  # floats; the CPU's own prefetcher stops at each page


@inline
def _prefetch_twice(anchor: Vector, relation: Vector, k: int) -> None:
    """Cover whole rows from a loop over their halves."""
    for at in (2 * k, 2 * k + LANES):
        prefetch(anchor, at)
        prefetch(relation, at)


@inline
def _factors(
    kind: int, sign: float, half_turn: float, relation: Vector, half: int, k: int
) -> tuple[Tile, Tile]:
    """The two vectors by which the relation multiplies an anchor's halves."""
    if kind == ROTATE:
        cos, sin = cos_sin(load(relation, k) * (0.5 / half_turn))
        return cos, sign * sin
    first, second = load(relation[:half], k), load(relation[half:], k)
    if kind == COMPLEX:
        return first, sign * second
    return (0.5 * second, 0.5 * first) if sign > 0 else (0.5 * first, 0.5 * second)


@kernel
def apply(
    kind: int,
    sign: float,
    half_turn: float,
    entities: Matrix,
    anchors: Index,
    relations: Matrix,
    ids: Index,
    queries: Out[Matrix],
) -> None:
    width = entities.shape[1]
    half = width // 2
    for i in range(len(ids)):
        anchor, relation, query = entities[anchors[i]], relations[ids[i]], queries[i]
        later_anchor, later_relation = entities[upcoming(anchors, i)], relations[upcoming(ids, i)]
        if kind in (TRANSLATE, SCALE):
            for k in range(0, width, LANES):
                prefetch(later_anchor, k)
                prefetch(later_relation, k)
                a, r = load(anchor, k), load(relation, k)
                store(query, k, fma(sign, r, a) if kind == TRANSLATE else a * r)
            continue
        for k in range(0, half, LANES):
            _prefetch_twice(later_anchor, later_relation, k)
            a, b = load(anchor[:half], k), load(anchor[half:], k)
            u, v = _factors(kind, sign, half_turn, relation, half, k)
            store(query[:half], k, b * u if kind == SIMPLE else a * u - b * v)
            store(query[half:], k, a * v if kind == SIMPLE else a * v + b * u)


@kernel
def backward(
    kind: int,
    sign: float,
    half_turn: float,
    entities: Matrix,
    anchors: Index,
    relations: Matrix,
    ids: Index,
    gradients: Out[Matrix],
    d_relations: Out[Matrix],
) -> None:
    """Turn `gradients` from the queries' into the anchors', and write the relations'."""
    width = entities.shape[1]
    half = width // 2
    for i in range(len(ids)):
        anchor, relation = entities[anchors[i]], relations[ids[i]]
        gradient, d_relation = gradients[i], d_relations[i]
        later_anchor, later_relation = entities[upcoming(anchors, i)], relations[upcoming(ids, i)]
        if kind == TRANSLATE:
            for k in range(0, width, LANES):
                store(d_relation, k, sign * load(gradient, k))
        elif kind == SCALE:
            for k in range(0, width, LANES):
                prefetch(later_anchor, k)
                prefetch(later_relation, k)
                g = load(gradient, k)
                store(d_relation, k, g * load(anchor, k))
                store(gradient, k, g * load(relation, k))
        else:
            for k in range(0, half, LANES):
                _prefetch_twice(later_anchor, later_relation, k)
                a, b = load(anchor[:half], k), load(anchor[half:], k)
                g, h = load(gradient[:half], k), load(gradient[half:], k)
                u, v = _factors(kind, sign, half_turn, relation, half, k)
                if kind == SIMPLE:
                    da, db, du, dv = h * v, g * u, 0.5 * g * b, 0.5 * h * a
                    first, second = (dv, du) if sign > 0 else (du, dv)
                else:
                    da, db, du, dv = g * u + h * v, h * u - g * v, g * a + h * b, h * a - g * b
                    first, second = du, sign * dv
                store(gradient[:half], k, da)
                store(gradient[half:], k, db)
                if kind == ROTATE:
                    radians = np.float32(math.pi) * sign / half_turn
                    store(d_relation, k, radians * (dv * u - du * v))
                else:
                    store(d_relation[:half], k, first)
                    store(d_relation[half:], k, second)


# RESCAL's relation is a square matrix M: h M for tails, M t for heads. These matrices come from
# main memory, which sets the pace. So triples are taken in runs of one relation,
# `order[bounds[r] : bounds[r + 1]]`, and each row of M serves its whole run at once.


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
def _apply_matrices(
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
def matrices_backward(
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
    first: Flags,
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


def by_relation(relations: Ids) -> tuple[Ids, Ids]:
    """An order of the triples that brings each relation together, and the bounds of its runs."""
    order = np.argsort(relations, kind="stable")
    return order, runs(relations[order])


def _vector_operator(spec: ScoreSpec, side: Side) -> tuple[int, float, float]:
    assert spec.model.fused, "the others take the plain head and scorer"
    return _OPERATORS.index(spec.model.fused), 1.0 if side == "tail" else -1.0, spec.init_range


def make_queries(spec: ScoreSpec, side: Side, anchors: Rows, relations: Rows, out: Floats) -> None:
    if spec.model.has_matrices:
        _apply_matrices(side == "tail", *anchors, *relations, *by_relation(relations.ids), out)
    else:
        apply(*_vector_operator(spec, side), *anchors, *relations, out)


def vector_queries_backward(
    spec: ScoreSpec, side: Side, anchors: Rows, relations: Rows, d: Floats, d_relations: Floats
) -> None:
    """Turn `d` from the queries' gradients into the anchors', and write the relations'."""
    backward(*_vector_operator(spec, side), *anchors, *relations, d, d_relations)
