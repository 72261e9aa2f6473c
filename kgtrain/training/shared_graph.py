"""A graph as its workers see it: without names, and cut into their partitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.core import files
from kgtrain.core.arrays import SharedArray, Triples
from kgtrain.core.errors import log
from kgtrain.data import partitions
from kgtrain.data.domains import Domains
from kgtrain.data.edges import Edges
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.inference.scope import Scope


@dataclass(frozen=True)
class SharedGraph:
    entities: int
    relations: int
    # (3, n) for each split, by column, which is how a DGLGraph can hold them without a copy.
    columns: Mapping[str, SharedArray]
    held_out: Mapping[str, SharedArray]  # (n, 3) for each held-out split
    weights: SharedArray | None
    bounds: tuple[int, ...]  # of each partition among the training triples
    domains: Domains | None
    scope: Scope

    @classmethod
    def of(
        cls,
        graph: Graph,
        settings: Settings,
        bounds: tuple[int, ...] | None = None,
        share: Callable[[np.ndarray], SharedArray] = SharedArray.copy_of,
    ) -> Self:
        columns = {name: share(triples.T) for name, triples in graph.splits.items()}
        weights = None if graph.weights is None else share(graph.weights)
        to_rank = {name: SharedArray.copy_of(graph.to_rank(name)) for name in SPLITS[1:]}
        bounds = bounds or (0, len(graph.splits["train"]))
        domains = Domains.for_run(graph, settings)
        scope = Scope.of(graph, settings.eval, domains)
        sizes = len(graph.entities), len(graph.relations)
        return cls(*sizes, columns, to_rank, weights, bounds, domains, scope)

    @classmethod
    def partitioned(cls, graph: Graph, settings: Settings, workers: int) -> Self:
        """So that the triples are held once, `graph` takes the shared ones, in their new order."""
        owners = edge_owners(graph.splits["train"], settings, workers)
        bounds = 0, *partitions.counted(owners, workers).cumsum().tolist()
        own = cls.of(graph, settings, bounds)
        graph.splits.update(own.splits)
        if workers > 1:
            order = np.argsort(owners, kind="stable")
            for column in own.columns["train"].array:
                column[:] = column[order]
            if own.weights and graph.weights is not None:
                graph.weights[:] = own.weights.array[:] = graph.weights[order]
        return own

    @classmethod
    def on_disk(cls, graph: Graph, settings: Settings, workers: int, folder: Path) -> Self:
        """Its partitions are runs of the edges as they come, since each epoch sorts them anyway."""
        bounds = tuple(len(graph.splits["train"]) * k // workers for k in range(workers + 1))
        with files.writing(folder):
            own = cls.of(graph, settings, bounds, partial(SharedArray.on_disk, folder=folder))
        graph.splits.update(own.splits)
        return own

    @property
    def splits(self) -> dict[str, Triples]:
        return {name: columns.array.T for name, columns in self.columns.items()}

    @property
    def train(self) -> Triples:
        return self.splits["train"]

    def to_rank(self, split: str) -> Triples:
        return self.held_out[split].array

    def partition(self, number: int | None) -> Edges:
        """With its weights. None stands for all the edges."""
        mine = slice(None) if number is None else slice(*self.bounds[number : number + 2])
        return self.train[mine], self.weights.array[mine] if self.weights else None


def edge_owners(triples: Triples, settings: Settings, workers: int) -> partitions.Owners:
    if not settings.train.rel_part or workers == 1:
        return partitions.partition_randomly(len(triples), workers, settings.compute.seed)
    shared = int(partitions.cross_relations(triples[:, 1], workers).sum())
    kind = f"soft: all workers share the {shared} most frequent" if shared else "strict"
    log.info(f"The partition by relation is {kind}.")
    return partitions.partition_by_relation(triples[:, 1], workers, settings.compute.seed)
