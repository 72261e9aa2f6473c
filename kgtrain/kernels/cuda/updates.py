"""The sparse update in plain PyTorch, on static shapes."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kgtrain.config.spec import TableSpec
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty


class Update(NamedTuple):
    """A `span` of a table's occurrences, whose gradients Adagrad takes as one update."""

    table: str
    span: slice
    once: bool = False  # row-wise Adagrad sees a row's sum, and not each occurrence
    penalty: Penalty = NO_PENALTY
    penalised: int = 0  # the penalty is on so many of the first occurrences,
    single: int = 0  # but among so many of the first it counts a row once
    damping: float = 0.0  # as in `row_adagrad`
    vectors: slice = slice(None)  # of those that a matrix has multiplied, the ones that count here

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


class Runs(NamedTuple):
    """Row `ids[k]` has the occurrences `order[starts[k] : starts[k + 1]]`, in their order."""

    order: Tensor  # (..., n)
    starts: Tensor  # (..., capacity + 1)
    ids: Tensor  # (..., capacity): rising, and then -1 for the slots that are left

    @classmethod
    def of(cls, ids: Tensor, capacity: int) -> Self:
        ordered, order = ids.sort(stable=True)
        slots = (ordered.diff(prepend=ordered[..., :1]) != 0).cumsum(-1)
        wanted = torch.arange(capacity + 1, device=ids.device).expand(*ids.shape[:-1], -1)
        starts = torch.searchsorted(slots, wanted.contiguous())
        padded = torch.nn.functional.pad(ordered, (0, 1), value=-1)
        return cls(order, starts, padded.gather(-1, starts[..., :-1]))


class Layout:
    """A step's fixed shapes: how many rows it `reads` from each table, and its `updates`.

    Merging needs the occurrences of each row side by side. That depends on the ids alone, so it is
    packed with them into a row of int64 *words*, and the step itself sorts nothing.
    """

    matrices: str | None = None  # the table whose rows are matrices, which are not gathered
    uses = 1  # of each triple's matrix in a step

    def __init__(
        self, specs: Mapping[str, TableSpec], reads: Mapping[str, int], updates: list[Update]
    ) -> None:
        self.specs, self.reads, self.updates = specs, reads, [u for u in updates if u.size]
        self.capacities = [min(u.size, specs[u.table].rows) for u in self.updates]
        self.sizes = [*reads.values()]  # of the parts of the words
        for update, capacity in zip(self.updates, self.capacities, strict=True):
            self.sizes += [update.size, capacity + 1, capacity]

    def pack(self, ids: Mapping[str, Tensor]) -> Tensor:
        parts = [ids[name] for name in self.reads]
        for update, capacity in zip(self.updates, self.capacities, strict=True):
            parts += Runs.of(ids[update.table][..., update.span], capacity)
        return torch.cat(parts, -1)

    def unpack(self, words: Tensor) -> tuple[dict[str, Tensor], list[Runs]]:
        parts = iter(words.split(self.sizes))
        ids = {name: next(parts) for name in self.reads}
        return ids, [Runs(*(next(parts) for _ in Runs._fields)) for _ in self.updates]


class Merged(NamedTuple):
    """For each slot of some runs. The sums of an empty slot mean nothing."""

    sums: Tensor  # (capacity, width)
    squares: Tensor  # (capacity,): what row-wise Adagrad adds to its state
    penalties: Tensor  # (capacity,): to which each merge adds


class DeviceTable(NamedTuple):
    """Rows that the device updates, and behind them buffers for copies, which count as frozen."""

    values: Tensor  # (kept + copies, width)
    state: Tensor  # (kept,) or (kept, width)
    frozen: Tensor  # (kept + copies,) uint8


def merge(update: Update, gradients: Tensor, values: Tensor, runs: Runs, out: Merged) -> None:
    """Sum the `gradients` (n, width) by row, with those of the penalty on the table's `values`."""
    places = torch.arange(len(runs.order), device=values.device)
    slots = torch.searchsorted(runs.starts, places, right=True) - 1
    gradients = gradients[runs.order]
    coefficient, norm, _, is_complex = update.penalty
    if coefficient:
        counts = (runs.order >= update.single) | (places == runs.starts[slots])
        x = values[runs.ids[slots]] * (counts & (runs.order < update.penalised))[:, None]
        if is_complex:
            grads = x * torch.hypot(x, x.roll(x.shape[1] // 2, 1))
        else:
            grads = x.sign() * x.abs() ** (norm - 1)
        gradients = gradients + coefficient * norm * grads
        out.penalties.index_add_(0, slots, coefficient * (grads * x).sum(1))
    out.sums.zero_().index_add_(0, slots, gradients)
    if update.once:
        out.squares.copy_(out.sums.square().mean(1))
    else:
        out.squares.zero_().index_add_(0, slots, gradients.square().mean(1))


def damped(merged: Merged, state: Tensor, damping: float) -> Merged:
    """Shortened, so that `adagrad` takes the step of `row_adagrad` from these rows' `state`."""
    common = (merged.sums.square().mean(1) - merged.squares).clamp(min=0)
    state = state + merged.squares
    shares = state / (state + damping * common).clamp(min=1e-30)
    return merged._replace(sums=merged.sums * shares.sqrt()[:, None])


def adagrad(table: DeviceTable, ids: Tensor, merged: Merged, lr: Tensor) -> None:
    """Update these distinct rows, but for frozen ones and -1, which add nothing to row 0."""
    is_live = (ids >= 0) & (table.frozen[ids] == 0)
    ids, sums = ids * is_live, merged.sums.where(is_live[:, None], 0)
    squares = merged.squares.where(is_live, 0) if table.state.ndim == 1 else sums.square()
    roots = table.state.index_add_(0, ids, squares)[ids].sqrt().view(len(ids), -1)
    table.values.index_add_(0, ids, -lr * sums / (roots + 1e-10))
