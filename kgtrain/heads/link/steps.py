"""The link head at work: a worker's steps, and a probe on private copies of its tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, TableSpec
from kgtrain.config.weights import BUFFERS, WEIGHTS
from kgtrain.core.arrays import SIDES, Floats, Ids, Mask
from kgtrain.core.errors import log
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.edges import ArrayEdgeSampler, EdgeSampler, edge_sampler
from kgtrain.heads.base import Worker
from kgtrain.heads.link.fused import FusedLinkLoss
from kgtrain.heads.link.loss import LinkLoss, gradient_blocks
from kgtrain.heads.link.projected import ProjectedLinkLoss
from kgtrain.heads.link.sampler import Batch, Sampler
from kgtrain.heads.link.scsg import Scsg, ScsgSteps
from kgtrain.heads.steps import BatchLoss, HostSteps, Point, Probe, Random, Steps
from kgtrain.kernels.cpu.precision import precision_of
from kgtrain.storage.buckets import Buckets
from kgtrain.storage.disk import BufferedStore
from kgtrain.storage.tables import EmbeddingTable, Gradients, LocalStore, Specs

_PARTS = {ENTITIES: ENTITIES, WEIGHTS: "dense"}  # of a measurement, by table


class Objective:
    """What the steps train on. A head that has soft labels overrides all of it."""

    support_width = 0

    def collate(self, batch: Batch, entities: int) -> Batch:
        """With its `Support`, if there is one."""
        return batch

    def fused_loss(self, settings: Settings, specs: Specs, timers: Timers) -> LinkLoss:
        kind = ProjectedLinkLoss if PROJECTIONS in specs else FusedLinkLoss
        return kind(settings, specs, timers, precision_of(settings))

    def support_losses(self, own: Any, probabilities: Any, shared: Any, counted: Any) -> Any:
        """Each triple's loss by autograd, from the scores of its support and of its chunk's."""
        raise NotImplementedError


LINKS = Objective()


def make_loss(
    settings: Settings,
    specs: Specs,
    timers: Timers,
    objective: Objective = LINKS,
    buffers: Floats | None = None,
) -> BatchLoss:
    """Its steps change the `buffers` of any module."""
    if settings.is_fused:
        loss = objective.fused_loss(settings, specs, timers)
    else:
        from kgtrain.heads.link.plain import PlainLinkLoss

        loss = PlainLinkLoss(settings, specs, timers, objective.support_losses)
    if loss.module and buffers is not None:
        loss.module.use_buffers(buffers)
    return loss


def buffers_of(worker: Worker) -> Floats | None:
    """Frozen weights keep their statistics, so then the steps change only a copy."""
    if BUFFERS not in worker.values:
        return None
    buffers = worker.values[BUFFERS].array
    return buffers.copy() if worker.settings.train.freeze_known else buffers


@dataclass(eq=False)
class _RankSteps(HostSteps):
    """Each rank has buffers of its own, and all score by those of the first."""

    share_buffers: Callable[[], None]

    def publish(self) -> None:
        super().publish()
        self.share_buffers()


def host_batches(worker: Worker, objective: Objective) -> tuple[Sampler, Callable[[int], Batch]]:
    """By step. The last two are kept, since a store that fetches ahead asks for each twice."""
    edges, entities = edge_sampler(*worker.edges, worker.entities), worker.entities
    own = worker.group.rank, worker.domains, worker.locality
    sampler = Sampler(edges, entities, worker.settings, *own)
    return sampler, lru_cache(2)(lambda step: objective.collate(sampler.batch(step), entities))


class BufferedSteps(HostSteps):
    """On an entity table on disk. Between stages, all workers move on to other blocks together."""

    store: BufferedStore

    def __init__(
        self,
        worker: Worker,
        buckets: Buckets,
        store: BufferedStore,
        loss: BatchLoss,
        precision: str,
    ) -> None:
        self._worker, self._buckets, self._round, self._end = worker, buckets, 0, 0
        edges, rank = ArrayEdgeSampler(worker.train, None), worker.group.rank
        self._sampler = Sampler(edges, worker.entities, worker.settings, rank, worker.domains)
        super().__init__(self._sampler.batch, store, loss, worker.timers, precision)

    def begin(self, rounds: int) -> None:
        self._round = rounds

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        if self._round >= self._end:
            self.timers.enter("sample")
            worker, triples = self._worker, self._worker.settings.batch.triples
            stage = self._buckets.stage(self._round, worker.edges, triples, worker.group)
            self.batches, self._end = self._sampler.within(stage).batch, stage.rounds.stop
            self.timers.enter("update")
            self.store.hold(stage.blocks, stage.upcoming, worker.group)
        super().take(step, None, lr)
        self._round += 1


def link_steps(worker: Worker, objective: Objective) -> Steps:
    settings, tables, timers = worker.settings, worker.tables, worker.timers
    if settings.compute.gpus:  # imported late, since a run on the CPU may not need PyTorch
        from kgtrain.heads.link.device_step import device_steps

        return device_steps(worker, objective)
    blocks = gradient_blocks(tables.specs, settings, objective.support_width)
    store = tables.store(blocks, settings.train.async_update, settings.halves_rows)
    loss = make_loss(settings, tables.specs, timers, objective, buffers := buffers_of(worker))
    precision = precision_of(settings)
    if worker.buckets and isinstance(store, BufferedStore):
        return BufferedSteps(worker, worker.buckets, store, loss, precision)
    sampler, batches = host_batches(worker, objective)
    if settings.shards.sharded and buffers is not None:
        share = partial(worker.group.broadcast, buffers)
        return _RankSteps(batches, store, loss, timers, precision, share)
    if not settings.variance.is_on:
        return HostSteps(batches, store, loss, timers, precision)
    values = cast(Mapping[str, Floats], tables.values)  # snapshots are refused on shards
    scsg = Scsg(settings.variance, values, blocks, sampler.epoch, worker.group.heartbeat.beat)
    if scsg.first >= max(settings.rounds, 1):
        log.warning("--variance_reduction has no effect: --vr_from_epoch is past the end")
    return ScsgSteps(batches, store, loss, timers, precision, scsg)


class LinkProbe(Probe):
    turns = len(SIDES)

    def __init__(
        self,
        settings: Settings,
        tables: Mapping[str, EmbeddingTable],
        edges: EdgeSampler,
        domains: Domains | None,
        head: str,
        objective: Objective = LINKS,
        buffers: Floats | None = None,
    ) -> None:
        arrays = {name: table.values.array for name, table in tables.items()}
        specs = {name: TableSpec(len(each), each.shape[1], 0.0) for name, each in arrays.items()}
        self.head, self.settings, self.edges = head, settings, edges
        self.entities, self.triples = specs[ENTITIES].rows, settings.batch.triples
        self.blocks = gradient_blocks(specs, settings, objective.support_width)
        self.rows = {name: spec.rows for name, spec in specs.items()}
        self._frozen = {n: t.frozen.array for n, t in tables.items() if len(t.frozen.array)}
        trained = (n for n in specs if not (n in self._frozen and self._frozen[n].all()))
        self.parts = {name: _PARTS.get(name, RELATIONS) for name in trained}
        self._tables, self._objective = tables, objective
        self._weight = settings.joint.link_weight if len(settings.heads) > 1 else 1.0
        self._sampler = Sampler(edges, self.entities, settings, 0, domains)
        own = None if buffers is None else buffers.copy()
        self._loss = make_loss(settings, specs, Timers(), objective, own)

    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> Batch:
        (batch,) = self._sampler.of_edges(SIDES[turn], triples, weights, negatives)
        batch = replace(batch, dither=rest.random(self.triples, np.float32))
        return self._objective.collate(batch, self.entities)

    def point(self) -> Point:
        tables = {name: table.private() for name, table in self._tables.items()}
        values = {name: table.values.array for name, table in tables.items()}
        return _LinkPoint(values, LocalStore(tables, {}), self._loss, self._weight, self._frozen)


@dataclass(frozen=True)
class _LinkPoint:
    values: Mapping[str, Floats]
    store: LocalStore
    loss: BatchLoss
    weight: float
    frozen: Mapping[str, Mask]

    def add_gradients(self, batch: Batch, out: Gradients) -> None:
        self.loss.step(batch, self.store.pull(self.loss.needs(batch)), out)
        for block in out.values():
            if block.spec.table in self.frozen:
                block.sums[np.flatnonzero(self.frozen[block.spec.table][block.ids])] = 0

    def update(self, gradients: Gradients, lr: float) -> None:
        self.store.push(gradients, lr * self.weight)
