"""The sparse update in plain PyTorch, on static shapes."""

import torch
from torch import Tensor

from kgtrain.gpu.layout import Merged, Runs, Update
from kgtrain.gpu.tables import DeviceTable


def merge(update: Update, gradients: Tensor, rows: Tensor, runs: Runs, out: Merged) -> None:
    """Sum the `gradients` (n, width) by row, with those of the penalty on their `rows`."""
    places = torch.arange(len(runs.order), device=rows.device)
    slots = torch.searchsorted(runs.starts, places, right=True) - 1
    gradients = gradients[runs.order]
    out.penalties.zero_()
    coefficient, norm, _, is_complex = update.penalty
    if coefficient:
        counts = (runs.order >= update.single) | (places == runs.starts[slots])
        x = rows[runs.order] * (counts & (runs.order < update.penalised))[:, None]
        if is_complex:
            slopes = x * torch.hypot(x, x.roll(x.shape[1] // 2, 1))
        else:
            slopes = x.sign() * x.abs() ** (norm - 1)
        gradients = gradients + coefficient * norm * slopes
        out.penalties.index_add_(0, slots, coefficient * (slopes * x).sum(1))
    out.sums.zero_().index_add_(0, slots, gradients)
    if update.once:
        out.squares.copy_(out.sums.square().mean(1))
    else:
        out.squares.zero_().index_add_(0, slots, gradients.square().mean(1))


def adagrad(table: DeviceTable, ids: Tensor, merged: Merged, lr: Tensor) -> None:
    """Update these distinct rows, but for frozen ones and -1, which add nothing to row 0."""
    is_live = (ids >= 0) & (table.frozen[ids] == 0)
    ids, sums = ids * is_live, merged.sums.where(is_live[:, None], 0)
    squares = merged.squares.where(is_live, 0) if table.state.ndim == 1 else sums.square()
    roots = table.state.index_add_(0, ids, squares)[ids].sqrt().view(len(ids), -1)
    table.values.index_add_(0, ids, -lr * sums / (roots + 1e-10))
