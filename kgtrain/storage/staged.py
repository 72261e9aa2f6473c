"""Steps whose rows lie elsewhere. Copies come, and gradients go, on the device's side stream.

A table on the device is the rows that it keeps, and then a room of copies for each slot.
Only the main stream touches the first, and a room is filled while the other slot computes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Ids
from kgtrain.core.timers import Timers
from kgtrain.heads.link.device_layout import StepLayout
from kgtrain.heads.link.device_step import Step
from kgtrain.heads.link.sampler import Sampler
from kgtrain.heads.steps import Steps
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.updates import DeviceTable, Update
from kgtrain.storage.tables import EmbeddingTable

NO_IDS = np.empty(0, np.int64)


class Copies(NamedTuple):
    keys: Ids  # distinct and rising
    rows: Tensor  # on the device, to be filled


class Push(NamedTuple):
    update: Update
    keys: Ids  # distinct and rising
    sums: Tensor
    squares: Tensor


@dataclass
class Round:
    """What travels for one round: nothing of this worker's own, if it has no step there."""

    step: int | None
    copies: dict[str, Copies]
    pushes: list[Push]
    lr: float = 0.0
    routes: list[Any] = field(default_factory=list)  # for the subclass


class StagedSteps(Steps, ABC):
    """`kept` are the ids, rising, of the rows of `homes` that stay on the device."""

    is_queued = True
    _mends = False  # whether copies are worth fetching before the update that they will lack

    def __init__(
        self,
        settings: Settings,
        layout: StepLayout,
        homes: Mapping[str, EmbeddingTable],
        kept: Mapping[str, Ids],
        sampler: Sampler,
        device: Device,
        timers: Timers,
    ) -> None:
        self._layout, self._sampler, self._device, self._timers = layout, sampler, device, timers
        self._homes, self._kept = homes, {name: kept.get(name, NO_IDS) for name in homes}
        self._rooms, self._tables = {}, {}
        for name, ids in self._kept.items():
            self._rooms[name] = room = min(layout.reads[name], layout.specs[name].rows - len(ids))
            self._tables[name] = DeviceTable.of(homes[name], device, ids, 2 * room)
        self._step = Step(settings, layout, self._tables, device)
        self.precision = self._step.kernels.precision
        self._settings = settings
        self._next: Round | None = None  # whose copies are on their way
        self._last: Round | None = None  # whose gradients are yet to go

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        device, overlaps = self._device, self._settings.train.async_update
        if self._next is None:
            device.join()
            self._next = self._fetched(step)
        now, self._next, now.lr = self._next, None, lr
        self._timers.enter("forward")
        device.join()
        if step is not None:
            self._step.run(step % 2, lr)
        if overlaps:
            self._settle()
        self._last = now
        if overlaps or self._mends:
            self._next = self._fetched(upcoming)
        if not overlaps:
            self.flush()
            if self._next:
                with device.aside():
                    self._mend(self._next, now)

    def losses(self) -> dict[str, float]:
        self._timers.enter("forward")
        return self._step.losses()

    def flush(self) -> None:
        self._device.join()
        self._settle()

    def publish(self) -> None:
        for name, ids in self._kept.items():
            self._tables[name].write_back(self._homes[name], ids)

    def _settle(self) -> None:
        last, self._last = self._last, None
        if last:
            self._timers.enter("update")
            with self._device.aside():
                self._push(last)

    def _fetched(self, step: int | None) -> Round:
        self._timers.enter("sample")
        with self._device.aside():
            planned = self._empty() if step is None else self._planned(step)
            self._timers.enter("update")
            self._pull(planned)
        return planned

    def _empty(self) -> Round:
        copies = {name: Copies(NO_IDS, table.values[:0]) for name, table in self._tables.items()}
        merged = zip(self._layout.updates, self._step.slots[0].merged, strict=True)
        return Round(None, copies, [Push(u, NO_IDS, m.sums[:0], m.squares[:0]) for u, m in merged])

    def _planned(self, step: int) -> Round:
        """Give each row of the batch a place on the device, and send the batch in those terms."""
        batch, layout, turn = self._sampler.batch(step), self._layout, step % 2
        columns = batch.anchors, batch.relations, batch.answers, batch.negatives
        places, copies, firsts = {}, {}, {}
        for name, ids in layout.ids(turn, *map(torch.from_numpy, columns)).items():
            kept, wanted = self._kept[name], ids.numpy()
            at, is_copied = np.searchsorted(kept, wanted), ~np.isin(wanted, kept)
            keys, copy = np.unique(self._keys(name, wanted[is_copied]), return_inverse=True)
            firsts[name] = first = len(kept) + turn * self._rooms[name]
            at[is_copied] = first + copy
            places[name] = torch.from_numpy(at)
            copies[name] = Copies(keys, self._tables[name].values[first : first + len(keys)])
        words, slot = layout.pack(places), self._step.slots[turn]
        self._device.send(words.numpy(), slot.words)
        self._device.send(np.concatenate([batch.weights, batch.shifts.ravel()]), slot.floats)

        pushes = []
        for update, runs, out in zip(
            layout.updates, layout.unpack(words)[1], slot.merged, strict=True
        ):
            at = runs.ids.numpy()[runs.ids.numpy() >= 0] - firsts[update.table]
            part = slice(int(np.sum(at < 0)), len(at))  # the kept rows come first
            keys = copies[update.table].keys[at[part]]
            pushes.append(Push(update, keys, out.sums[part], out.squares[part]))
        return Round(step, copies, pushes)

    def _keys(self, table: str, ids: Ids) -> Ids:
        """One for each id, in whose order the copies are to lie."""
        return ids

    @abstractmethod
    def _pull(self, due: Round) -> None:
        """Fill its copies."""

    @abstractmethod
    def _push(self, done: Round) -> None:
        """Apply its gradients."""

    def _mend(self, due: Round, done: Round) -> None:
        """Fill again those copies of one round whose rows another has since changed."""
        raise NotImplementedError
