"""One step on a device, from ids to updated rows. It reads nothing back, so it can be replayed."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, Triples
from kgtrain.core.timers import Timers
from kgtrain.heads.link.device_layout import StepLayout
from kgtrain.heads.link.device_loss import DeviceLoss
from kgtrain.heads.link.device_sampler import DeviceSampler
from kgtrain.heads.link.loss import named_losses
from kgtrain.heads.steps import Steps
from kgtrain.kernels.cuda import choice
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.updates import DeviceTable, Merged
from kgtrain.storage.tables import EmbeddingTable


class Slot(NamedTuple):
    """A step's input and output. Tail steps have one and head steps another, so they overlap."""

    words: Tensor
    floats: Tensor
    merged: list[Merged]  # for each of the layout's updates


class Step:
    """Updates the rows that `tables` keep. The gradients of copies stay in the slot."""

    def __init__(
        self,
        settings: Settings,
        layout: StepLayout,
        tables: Mapping[str, DeviceTable],
        device: Device,
    ) -> None:
        self._loss, self._layout, self._tables, self._device = settings.loss, layout, tables, device
        self.kernels = choice.choose(settings, layout, device)
        self._head = DeviceLoss(settings, layout, self.kernels.pairwise, device)
        self._lr, self._totals = device.zeros(), device.zeros(4)
        self._shares = device.send(np.array([0.5, 0.5, 1, 1], np.float32))  # of the four losses
        self._penalties = device.zeros(sum(layout.capacities))
        # Graphs that share their memory may leave nothing in it, so all outputs are made here.
        has_copies = any(len(table.values) > len(table.state) for table in tables.values())
        merged = self._merged()
        self.slots = [
            Slot(device.zeros(layout.words, dtype=torch.int64), device.zeros(layout.floats), each)
            for each in (merged, self._merged() if has_copies else merged)
        ]
        me = weakref.proxy(self)  # a cycle would keep the tables on the device after their run
        self._works = device.replayed(*(partial(Step._compute, me, turn) for turn in range(2)))

    def run(self, turn: int, lr: float) -> None:
        """Queue the step whose batch is in that turn's slot."""
        self._lr.fill_(lr)
        self._works[turn]()

    def losses(self) -> dict[str, float]:
        """Their sums since the last call. This waits for the device."""
        totals = self._totals.tolist()
        self._totals.zero_()
        return named_losses(self._loss, *totals)

    def _merged(self) -> list[Merged]:
        layout, zeros = self._layout, self._device.zeros
        return [
            Merged(zeros(len(each), layout.specs[update.table].width), zeros(len(each)), each)
            for update, each in zip(
                layout.updates, self._penalties.split(layout.capacities), strict=True
            )
        ]

    def _compute(self, turn: int) -> None:
        slot, tables = self.slots[turn], self._tables
        ids, runs = self._layout.unpack(slot.words)
        rows = {name: tables[name].values.index_select(0, each) for name, each in ids.items()}
        leaves = {name: each.detach().requires_grad_() for name, each in rows.items()}
        with (
            self._device.products(self.kernels.precision),
            torch.autograd.set_multithreading_enabled(False),
        ):
            losses = self._head.losses(turn, leaves, ids, slot.floats)
            slopes = torch.autograd.grad(losses, [*leaves.values()], self._shares)
        gradients = dict(zip(leaves, slopes, strict=True))
        for update, run, merged in zip(self._layout.updates, runs, slot.merged, strict=True):
            name, span = update.table, update.span
            self.kernels.rows.merge(update, gradients[name][span], rows[name][span], run, merged)
            if len(tables[name].state):
                self.kernels.rows.adagrad(tables[name], run.ids, merged, self._lr)
        self._totals += losses.detach()
        self._totals[3:] += self._penalties.sum()


class ResidentSteps(Steps):
    """The host's tables stand as they were until they are published."""

    is_queued = True

    def __init__(
        self,
        settings: Settings,
        layout: StepLayout,
        tables: Mapping[str, EmbeddingTable],
        edges: tuple[Triples, Floats | None],
        device: Device,
        timers: Timers,
    ) -> None:
        self._homes, self._timers = tables, timers
        self._tables = {name: DeviceTable.of(table, device) for name, table in tables.items()}
        self._sampler = DeviceSampler(*edges, settings, layout, device)
        self._step = Step(settings, layout, self._tables, device)
        self.precision = self._step.kernels.precision

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        assert step is not None, "a lone worker has a step in every round"
        self._timers.enter("sample")
        slot, (words, floats) = self._step.slots[step % 2], self._sampler.batch(step)
        slot.words.copy_(words)
        slot.floats.copy_(floats)
        self._timers.enter("forward")
        self._step.run(step % 2, lr)

    def losses(self) -> dict[str, float]:
        self._timers.enter("forward")
        return self._step.losses()

    def publish(self) -> None:
        for name, table in self._tables.items():
            table.write_back(self._homes[name])
