"""The dot and L2 comparators as matrix products, which need no kernel of our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]

_RESOLUTION = {torch.float32: 1e-6, torch.float64: 1e-15}  # of a square, beside the rows' own


class _Bfloat16(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.bfloat16(), b.bfloat16()
        context.save_for_backward(a, b)
        return _widened(a, b)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (a, b), rounded = context.saved_tensors, grads[0].bfloat16()
        return _widened(rounded, b.mT), _widened(a.mT, rounded)


def _widened(a: Tensor, b: Tensor) -> Tensor:
    """A float32 result, which PyTorch offers on CUDA only."""
    return torch.bmm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def in_bfloat16(a: Tensor, b: Tensor) -> Tensor:
    return _Bfloat16.apply(a, b)


def pairwise(product: Product, comparator: str, queries: Tensor, candidates: Tensor) -> Tensor:
    """(chunks, m, d) queries against (chunks, n, d) candidates, as in `kernels.scores`."""
    dots = product(queries, candidates.mT)
    if comparator == "dot":
        return dots
    norms = queries.square().sum(-1, keepdim=True) + candidates.square().sum(-1).unsqueeze(-2)
    # Below this a square is rounding error, whose root would have a huge gradient.
    floor = norms.detach() * _RESOLUTION[dots.dtype] + 1e-30
    return -norms.add(dots, alpha=-2).clamp_min(floor).sqrt()
