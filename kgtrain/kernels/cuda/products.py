"""Batched matrix products with their gradients, in plain PyTorch.

On CUDA, PyTorch 2.13 gives an outer product to a kernel whose offsets overflow on a large batch,
and which needs a C compiler. Autograd would ask for one, so these have their own backward passes.
"""

from typing import Any

import torch
from torch import Tensor

from kgtrain.kernels.cuda import updates
from kgtrain.kernels.cuda.updates import Merged, Runs, Update

RESOLUTION = {torch.float32: 1e-6, torch.float64: 1e-15}  # of a square, beside the rows' own
ALIGNMENT = 8  # values that fill the widest load, as bfloat16


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """bfloat16 operands get a float32 result, which PyTorch offers on CUDA only."""
    is_outer = a.shape[-1] == 1
    if a.dtype == torch.bfloat16:
        if a.is_cuda and not is_outer:
            return torch.bmm(a, b, out_dtype=torch.float32)
        a, b = a.float(), b.float()
    return a * b if is_outer else torch.bmm(a, b)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, candidates: Tensor, dtype: torch.dtype) -> Tensor:
        queries, candidates = queries.to(dtype), candidates.to(dtype)
        context.save_for_backward(queries, candidates)
        return bmm(queries, candidates.mT)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, candidates = context.saved_tensors
        by_pair = grads[0].to(queries.dtype)
        return bmm(by_pair, candidates), bmm(by_pair.mT, queries), None


def pairwise(comparator: str, queries: Tensor, candidates: Tensor, rounds: bool = False) -> Tensor:
    """`scores.pairwise` for the dot and L2 comparators. It `rounds` the operands to bfloat16."""
    dots = _Dots.apply(queries, candidates, torch.bfloat16 if rounds else queries.dtype)
    if comparator == "dot":
        return dots
    norms = queries.square().sum(-1, keepdim=True) + candidates.square().sum(-1).unsqueeze(-2)
    # Below this a square is rounding error, whose root would have a huge gradient.
    floor = norms.detach() * RESOLUTION[dots.dtype] + 1e-30
    return -norms.add(dots, alpha=-2).clamp_min(floor).sqrt()


def transformed(vectors: Tensor, values: Tensor, ids: Tensor, transposes: bool) -> Tensor:
    """Each of `vectors` (B, n, d) times the row-major matrix `values[id]`, or its transpose."""
    height = values.shape[1] // vectors.shape[2] if transposes else vectors.shape[2]
    matrices = values.index_select(0, ids).unflatten(1, (height, -1))
    return bmm(vectors, matrices.mT if transposes else matrices)


def merge(
    update: Update, left: Tensor, right: Tensor, values: Tensor, runs: Runs, out: Merged
) -> None:
    """`updates.merge` for the gradients `left[b].T @ right[b]`, of (B, n, height or width)."""
    updates.merge(update, bmm(left.mT, right).flatten(1), values, runs, out)


class Matrices:
    """The matrix of each triple of a step, left in its table. Its gradient stays two factors.

    `kernels` is this module, or `triton_matrices`, which makes no copy of a matrix.
    """

    def __init__(self, values: Tensor, ids: Tensor, kernels: Any) -> None:
        self.values, self.ids, self.kernels = values, ids, kernels
        self.factors: list[tuple[Tensor, Tensor]] = []  # of each product, after its backward pass

    def times(self, vectors: Tensor, transposes: bool = False) -> Tensor:
        """(..., n, d): the leading axes count the triples."""
        flat = vectors.flatten(0, -3).contiguous()
        return _Transformed.apply(flat, self, transposes).unflatten(0, vectors.shape[:-2])

    def merge(self, update: Update, runs: Runs, out: Merged) -> None:
        sides = zip(*self.factors, strict=True)
        both = (own[0] if len(own) == 1 else torch.cat(own, 1) for own in sides)
        left, right = (each[:, update.vectors] for each in both)
        self.kernels.merge(update, left, right, self.values, runs, out)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, matrices: Matrices, transposes: bool) -> Tensor:
        context.save_for_backward(vectors)
        context.matrices, context.transposes = matrices, transposes
        return matrices.kernels.transformed(vectors, matrices.values, matrices.ids, transposes)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        own, grad, vectors = context.matrices, grads[0].contiguous(), context.saved_tensors[0]
        own.factors.append(
            (grad, vectors.detach()) if context.transposes else (vectors.detach(), grad)
        )
        return (
            own.kernels.transformed(grad, own.values, own.ids, not context.transposes),
            None,
            None,
        )
