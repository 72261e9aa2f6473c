"""The L1 and modulus comparators in Triton. A tile of results stays in registers to its end.

No sum crosses threads, so a pair's score has the same bits wherever it stands. Loops are `while`,
since Triton 3.6 cannot interpret a `range` whose bound is an argument.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_UNROLL = 4  # so that several loads are in flight
_SCORES_TILE, _GRADIENTS_TILE = (32, 32, 4), (16, 64, 4)  # rows, columns and warps
# One binary serves all of these, so the one that a run has checked is the one that it uses.
_COUNTS = "m", "n"


@triton.jit(do_not_specialize=_COUNTS)
def _scores(
    queries: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """queries: (chunks, PARTS, width, m). candidates: the same, with n. out: (chunks, m, n)."""
    tile = tl.program_id(0).to(tl.int64)
    down, across = (m + ROWS - 1) // ROWS, (n + COLUMNS - 1) // COLUMNS
    chunk = tile // across // down
    i = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = 0
    while start < width:
        for offset in tl.static_range(UNROLL):
            k = start + offset
            has_i, has_j = (i < m) & (k < width), (j < n) & (k < width)
            line = chunk * PARTS * width + k
            x = tl.load(queries + line * m + i, has_i, 0.0)
            x = x - tl.load(candidates + line * n + j, has_j, 0.0)
            if PARTS == 2:
                y = tl.load(queries + (line + width) * m + i, has_i, 0.0)
                y = y - tl.load(candidates + (line + width) * n + j, has_j, 0.0)
                total += tl.sqrt(tl.fma(x, x, y * y))
            else:
                total += tl.abs(x)
        start += UNROLL
    tl.store(out + (chunk * m + i) * n + j, -total, (i < m) & (j < n))


@triton.jit(do_not_specialize=_COUNTS)
def _gradients(
    own: tl.tensor,
    others: tl.tensor,
    grads: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """own, out: (chunks, m, PARTS, width). others: the same, with n. grads: (chunks, n, m)."""
    tile = tl.program_id(0).to(tl.int64)
    down, across = (m + ROWS - 1) // ROWS, (width + FLOATS - 1) // FLOATS
    chunk = tile // across // down
    i = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    k = tile % across * FLOATS + tl.arange(0, FLOATS)[None, :]
    places, inside = (chunk * m + i) * PARTS * width + k, (i < m) & (k < width)
    real = tl.load(own + places, inside, 0.0)
    imaginary = tl.load(own + places + (PARTS - 1) * width, inside, 0.0)
    d_real, d_imaginary = tl.zeros((ROWS, FLOATS), tl.float32), tl.zeros((ROWS, FLOATS), tl.float32)
    start = 0
    while start < n:
        for offset in tl.static_range(UNROLL):
            j = start + offset
            grad = tl.load(grads + (chunk * n + j) * m + i, (i < m) & (j < n), 0.0)
            other, has_k = others + (chunk * n + j) * PARTS * width + k, (k < width) & (j < n)
            x = real - tl.load(other, has_k, 0.0)
            if PARTS == 2:
                y = imaginary - tl.load(other + width, has_k, 0.0)
                scale = grad * tl.rsqrt(x * x + y * y + 1e-30)
                d_real -= scale * x
                d_imaginary -= scale * y
            else:
                d_real -= tl.where(x > 0, grad, tl.where(x < 0, -grad, 0.0))
        start += UNROLL
    tl.store(out + places, d_real, inside)
    if PARTS == 2:
        tl.store(out + places + width, d_imaginary, inside)


def _gradient(own: Tensor, others: Tensor, grads: Tensor, parts: int) -> Tensor:
    (chunks, m, floats), n, (rows, columns, warps) = own.shape, others.shape[1], _GRADIENTS_TILE
    own, others, grads = own.contiguous(), others.contiguous(), grads.contiguous()
    out, width = torch.empty_like(own), floats // parts
    tiles = chunks * triton.cdiv(m, rows) * triton.cdiv(width, columns)
    _gradients[tiles,](
        own, others, grads, out, m, n, width, parts, rows, columns, _UNROLL, num_warps=warps
    )
    return out


class _Distances(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, candidates: Tensor, parts: int) -> Tensor:
        context.save_for_backward(queries, candidates)
        context.parts = parts
        (chunks, m, floats), n = queries.shape, candidates.shape[1]
        rows, columns, warps = _SCORES_TILE
        out = queries.new_empty((chunks, m, n))
        tiles = chunks * triton.cdiv(m, rows) * triton.cdiv(n, columns)
        by_column = queries.mT.contiguous(), candidates.mT.contiguous()
        _scores[tiles,](
            *by_column, out, m, n, floats // parts, parts, rows, columns, _UNROLL, num_warps=warps
        )
        return out

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, candidates = context.saved_tensors
        return (  # a distance is the same from either end
            _gradient(queries, candidates, grads[0].mT, context.parts),
            _gradient(candidates, queries, grads[0], context.parts),
            None,
        )


def pairwise(comparator: str, queries: Tensor, candidates: Tensor) -> Tensor:
    """(chunks, m, d) queries against (chunks, n, d) candidates, as in `kernels.scores`."""
    return _Distances.apply(queries, candidates, {"l1": 1, "modulus": 2}[comparator])
