"""A graph as its workers see it: without names, in shared memory, and cut into partitions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kgtrain.arrays import Floats, Triples
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.targets import Targets
from kgtrain.distributed.group import Group
from kgtrain.distributed.messages import shared, shared_arrays, told
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import log
from kgtrain.evaluation.scope import Scope
from kgtrain.sampling import partitions
from kgtrain.sampling.domains import Domains
from kgtrain.settings import Settings


@dataclass(frozen=True)
class SharedGraph:
    entities: int
    relations: int
    # (3, n) for each split, by column, which is how a DGLGraph can hold them without a copy.
    columns: Mapping[str, SharedArray]
    to_rank: Mapping[str, SharedArray]  # (n, 3) for each held-out split
    weights: SharedArray | None
    bounds: tuple[int, ...]  # of each partition among the training triples
    domains: Domains | None
    scope: Scope
    targets: Targets | None = None

    @classmethod
    def of(cls, graph: Graph, settings: Settings, bounds: tuple[int, ...] | None = None) -> Self:
        columns = {name: SharedArray.copy_of(triples.T) for name, triples in graph.splits.items()}
        weights = None if graph.weights is None else SharedArray.copy_of(graph.weights)
        to_rank = {name: SharedArray.copy_of(graph.to_rank(name)) for name in SPLITS[1:]}
        bounds = bounds or (0, len(graph.splits["train"]))
        domains = Domains.for_run(graph, settings)
        scope = Scope.of(graph, settings.eval, domains)
        sizes = len(graph.entities), len(graph.relations)
        return cls(*sizes, columns, to_rank, weights, bounds, domains, scope, graph.targets)

    @classmethod
    def partitioned(cls, graph: Graph, settings: Settings, workers: int) -> Self:
        """So that the triples are held once, `graph` takes the shared ones, in their new order."""
        owners = edge_owners(graph.splits["train"], settings, workers)
        bounds = 0, *np.bincount(owners, minlength=workers).cumsum().tolist()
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
    def sent(cls, own: Self | None, settings: Settings, group: Group) -> Self:
        """For every rank, a copy of the first one's."""
        parts = {**own.columns, **({"weights": own.weights} if own.weights else {})} if own else {}
        arrays = shared_arrays(group, {name: each.array for name, each in parts.items()})
        ranked = shared_arrays(group, {n: a.array for n, a in own.to_rank.items()} if own else {})
        *sizes, bounds = told(group, own and [own.entities, own.relations, own.bounds])
        scope = sent_scope(group, settings, *((own.domains, own.scope) if own else (None, Scope())))
        if own:
            return own
        columns = {name: SharedArray.copy_of(array) for name, array in arrays.items()}
        weights = columns.pop("weights", None)
        to_rank = {name: SharedArray.copy_of(array) for name, array in ranked.items()}
        return cls(sizes[0], sizes[1], columns, to_rank, weights, tuple(bounds), *scope)

    @property
    def splits(self) -> dict[str, Triples]:
        return {name: columns.array.T for name, columns in self.columns.items()}

    def partition(self, number: int) -> tuple[Triples, Floats | None]:
        mine = slice(*self.bounds[number : number + 2])
        return self.splits["train"][mine], self.weights.array[mine] if self.weights else None


def sent_scope(
    group: Group, settings: Settings, domains: Domains | None, scope: Scope
) -> tuple[Domains | None, Scope]:
    """The first rank's."""
    parts = (
        {"types": domains.types, "sets": domains.sets, "numbers": domains.numbers}
        if domains
        else {}
    )
    domains = Domains(*found.values()) if (found := shared_arrays(group, parts)) else None
    lists = shared(group, scope.relations), shared(group, scope.candidates)
    typed = domains if settings.eval.typed_eval else None
    return domains, Scope(settings.eval.eval_side, *lists, typed)


def edge_owners(triples: Triples, settings: Settings, workers: int) -> partitions.Owners:
    if not settings.train.rel_part or workers == 1:
        return partitions.partition_randomly(len(triples), workers, settings.compute.seed)
    shared = int(partitions.cross_relations(triples[:, 1], workers).sum())
    kind = f"soft: all workers share the {shared} most frequent" if shared else "strict"
    log.info(f"The partition by relation is {kind}.")
    return partitions.partition_by_relation(triples[:, 1], workers, settings.compute.seed)
