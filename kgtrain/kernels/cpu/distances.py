"""What else comparators need: matched pairs, distance gradients, and L2 through products."""

import numpy as np

from kgtrain.kernels.cpu.jit import LANES, REGISTERS, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.products import DOT, L1, L2, MODULUS, SCALED_L1, TINY
from kgtrain.kernels.cpu.tile_math import (
    fma,
    if_less,
    maximum,
    round_to_bfloat16,
    rsqrt_estimate,
    sqrt,
    times_sign,
)
from kgtrain.kernels.cpu.tiles import (
    Tile,
    down,
    load,
    load_tile,
    store,
    store_tile,
    sum_lanes,
    sum_rows,
    zero,
    zeros_of,
)

Operands = tuple[Matrix, Matrix, Matrix, Matrix, Matrix]  # those of `distances_backward`
_ROWS = REGISTERS // 8
_column = zeros_of(_ROWS, 1)
_CANDIDATES = 64  # whose strips of values and gradients stay in the first-level cache


@inline
def _gaps(query: Vector, answer: Vector, k: int) -> tuple[Tile, Tile, Tile]:
    """The real and imaginary parts of query - answer, and their modulus."""
    half = len(query) // 2
    real = load(query[:half], k) - load(answer[:half], k)
    imaginary = load(query[half:], k) - load(answer[half:], k)
    return real, imaginary, sqrt(fma(real, real, fma(imaginary, imaginary, TINY)))


@inline
def _inverse_norm(row: Vector) -> float:
    total = zero()
    for k in range(0, len(row), LANES):
        total = fma(load(row, k), load(row, k), total)
    return np.float32(1) / np.sqrt(sum_lanes(total) + np.float32(TINY))


@inline
def _matched(term: int, query: Vector, answer: Vector) -> float:
    total = zero()
    if term == SCALED_L1:
        point, scales, inverse = query[: len(answer)], query[len(answer) :], _inverse_norm(answer)
        for k in range(0, len(answer), LANES):
            total += abs(load(point, k) - load(scales, k) * (load(answer, k) * inverse))
        return -sum_lanes(total)
    if term == MODULUS:
        for k in range(0, len(query) // 2, LANES):
            total += _gaps(query, answer, k)[2]
        return -sum_lanes(total)
    for k in range(0, len(query), LANES):
        q, a = load(query, k), load(answer, k)
        total += q * a if term == DOT else abs(q - a) if term == L1 else (q - a) * (q - a)
    value = sum_lanes(total)
    return value if term == DOT else -value if term == L1 else -np.sqrt(value)


@kernel
def matched(term: int, queries: Matrix, answers: Matrix, offset: float, out: Out[Vector]) -> None:
    """The score of each query against its own answer."""
    for i in range(len(out)):
        out[i] = offset + _matched(term, queries[i], answers[i])


@inline
def _scaled_matched_backward(
    query: Vector, answer: Vector, g: float, d_query: Vector, d_answer: Vector, add: bool
) -> None:
    width, inverse, along = len(answer), _inverse_norm(answer), zero()
    point, scales, d_point, d_scales = (
        query[:width],
        query[width:],
        d_query[:width],
        d_query[width:],
    )
    for k in range(0, width, LANES):
        unit = load(answer, k) * inverse
        pull = times_sign(g, load(point, k) - load(scales, k) * unit)
        store(d_point, k, load(d_point, k) - pull)
        store(d_scales, k, fma(pull, unit, load(d_scales, k)))
        along = fma(pull * load(scales, k), unit, along)
    radial = sum_lanes(along)  # which only changes the answer's length
    for k in range(0, width, LANES):
        unit = load(answer, k) * inverse
        pull = times_sign(g, load(point, k) - load(scales, k) * unit)
        own = (pull * load(scales, k) - unit * radial) * inverse
        store(d_answer, k, own + load(d_answer, k) if add else own)


@kernel
def matched_backward(
    term: int,
    queries: Matrix,
    answers: Matrix,
    d_scores: Vector,
    d_queries: Out[Matrix],
    d_answers: Out[Matrix],
    add: bool,
) -> None:
    """Add to `d_queries`. Write `d_answers`, or add to it."""
    width = queries.shape[1]
    half = width // 2
    for i in range(len(d_scores)):
        query, answer, g = queries[i], answers[i], d_scores[i]
        d_query, d_answer = d_queries[i], d_answers[i]
        if term == SCALED_L1:
            _scaled_matched_backward(query, answer, g, d_query, d_answer, add)
            continue
        if term == MODULUS:
            for k in range(0, half, LANES):
                real, imaginary, modulus = _gaps(query, answer, k)
                scale = g / modulus
                for start, gap in ((0, real), (half, imaginary)):
                    dq, da = d_query[start : start + half], d_answer[start : start + half]
                    store(dq, k, load(dq, k) - scale * gap)
                    store(da, k, fma(scale, gap, load(da, k) if add else zero()))
            continue
        if term == L2:
            distance = -_matched(term, query, answer)
            g = g / distance if distance**2 > TINY else np.float32(0)
        for k in range(0, width, LANES):
            q, a = load(query, k), load(answer, k)
            to_answer = times_sign(g, q - a) if term == L1 else g * (q if term == DOT else q - a)
            store(d_query, k, load(d_query, k) + (g * a if term == DOT else -to_answer))
            store(d_answer, k, to_answer + load(d_answer, k) if add else to_answer)


@inline
def _l1_backward(total: Tile, i: int, k: int, block: Operands) -> None:
    q, c, g, dq, dc = block
    queries, total = load_tile(total, q, i, k), load_tile(total, dq, i, k)
    for j in range(len(c)):
        pull = times_sign(down(total, g, i, j), queries - load(c[j], k))
        total -= pull
        store(dc[j], k, sum_rows(pull) + load(dc[j], k))
    store_tile(dq, i, k, total)


@inline
def _modulus_backward(like: Tile, exact: bool, i: int, k: int, block: Operands) -> None:
    q, c, g, dq, dc = block
    half = q.shape[1] // 2
    q_real, q_imaginary = load_tile(like, q[:, :half], i, k), load_tile(like, q[:, half:], i, k)
    total_real = load_tile(like, dq[:, :half], i, k)
    total_imaginary = load_tile(like, dq[:, half:], i, k)
    c_real, c_imaginary = c[:, :half], c[:, half:]
    dc_real, dc_imaginary = dc[:, :half], dc[:, half:]
    for j in range(len(c)):
        real, imaginary = q_real - load(c_real[j], k), q_imaginary - load(c_imaginary[j], k)
        square = fma(real, real, fma(imaginary, imaginary, TINY))
        inverse = rsqrt_estimate(square)
        if exact:  # one Newton step
            inverse *= fma(square * inverse, -0.5 * inverse, 1.5)
        scale = down(like, g, i, j) * inverse
        real, imaginary = real * scale, imaginary * scale
        total_real, total_imaginary = total_real - real, total_imaginary - imaginary
        store(dc_real[j], k, sum_rows(real) + load(dc_real[j], k))
        store(dc_imaginary[j], k, sum_rows(imaginary) + load(dc_imaginary[j], k))
    store_tile(dq[:, :half], i, k, total_real)
    store_tile(dq[:, half:], i, k, total_imaginary)


@kernel
def distances_backward(
    term: int, q: Matrix, c: Matrix, g: Matrix, dq: Out[Matrix], dc: Out[Matrix]
) -> None:
    """The gradients of queries (m, d) and candidates (n, d), from those of their scores (m, n)."""
    rows, width = q.shape
    edge = rows - rows % _ROWS
    for gradients in (dq, dc):
        for i in range(len(gradients)):
            for k in range(0, width, LANES):
                store(gradients[i], k, zero())
    for j in range(0, len(c), _CANDIDATES):
        some = slice(j, j + _CANDIDATES)
        block = q, c[some], g[:, some], dq, dc[some]
        if term == L1:
            for k in range(0, width, LANES):
                for i in range(0, edge, _ROWS):
                    _l1_backward(_column(), i, k, block)
                for i in range(edge, rows):
                    _l1_backward(zero(), i, k, block)
        else:
            for k in range(0, width // 2, LANES):
                for i in range(0, edge, _ROWS):
                    if term == MODULUS:  # a loop for each: one for both runs out of registers
                        _modulus_backward(_column(), True, i, k, block)
                    else:
                        _modulus_backward(_column(), False, i, k, block)
                for i in range(edge, rows):
                    _modulus_backward(zero(), term == MODULUS, i, k, block)


@kernel
def normalise(rows: Matrix, out: Out[Matrix]) -> None:
    for i in range(len(rows)):
        inverse = _inverse_norm(rows[i])
        for k in range(0, rows.shape[1], LANES):
            store(out[i], k, load(rows[i], k) * inverse)


@kernel
def normalise_backward(rows: Matrix, units: Matrix, gradients: Out[Matrix]) -> None:
    """Turn `gradients` from those of the rows' `units` into the rows'."""
    for i in range(len(rows)):
        inverse, radial = _inverse_norm(rows[i]), _matched(DOT, units[i], gradients[i])
        for k in range(0, rows.shape[1], LANES):
            store(gradients[i], k, (load(gradients[i], k) - load(units[i], k) * radial) * inverse)


@inline
def _scaled_backward(like: Tile, i: int, k: int, block: Operands) -> None:
    q, c, g, dq, dc = block
    half = c.shape[1]
    points, scales = load_tile(like, q[:, :half], i, k), load_tile(like, q[:, half:], i, k)
    d_points, d_scales = load_tile(like, dq[:, :half], i, k), load_tile(like, dq[:, half:], i, k)
    for j in range(len(c)):
        unit = load(c[j], k)
        pull = times_sign(down(like, g, i, j), points - scales * unit)
        d_points, d_scales = d_points - pull, fma(pull, unit, d_scales)
        store(dc[j], k, sum_rows(pull * scales) + load(dc[j], k))
    store_tile(dq[:, :half], i, k, d_points)
    store_tile(dq[:, half:], i, k, d_scales)


@kernel
def scaled_backward(q: Matrix, c: Matrix, g: Matrix, dq: Out[Matrix], dc: Out[Matrix]) -> None:
    """As `distances_backward`, for SCALED_L1 and candidates of unit length. It adds to both."""
    rows = len(q)
    edge = rows - rows % _ROWS
    for j in range(0, len(c), _CANDIDATES):
        some = slice(j, j + _CANDIDATES)
        block = q, c[some], g[:, some], dq, dc[some]
        for k in range(0, c.shape[1], LANES):
            for i in range(0, edge, _ROWS):
                _scaled_backward(_column(), i, k, block)
            for i in range(edge, rows):
                _scaled_backward(zero(), i, k, block)


# L2 in training: |q - c|² = |q|² + |c|² - 2 q·c. Its terms nearly cancel for near neighbours, so
# with bfloat16 products each of them must be computed from the same rounded values.


@inline
def _operand(x: Tile, bfloat16: bool) -> Tile:
    return round_to_bfloat16(x) if bfloat16 else x


@kernel
def squared_norms(rows: Matrix, bfloat16: bool, out: Out[Vector]) -> None:
    for i in range(len(rows)):
        total = zero()
        for k in range(0, rows.shape[1], LANES):
            x = _operand(load(rows[i], k), bfloat16)
            total = fma(x, x, total)
        out[i] = sum_lanes(total)


@kernel
def l2_from_products(
    q_norms: Vector, c_norms: Vector, offset: float, scores: Out[Matrix], inverses: Out[Matrix]
) -> None:
    """Turn the products in `scores` into scores, and keep 1 / distance."""
    for i in range(len(scores)):
        for j in range(0, scores.shape[1], LANES):
            square = fma(-2.0, load(scores[i], j), load(c_norms, j) + q_norms[i])
            distance = sqrt(maximum(square, TINY))
            store(scores[i], j, offset - distance)
            store(inverses[i], j, if_less(TINY, square, 1.0 / distance, 0.0))


@kernel
def l2_weights(
    g: Matrix, bfloat16: bool, weights: Out[Matrix], row_sums: Out[Vector], column_sums: Out[Vector]
) -> None:
    """Turn `weights` from 1 / distance into g / distance, and sum it both ways."""
    for i in range(len(g)):
        total = zero()
        for j in range(0, g.shape[1], LANES):
            weight = _operand(load(g[i], j) * load(weights[i], j), bfloat16)
            store(weights[i], j, weight)
            store(column_sums, j, weight + load(column_sums, j) if i else weight)
            total += weight
        row_sums[i] = sum_lanes(total)


@kernel
def subtract_scaled(rows: Matrix, scales: Vector, bfloat16: bool, out: Out[Matrix]) -> None:
    """out -= scales[:, None] * rows."""
    for i in range(len(rows)):
        for k in range(0, rows.shape[1], LANES):
            x = _operand(load(rows[i], k), bfloat16)
            store(out[i], k, fma(-scales[i], x, load(out[i], k)))
