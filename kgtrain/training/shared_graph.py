"""A graph as its workers see it: without names, and cut into their partitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES
from kgtrain.core import files
from kgtrain.core.arrays import NO_TRIPLES, Floats, SharedArray, Triples, blocks_of
from kgtrain.core.errors import log
from kgtrain.data import partitions
from kgtrain.data.domains import Domains
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.partitions import Owners
from kgtrain.distributed.group import (
    Group,
    all_to_all,
    broadcast_arrays,
    broadcast_object,
    broadcast_rows,
)
from kgtrain.inference.scope import Scope
from kgtrain.storage.shards import ListedPlacement, Placement

_NO_OWNERS = np.empty(0, np.int16)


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

    def partition(self, number: int | None) -> tuple[Triples, Floats | None]:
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


class GraphShard:
    """One rank's edges, and who owns each row. Only the first rank has the `whole` graph."""

    def __init__(self, graph: Graph | None, settings: Settings, group: Group) -> None:
        self.whole, self.group = graph, group
        ranks, train, weights = group.size, NO_TRIPLES, None
        edges = by_entity = by_relation = _NO_OWNERS
        if graph:
            train, weights = graph.splits["train"], graph.weights
        needs_all = any(head.needs_all_edges for head in settings.heads)
        self.train: Triples = broadcast_rows(group, train) if needs_all else train
        if graph:
            if len(train) < ranks:  # some edges then serve two ranks, so that each has one
                turns = np.arange(ranks) % len(train)
                train, weights = train[turns], None if weights is None else weights[turns]
            edges, by_entity, by_relation = _owners(graph, train, settings, ranks)
        sizes = graph and [len(graph.entities), len(graph.relations), weights is not None]
        self.entities, self.relations, is_weighted = broadcast_object(group, sizes)
        count = broadcast_rows(group, partitions.counted(edges, ranks))[group.rank]
        # By column, which is how a DGLGraph can hold them without a copy.
        triples = np.empty((3, count), np.int32).T
        _scatter(group, train, edges, triples)
        own = np.empty(count, np.float32) if is_weighted else None
        if own is not None:
            _scatter(group, own[:0] if weights is None else weights, edges, own)
        self.edges = triples, own
        self.by_entity = self._placed(broadcast_rows(group, by_entity), self.entities)
        self._by_relation = broadcast_rows(group, by_relation)

        domains = Domains.for_run(graph, settings) if graph else None
        parts = {n: getattr(domains, n) for n in ("types", "sets", "numbers")} if domains else {}
        self.domains = Domains(**found) if (found := broadcast_arrays(group, parts)) else None
        scope = Scope.of(graph, settings.eval, None) if graph else Scope()
        lists = [broadcast_rows(group, ids) for ids in (scope.relations, scope.candidates)]
        typed = self.domains if settings.eval.typed_eval else None
        self.scope = Scope(settings.eval.eval_side, lists[0], lists[1], typed)

    def placement(self, table: str, rows: int) -> Placement:
        """A table with a row for each relation, or for its inverse too, follows the relations."""
        if table == ENTITIES:
            return self.by_entity
        return self._placed(np.tile(self._by_relation, rows // self.relations), rows)

    def _placed(self, owners: Owners, rows: int) -> Placement:
        ranks = self.group.size
        return ListedPlacement(owners, ranks) if len(owners) == rows else Placement(rows, ranks)

    def to_rank(self, split: str) -> Triples:
        return self.whole.to_rank(split) if self.whole else NO_TRIPLES

    def partition(self, number: int | None) -> tuple[Triples, Floats | None]:
        assert number == self.group.rank, "a rank has only its own edges"
        return self.edges


def _owners(
    graph: Graph, train: Triples, settings: Settings, ranks: int
) -> tuple[Owners, Owners, Owners]:
    """Of the edges, the entities and the relations. Unlisted rows go to the ranks in turn."""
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


def _scatter(group: Group, rows: np.ndarray, owners: Owners, out: np.ndarray) -> None:
    """Fill each rank's `out` from the first one's `rows`, a block at a time."""
    blocks, filled = zip(blocks_of(rows), blocks_of(owners), strict=True), 0
    while broadcast_object(group, (block := next(blocks, None)) is not None):
        mine = all_to_all(group, *(block or (rows, owners)))
        out[filled : filled + len(mine)] = mine
        filled += len(mine)
