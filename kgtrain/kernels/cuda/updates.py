"""The sparse update in plain PyTorch, on static shapes."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kgtrain.core.arrays import Ids
from kgtrain.kernels.cuda.devices import Device
from kgtrain.storage.device import _parts, upload
from kgtrain.storage.gradients import NO_PENALTY, Penalty
from kgtrain.storage.tables import EmbeddingTable


class Update(NamedTuple):
    """A `span` of a table's occurrences, whose gradients Adagrad takes as one update."""

    table: str
    span: slice
    once: bool = False  # row-wise Adagrad sees a row's sum, and not each occurrence
    penalty: Penalty = NO_PENALTY
    penalised: int = 0  # the penalty is on so many of the first occurrences,
    single: int = 0  # but among so many of the first it counts a row once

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


class Merged(NamedTuple):
    """For each slot of some runs. The sums of an empty slot mean nothing."""

    sums: Tensor  # (capacity, width)
    squares: Tensor  # (capacity,): what row-wise Adagrad adds to its state
    penalties: Tensor  # (capacity,)


class DeviceTable(NamedTuple):
    """Rows that the device updates, and behind them room for copies, which count as frozen."""

    values: Tensor  # (kept + room, width)
    state: Tensor  # (kept,) or (kept, width)
    frozen: Tensor  # (kept + room,) uint8

    @classmethod
    def of(
        cls, table: EmbeddingTable, device: Device, kept: Ids | None = None, room: int = 0
    ) -> Self:
        """With the `kept` rows of a table, or all."""
        values, state, frozen = table.values.array, table.state.array, table.frozen.array
        count = len(values if kept is None else kept)
        copy = cls(
            device.zeros(count + room, values.shape[1]),
            device.zeros(count, *state.shape[1:]),
            device.zeros(count + room, dtype=torch.uint8),
        )
        copy.frozen[count:] = 1
        for array, out in zip((values, state, frozen.view(np.uint8)), copy, strict=True):
            upload(array, out[:count], device, kept)
        return copy

    def write_back(self, table: EmbeddingTable, kept: Ids | None = None) -> None:
        for array, rows in (table.values.array, self.values), (table.state.array, self.state):
            for part in _parts(array, len(self.state)):
                array[part if kept is None else kept[part]] = rows[part].cpu().numpy()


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
