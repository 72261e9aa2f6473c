"""The link head's steps on a device. A step reads nothing back, so that it can be replayed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core.arrays import Ids, Triples, blocks_of
from kgtrain.core.timers import Timers
from kgtrain.distributed.group import Group
from kgtrain.heads.base import Worker
from kgtrain.heads.link.device_batches import DeviceSampler, StepLayout
from kgtrain.heads.link.device_loss import DeviceLoss, device_loss
from kgtrain.heads.link.loss import named_losses
from kgtrain.heads.link.steps import Objective, host_batches
from kgtrain.heads.steps import Steps
from kgtrain.kernels.cuda.devices import device_of
from kgtrain.storage.device import DeviceBatch, DevicePlan, DeviceStore
from kgtrain.storage.tables import Specs


@dataclass(eq=False)
class DeviceSteps(Steps):
    batches: Callable[[int], DeviceBatch]
    store: DeviceStore = field()  # with no default
    loss: DeviceLoss
    timers: Timers
    is_queued = True

    def __post_init__(self) -> None:
        self.precision, device = self.loss.precision, self.store.device
        self._lr, self._round = device.zeros(), 0
        me = weakref.proxy(self)  # a cycle would keep the tables on the device after their run
        self._works = device.replayed(*(partial(DeviceSteps._compute, me, turn) for turn in (0, 1)))

    def begin(self, rounds: int) -> None:
        self._round = rounds

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        number = self._round if step is None else step  # a worker's step has its round's number
        self.timers.enter("update")
        self.store.pull(number, self._batch)
        self.timers.enter("forward")
        if step is None:
            self.store.skip(number % 2)
        else:
            self.run(number % 2, lr)
        self.timers.enter("update")
        self.store.push(lr, self._batch)
        self._round = number + 1

    def run(self, turn: int, lr: float) -> None:
        """Queue the step whose batch is in that turn's slot."""
        self._lr.fill_(lr)
        self._works[turn]()

    def losses(self) -> dict[str, float]:
        self.timers.enter("forward")
        totals = self.loss.totals()
        totals[3] += self.store.penalty()
        return named_losses(self.loss.settings, *totals.tolist())

    def _batch(self, step: int) -> DeviceBatch:
        self.timers.enter("sample")
        batch = self.batches(step)
        self.timers.enter("update")
        return batch

    def _compute(self, turn: int) -> None:
        with (
            self.store.device.products(self.precision),
            torch.autograd.set_multithreading_enabled(False),
        ):
            self.store.apply(turn, self.loss.gradients(turn, *self.store.slot(turn)), self._lr)


def owned_rows(settings: Settings, specs: Specs, edges: Triples, group: Group) -> dict[str, Ids]:
    """Under --rel_part and --mix_cpu_gpu, the rows of the relations that no other worker reads."""
    reads_all = settings.loss.relation_prediction and group.size > 1
    if reads_all or not (settings.train.rel_part and settings.compute.mix_cpu_gpu):
        return {}
    directions = 1 + settings.model.inverse_relations
    mine = np.zeros(specs[RELATIONS].rows // directions, np.int64)
    for block in blocks_of(edges):
        mine[block[:, 1]] = 1
    group.sum(readers := mine.copy())
    ids = np.flatnonzero(np.tile(mine & (readers == 1), directions))
    return {name: ids for name in specs if name != ENTITIES}


def device_steps(worker: Worker, objective: Objective) -> DeviceSteps:
    settings, specs, compute = worker.settings, worker.tables.specs, worker.settings.compute
    device, layout = device_of(compute), StepLayout(settings, specs, objective.support_width)
    kept = owned_rows(settings, specs, worker.edges[0], worker.group)
    plan = DevicePlan(device, layout, compute, settings.train.async_update, kept)
    store = worker.tables.device_store(plan)
    rest = store, device_loss(settings, layout, device, objective.support_losses), worker.timers
    if store.is_resident and not (settings.batch.typed_negatives or objective.support_width):
        return DeviceSteps(DeviceSampler(*worker.edges, settings, layout, device).batch, *rest)
    _, batches = host_batches(worker, objective)
    return DeviceSteps(lambda step: layout.of_host(batches(step)), *rest)
