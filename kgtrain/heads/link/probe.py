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
from kgtrain.data.targets import Targets
from kgtrain.heads.link.loss import BatchLoss, gradient_blocks
from kgtrain.heads.link.sampler import Batch, Sampler
from kgtrain.heads.link.steps import make_loss
from kgtrain.heads.memory.decoder import collated
from kgtrain.heads.probes import Point, Probe, Random
from kgtrain.storage.gradients import Gradients
from kgtrain.storage.tables import EmbeddingTable, LocalStore


class LinkProbe(Probe):
    turns = len(SIDES)

    def __init__(
        self,
        settings: Settings,
        tables: Mapping[str, EmbeddingTable],
        edges: EdgeSampler,
        domains: Domains | None,
        targets: Targets | None,
    ) -> None:
        specs = {name: TableSpec(*t.values.array.shape, 0.0) for name, t in tables.items()}  # type: ignore[call-arg]
        self.head, self.settings, self.edges = settings.model.objective[0], settings, edges
        self.entities, self.triples = specs[ENTITIES].rows, settings.batch.triples
        self.blocks = gradient_blocks(specs, settings)
        self.rows = {name: spec.rows for name, spec in specs.items()}
        self._frozen = {n: t.frozen.array for n, t in tables.items() if len(t.frozen.array)}
        trained = (n for n in specs if not (n in self._frozen and self._frozen[n].all()))
        self.parts = {name: name if name == ENTITIES else RELATIONS for name in trained}
        self._tables, self._targets = tables, targets
        self._sampler = Sampler(edges, self.entities, settings, 0, domains)
        self._head = make_loss(settings, specs, Timers())

    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> Batch:
        (batch,) = self._sampler.of_edges(SIDES[turn], triples, weights, negatives)
        batch = replace(batch, dither=rest.random(self.triples, np.float32))
        return collated(batch, self._targets, self.entities) if self._targets else batch

    def point(self) -> Point:
        tables = {name: table.private() for name, table in self._tables.items()}
        values = {name: table.values.array for name, table in tables.items()}
        weight = self.settings.joint.link_weight if self.settings.retrieves else 1.0
        return _LinkPoint(values, LocalStore(tables, {}), self._head, weight, self._frozen)


@dataclass(frozen=True)
class _LinkPoint:
    values: Mapping[str, Floats]
    store: LocalStore
    head: BatchLoss
    weight: float
    frozen: Mapping[str, Mask]

    def slope(self, batch: Batch, out: Gradients) -> None:
        self.head.step(batch, self.store.pull(self.head.needs(batch)), out)
        for block in out.values():
            if block.spec.table in self.frozen:
                block.sums[np.flatnonzero(self.frozen[block.spec.table][block.ids])] = 0

    def move(self, gradients: Gradients, lr: float) -> None:
        self.store.push(gradients, lr * self.weight)
