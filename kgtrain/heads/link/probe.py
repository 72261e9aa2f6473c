"""The link head on private copies of its tables, for diagnostics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, RELATIONS, TableSpec
from kgtrain.core.arrays import SIDES, Floats, Ids, Mask
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.edges import EdgeSampler
from kgtrain.heads.link.loss import gradient_blocks
from kgtrain.heads.link.sampler import Batch, Sampler
from kgtrain.heads.link.steps import LINKS, Objective, make_loss
from kgtrain.heads.probes import Point, Probe, Random
from kgtrain.heads.steps import BatchLoss
from kgtrain.storage.gradients import Gradients
from kgtrain.storage.tables import EmbeddingTable, LocalStore


class LinkProbe(Probe):
    """`weight` scales the run's rate."""

    turns = len(SIDES)

    def __init__(
        self,
        settings: Settings,
        tables: Mapping[str, EmbeddingTable],
        edges: EdgeSampler,
        domains: Domains | None,
        head: str,
        weight: float = 1.0,
        objective: Objective = LINKS,
    ) -> None:
        arrays = {name: table.values.array for name, table in tables.items()}
        specs = {name: TableSpec(len(each), each.shape[1], 0.0) for name, each in arrays.items()}
        self.head, self.settings, self.edges = head, settings, edges
        self.entities, self.triples = specs[ENTITIES].rows, settings.batch.triples
        self.blocks = gradient_blocks(specs, settings, objective.support_width)
        self.rows = {name: spec.rows for name, spec in specs.items()}
        self._frozen = {n: t.frozen.array for n, t in tables.items() if len(t.frozen.array)}
        trained = (n for n in specs if not (n in self._frozen and self._frozen[n].all()))
        self.parts = {name: name if name == ENTITIES else RELATIONS for name in trained}
        self._tables, self._weight, self._objective = tables, weight, objective
        self._sampler = Sampler(edges, self.entities, settings, 0, domains)
        self._loss = make_loss(settings, specs, Timers(), objective)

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

    def slope(self, batch: Batch, out: Gradients) -> None:
        self.loss.step(batch, self.store.pull(self.loss.needs(batch)), out)
        for block in out.values():
            if block.spec.table in self.frozen:
                block.sums[np.flatnonzero(self.frozen[block.spec.table][block.ids])] = 0

    def move(self, gradients: Gradients, lr: float) -> None:
        self.store.push(gradients, lr * self.weight)
