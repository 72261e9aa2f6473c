"""Tables on a device. A step there is replayed, so it finds its batch and rows in fixed places."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.options import ComputeSettings
from kgtrain.core.arrays import NO_IDS, Ids
from kgtrain.kernels.cuda import choice, runs
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.products import Matrices
from kgtrain.kernels.cuda.updates import DeviceTable, Layout, Merged
from kgtrain.storage.tables import EmbeddingTable, Needs, Store

_BYTES_AT_ONCE = 1 << 24
Homes = Mapping[str, EmbeddingTable]  # the host's tables


class DevicePlan(NamedTuple):
    device: Device
    layout: Layout
    compute: ComputeSettings
    overlaps: bool  # a step whose rows lie elsewhere may lack the update before it
    kept: Needs  # rising ids of rows that no other worker reads, which may stay on the device


class DeviceBatch(NamedTuple):
    turn: int  # 0 and 1 alternate, and each has its slot, so one loads while the other computes
    ids: Any  # a host's array for each table, or for resident tables the layout's words there
    inputs: Mapping[str, np.ndarray | Tensor]  # whatever else the loss reads, in fixed shapes


Batches = Callable[[int], DeviceBatch]  # by round
Gradients = Mapping[str, Tensor | Matrices]  # of each table's occurrences


class DeviceStore(Store):
    """Whole tables on the device. The host's stand as they were until they are published.

    In a round, a worker calls `pull`, queues a step that calls `slot` and `apply`, and calls
    `push`. Those two in the middle read nothing back and keep no state on the host.
    """

    is_resident = True

    def __init__(self, homes: Homes, plan: DevicePlan) -> None:
        self._homes, self._plan = homes, plan
        self.layout, self.device = layout, device = plan.layout, plan.device
        self._kept: dict[str, Any] = dict.fromkeys(homes)  # ids, or None for all
        self.tables = {}
        for name, home in homes.items():
            copies = 0  # for each slot
            if not self.is_resident:
                self._kept[name] = kept = plan.kept.get(name, NO_IDS)
                copies = min(layout.reads[name], layout.specs[name].rows - len(kept))
            self.tables[name] = to_device(home, device, self._kept[name], 2 * copies)
        row_wise = all(table.state.ndim == 1 for table in self.tables.values())
        self.kernels = choice.row_kernels(layout, row_wise, device, plan.compute.fused)
        # Graphs that share their memory may leave nothing in it, so all outputs are made here.
        self._penalties = device.zeros(sum(layout.capacities))
        merged = self._outputs()
        self._merged = merged, merged if self.is_resident else self._outputs()
        self._inputs: list[dict[str, Tensor]] = [{}, {}]

    def pull(self, number: int, batches: Batches) -> None:
        """Put that round's batch in its slot, with its rows."""
        if isinstance(words := (due := batches(number)).ids, dict):
            words, _ = runs.pack(
                self.layout, words, {n: runs.stable_order(own) for n, own in words.items()}
            )
        self._load(due, words)

    def slot(self, turn: int) -> tuple[dict[str, Tensor], ...]:
        """The tables' values, the batch's places there, and its inputs. Equal ids share a place."""
        places, _ = self.layout.unpack(self._inputs[turn]["words"])
        return {n: table.values for n, table in self.tables.items()}, places, self._inputs[turn]

    def apply(self, turn: int, gradients: Gradients, lr: Tensor) -> None:
        """Update the kept rows, and leave the others' gradients to `push`."""
        _, by_update = self.layout.unpack(self._inputs[turn]["words"])
        updates = [*zip(self.layout.updates, by_update, self._merged[turn], strict=True)]
        for update, run, merged in updates:  # whose penalties need the rows as they were
            if isinstance(own := gradients[update.table], Matrices):
                own.merge(update, run, merged)
            else:
                values = self.tables[update.table].values
                self.kernels.merge(update, own[update.span], values, run, merged)
        for update, run, merged in updates:
            if len(self.tables[update.table].state):
                self.kernels.adagrad(self.tables[update.table], run.ids, merged, lr)

    def skip(self, turn: int) -> None:
        """In the place of a step. Other ranks have planned for its gradients, so they get zeros."""
        for merged in self._merged[turn]:
            merged.sums.zero_()
            merged.squares.zero_()

    def push(self, lr: float, batches: Batches) -> None:
        """Update the rows that lie elsewhere, now or in the next round, and fetch ahead."""

    def penalty(self) -> Tensor:
        """On the rows of the steps since the last call."""
        total = self._penalties.sum()
        self._penalties.zero_()
        return total

    def publish(self) -> None:
        for name, table in self.tables.items():
            to_host(table, self._homes[name], self._kept[name])

    def _load(self, batch: DeviceBatch, words: np.ndarray | Tensor) -> None:
        slot = self._inputs[batch.turn]
        for name, values in {"words": words, **batch.inputs}.items():
            slot[name] = self.device.send(values, slot.get(name))

    def _outputs(self) -> list[Merged]:
        layout, zeros = self.layout, self.device.zeros
        pairs = zip(layout.updates, self._penalties.split(layout.capacities), strict=True)
        return [
            Merged(zeros(len(p), layout.specs[u.table].width), zeros(len(p)), p) for u, p in pairs
        ]


def to_device(
    table: EmbeddingTable, device: Device, kept: Ids | None = None, copies: int = 0
) -> DeviceTable:
    """The `kept` rows of a table, or all, and space for so many copies."""
    values, state, frozen = table.values.array, table.state.array, table.frozen.array
    count = len(values if kept is None else kept)
    there = DeviceTable(
        device.zeros(count + copies, values.shape[1]),
        device.zeros(count, *state.shape[1:]),
        device.zeros(count + copies, dtype=torch.uint8),
    )
    there.frozen[count:] = 1
    for array, out in zip((values, state, frozen.view(np.uint8)), there, strict=True):
        upload(array, out[:count], device, kept)
    return there


def to_host(there: DeviceTable, table: EmbeddingTable, kept: Ids | None = None) -> None:
    for array, rows in (table.values.array, there.values), (table.state.array, there.state):
        for part in _parts(array, len(there.state)):
            array[part if kept is None else kept[part]] = rows[part].cpu().numpy()


def upload(array: np.ndarray, out: Tensor, device: Device, rows: Ids | None = None) -> Tensor:
    """Fill `out` with an array, or with some of its `rows`, in bounded memory."""
    for part in _parts(array, len(out)) if len(array) else ():
        device.send(array[part if rows is None else rows[part]], out[part])
        device.wait()
    return out


def _parts(array: np.ndarray, count: int) -> list[slice]:
    size = max(1, _BYTES_AT_ONCE // max(1, array[:1].nbytes))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
