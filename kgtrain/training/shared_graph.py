"""A graph as its workers see it: without names, and cut into their partitions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, SharedArray, Triples, blocks_of
from kgtrain.core.errors import log
from kgtrain.data import partitions
from kgtrain.data.domains import Domains
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.partitions import Owners
from kgtrain.data.targets import Targets
from kgtrain.distributed.group import (
    Group,
    all_to_all,
    broadcast_arrays,
    broadcast_object,
    broadcast_rows,
)
from kgtrain.inference.scope import Scope
from kgtrain.inference.sharded import NO_TRIPLES
from kgtrain.storage.shards import ListedPlacement, Placement

_NO_OWNERS = np.empty(0, np.int16)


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
        arrays = broadcast_arrays(group, {name: each.array for name, each in parts.items()})
        ranked = broadcast_arrays(
            group, {n: a.array for n, a in own.to_rank.items()} if own else {}
        )
        *sizes, bounds = broadcast_object(group, own and [own.entities, own.relations, own.bounds])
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
    domains = Domains(*found.values()) if (found := broadcast_arrays(group, parts)) else None
    lists = broadcast_rows(group, scope.relations), broadcast_rows(group, scope.candidates)
    typed = domains if settings.eval.typed_eval else None
    return domains, Scope(settings.eval.eval_side, *lists, typed)


def edge_owners(triples: Triples, settings: Settings, workers: int) -> partitions.Owners:
    if not settings.train.rel_part or workers == 1:
        return partitions.partition_randomly(len(triples), workers, settings.compute.seed)
    shared = int(partitions.cross_relations(triples[:, 1], workers).sum())
    kind = f"soft: all workers share the {shared} most frequent" if shared else "strict"
    log.info(f"The partition by relation is {kind}.")
    return partitions.partition_by_relation(triples[:, 1], workers, settings.compute.seed)


@dataclass(frozen=True)
class ShardAssignment:
    """What one rank has been dealt."""

    triples: Triples
    weights: Floats | None
    entities: Placement
    relations: Placement  # of a table's rows, the inverses too
    domains: Domains | None
    scope: Scope
    targets: Targets | None  # of all ranks' edges

    @classmethod
    def deal(cls, graph: Graph | None, settings: Settings, group: Group) -> Self:
        ranks, train, weights = group.size, NO_TRIPLES, None
        edges = by_entity = by_relation = _NO_OWNERS
        if graph:
            train, weights = graph.splits["train"], graph.weights
            if len(train) < ranks:  # some edges then serve two ranks, so that each has one
                turns = np.arange(ranks) % len(train)
                train, weights = train[turns], None if weights is None else weights[turns]
            edges, by_entity, by_relation = _owners(graph, train, settings, ranks)
        sizes = graph and [len(graph.entities), len(graph.relations), weights is not None]
        entities, relations, is_weighted = broadcast_object(group, sizes)
        counts = broadcast_rows(group, partitions.counted(edges, ranks))
        # By column, which is how a DGLGraph can hold them without a copy.
        columns = np.empty((3, counts[group.rank]), np.int32)
        _deal(group, train, edges, columns.T)
        own_weights = np.empty(counts[group.rank], np.float32) if is_weighted else None
        if own_weights is not None:
            _deal(group, own_weights[:0] if weights is None else weights, edges, own_weights)

        def placement(owners: Owners, rows: int, copies: int = 1) -> Placement:
            if len(owners := broadcast_rows(group, owners)):
                return ListedPlacement(np.tile(owners, copies), ranks)
            return Placement(rows * copies, ranks)

        domains = Domains.for_run(graph, settings) if graph else None
        scope = Scope.of(graph, settings.eval, None) if graph else Scope()
        return cls(
            columns.T,
            own_weights,
            placement(by_entity, entities),
            placement(by_relation, relations, 1 + settings.model.inverse_relations),
            *sent_scope(group, settings, domains, scope),
            _copied(group, graph.targets if graph else None) if settings.distils else None,
        )


def _copied(group: Group, own: Targets | None) -> Targets:
    arrays = broadcast_arrays(group, own.arrays if own else {})
    return own or Targets({name: SharedArray.copy_of(array) for name, array in arrays.items()})


def _owners(
    graph: Graph, train: Triples, settings: Settings, ranks: int
) -> tuple[Owners, Owners, Owners]:
    """Of the edges, the entities and the relations. Rows with none listed are dealt in turn."""
    by_entity = _NO_OWNERS if graph.parts is None else partitions.onto_ranks(graph.parts, ranks)
    if graph.parts is not None and not settings.train.rel_part:
        edges = partitions.partition_by_tail(train, graph.parts, ranks, settings.compute.seed)
    else:
        edges = edge_owners(train, settings, ranks)
    if not settings.train.rel_part:
        return edges, by_entity, _NO_OWNERS
    # A relation goes with its last edge: to the rank that has them all, if one does.
    by_relation = np.resize(np.arange(ranks, dtype=np.int16), len(graph.relations))
    for block, owners in zip(blocks_of(train), blocks_of(edges), strict=True):
        by_relation[block[:, 1]] = owners
    cross = np.flatnonzero(partitions.cross_relations(train[:, 1], ranks))
    by_relation[cross] = cross % ranks
    return edges, by_entity, by_relation


def _deal(group: Group, rows: np.ndarray, owners: Owners, out: np.ndarray) -> None:
    """Fill each rank's `out` from the first one's `rows`, a block at a time."""
    blocks, filled = zip(blocks_of(rows), blocks_of(owners), strict=True), 0
    while broadcast_object(group, (block := next(blocks, None)) is not None):
        mine = all_to_all(group, *(block or (rows, owners)))
        out[filled : filled + len(mine)] = mine
        filled += len(mine)
