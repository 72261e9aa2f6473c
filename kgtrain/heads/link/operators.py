"""A fused step's queries and their gradients, for a model whose operator has no kernel."""

import torch

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Floats, Rows, Side
from kgtrain.kernels.scores import query


class AutogradOperator:
    def __init__(self, spec: ScoreSpec) -> None:
        self._spec = spec

    def forward(self, side: Side, anchors: Rows, relations: Rows, out: Floats) -> None:
        rows = (each.table.take(each.ids, 0) for each in (anchors, relations))
        self._leaves = [torch.from_numpy(each).requires_grad_() for each in rows]
        self._queries = query(self._spec, self._leaves[0], self._leaves[1], side)
        torch.from_numpy(out).copy_(self._queries.detach())

    def backward(self, d_queries: Floats) -> list[Floats]:
        """The gradients of the last call's anchors and relations. A module's go to its weights."""
        self._queries.backward(torch.from_numpy(d_queries).contiguous())
        return [gradient_of(leaf) for leaf in self._leaves]


def gradient_of(leaf: torch.Tensor) -> Floats:
    return (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).contiguous().numpy()
