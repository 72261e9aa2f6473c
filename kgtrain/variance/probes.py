"""A head at work on private copies of its tables, with batches of any triples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from kgtrain.arrays import SIDES, Floats, Ids, Mask
from kgtrain.data.targets import Targets
from kgtrain.heads.choice import make_head
from kgtrain.heads.collation import collated
from kgtrain.heads.link import Head, gradient_blocks
from kgtrain.sampling.batches import Batch, Sampler
from kgtrain.sampling.domains import Domains
from kgtrain.sampling.edges import EdgeSampler
from kgtrain.scoring.spec import ENTITIES, RELATIONS, TableSpec
from kgtrain.settings import Settings
from kgtrain.store.gradients import BlockSpec, Gradients
from kgtrain.store.stores import LocalStore
from kgtrain.store.tables import Table
from kgtrain.timers import Timers

Random = np.random.Generator


class Point(Protocol):
    """Parameters and their optimiser's state, which nothing else sees."""

    @property
    def values(self) -> Mapping[str, Floats]: ...

    def slope(self, batch: Any, out: Gradients) -> None:
        """Add the batch's gradients. A batch gives the same ones each time."""

    def move(self, gradients: Gradients, lr: float) -> None:
        """`lr` is the run's."""


class Probe(ABC):
    head: str
    settings: Settings
    edges: EdgeSampler  # all of training's
    entities: int
    triples: int  # in a batch
    turns: int  # the kinds of batch, which take turns
    blocks: dict[str, BlockSpec]
    rows: dict[str, int]  # of each table
    parts: dict[str, str]  # under which a table's figures are summed, unless it is all frozen

    @abstractmethod
    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> Any:
        """Of triples (3, B). `rest` decides what is random beside the negatives."""

    @abstractmethod
    def point(self) -> Point:
        """A new one, where training stands."""


class LinkProbe(Probe):
    turns = len(SIDES)

    def __init__(
        self,
        settings: Settings,
        tables: Mapping[str, Table],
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
        self._head = make_head(settings, specs, Timers())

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
    head: Head
    weight: float
    frozen: Mapping[str, Mask]

    def slope(self, batch: Batch, out: Gradients) -> None:
        self.head.step(batch, self.store.open(self.head.needs(batch)), out)
        for block in out.values():
            if block.spec.table in self.frozen:
                block.sums[np.flatnonzero(self.frozen[block.spec.table][block.ids])] = 0

    def move(self, gradients: Gradients, lr: float) -> None:
        self.store.apply(gradients, lr * self.weight)
