"""The products of `products.Matrices` in Triton, which reads each matrix where it lies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgtrain.kernels.cuda import triton_rows
from kgtrain.kernels.cuda.products import bmm
from kgtrain.kernels.cuda.triton_rows import add_parts, penalty_gradient
from kgtrain.kernels.cuda.updates import Merged, Runs, Update

_SIDE, _DEPTH = 64, 32  # of a tile of results, and of the terms that it takes at once
_LEAST = 16  # that `tl.dot` takes on each side


@triton.jit(do_not_specialize=["ids"])
def _transformed(
    vectors: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    depth: tl.constexpr,
    width: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """vectors: (B, n, depth). out: (B, n, width)."""
    tile = tl.program_id(0).to(tl.int64)
    down, across = (n + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    triple = tile // across // down
    i = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix = values + tl.load(ids + triple) * depth * width
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        has_a, has_b = (i < n) & (k[None, :] < depth), (k[:, None] < depth) & (j < width)
        a = tl.load(vectors + (triple * n + i) * depth + k[None, :], has_a, 0.0)
        places = j * depth + k[:, None] if TRANSPOSES else k[:, None] * width + j
        total = tl.dot(a, tl.load(matrix + places, has_b, 0.0), total, input_precision=PRECISION)
    tl.store(out + (triple * n + i) * width + j, total, (i < n) & (j < width))


@triton.jit(do_not_specialize=["order", "starts", "ids"])
def _merge_products(
    left: tl.tensor,
    right: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    n: tl.tensor,
    stride: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    coefficient: tl.tensor,
    NORM: tl.constexpr,
    PRECISION: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """left: the first n of (B, stride, height). right: the same, with width."""
    tile = tl.program_id(0).to(tl.int64)
    down, across = (height + SIDE - 1) // SIDE, (width + SIDE - 1) // SIDE
    slot = tile // across // down
    i = tile // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    j = tile % across * SIDE + tl.arange(0, SIDE)[None, :]
    first, last = tl.load(starts + slot), tl.load(starts + slot + 1)
    inside = (first < last) & (i < height) & (j < width)
    of_penalty, penalty = tl.zeros((SIDE, SIDE), tl.float32), 0.0
    if NORM > 0:
        x = tl.load(values + (tl.load(ids + slot) * height + i) * width + j, inside, 0.0)
        grad = coefficient * penalty_gradient(x, NORM)
        of_penalty, penalty = NORM * grad, (last - first).to(tl.float32) * tl.sum(grad * x)
    total, apart = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    at = first
    while at < last:
        vector, g, start = tl.load(order + at) * stride, of_penalty, 0
        while start < n:
            k = start + tl.arange(0, DEPTH)
            has_a, has_b = (i < height) & (k[None, :] < n), (k[:, None] < n) & (j < width)
            a = tl.load(left + (vector + k[None, :]) * height + i, has_a, 0.0)
            b = tl.load(right + (vector + k[:, None]) * width + j, has_b, 0.0)
            g = tl.dot(a, b, g, input_precision=PRECISION)
            start += DEPTH
        total += g
        apart += g * g
        at += 1
    tl.store(sums + (slot * height + i) * width + j, total, inside)
    tl.store(parts + 2 * tile, tl.sum(apart) / height / width)
    tl.store(parts + 2 * tile + 1, penalty)


def _precision() -> str:
    """That of PyTorch's own products, which `Device.products` sets."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def transformed(vectors: Tensor, values: Tensor, ids: Tensor, transposes: bool) -> Tensor:
    triples, n, depth = vectors.shape
    width, rows = values.shape[1] // depth, _LEAST if n <= _LEAST else _SIDE
    out = vectors.new_empty((triples, n, width))
    _transformed[triples * triton.cdiv(n, rows) * triton.cdiv(width, _SIDE),](
        vectors, values, ids, out, n, depth, width, transposes, _precision(), rows, _SIDE, _DEPTH
    )
    return out


def merge(
    update: Update, left: Tensor, right: Tensor, values: Tensor, runs: Runs, out: Merged
) -> None:
    """Any penalty is on every occurrence, and row-wise Adagrad sees each."""
    (_, n, height), width, (coefficient, norm, *_) = left.shape, right.shape[2], update.penalty
    if n * (height + width) >= height * width:
        # The gradients are then no larger than their factors, and all can be found at once.
        return triton_rows.merge(update, bmm(left.mT, right).flatten(1), values, runs, out)
    tiles = triton.cdiv(height, _SIDE) * triton.cdiv(width, _SIDE)
    parts = left.new_empty((len(runs.ids), tiles, 2))
    _merge_products[len(runs.ids) * tiles,](
        *(left, right, values, *runs, out.sums, parts, n, left.stride(0) // height, height, width),
        *(float(coefficient), norm if coefficient else 0, _precision(), _SIDE),
        _LEAST,
        num_warps=8,
    )
    add_parts(parts, out)
