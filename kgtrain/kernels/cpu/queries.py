"""Query operators, forward and backward, for training and ranking alike.

`sign` is +1 to ask for tails and -1 for heads. Row i works on `entities[anchors[i]]` and
`relations[ids[i]]`, read in place.
"""

import math

import numpy as np

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Floats, Rows, Side
from kgtrain.kernels.cpu.jit import LANES, Index, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.matrices import Runs
from kgtrain.kernels.cpu.rows import upcoming
from kgtrain.kernels.cpu.tile_math import cos_sin, fma
from kgtrain.kernels.cpu.tiles import Tile, load, prefetch, store

TRANSLATE, SCALE, COMPLEX, ROTATE, SIMPLE = range(5)
_OPERATORS = "translate", "scale", "complex", "rotate", "simple"  # in that order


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


def _vector_operator(spec: ScoreSpec, side: Side) -> tuple[int, float, float]:
    assert spec.model.fused, "PyTorch or NumPy runs the others"
    return _OPERATORS.index(spec.model.fused), 1.0 if side == "tail" else -1.0, spec.init_range


def make_queries(spec: ScoreSpec, side: Side, anchors: Rows, relations: Rows, out: Floats) -> None:
    if spec.model.has_matrices:
        Runs(side, anchors, relations).forward(out)
    else:
        apply(*_vector_operator(spec, side), *anchors, *relations, out)


def vector_queries_backward(
    spec: ScoreSpec, side: Side, anchors: Rows, relations: Rows, d: Floats, d_relations: Floats
) -> None:
    """Turn `d` from the queries' gradients into the anchors', and write the relations'."""
    backward(*_vector_operator(spec, side), *anchors, *relations, d, d_relations)
