"""Which rank gets each edge and each row of a graph. Only the first rank has the graph."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kgtrain.arrays import Floats, Triples
from kgtrain.blocks import blocks_of
from kgtrain.data.graph import Graph
from kgtrain.data.targets import Targets
from kgtrain.distributed.group import Group
from kgtrain.distributed.messages import dealt, shared, shared_arrays, told
from kgtrain.distributed.shared import SharedArray
from kgtrain.evaluation.scope import Scope
from kgtrain.evaluation.sharded import NO_TRIPLES
from kgtrain.sampling import partitions
from kgtrain.sampling.domains import Domains
from kgtrain.sampling.partitions import Owners
from kgtrain.settings import Settings
from kgtrain.store.placement import ListedPlacement, Placement
from kgtrain.training.shared_graph import edge_owners, sent_scope

_NO_OWNERS = np.empty(0, np.int16)


@dataclass(frozen=True)
class Hand:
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
        entities, relations, is_weighted = told(group, sizes)
        counts = shared(group, partitions.counted(edges, ranks))
        # By column, which is how a DGLGraph can hold them without a copy.
        columns = np.empty((3, counts[group.rank]), np.int32)
        _deal(group, train, edges, columns.T)
        own_weights = np.empty(counts[group.rank], np.float32) if is_weighted else None
        if own_weights is not None:
            _deal(group, own_weights[:0] if weights is None else weights, edges, own_weights)

        def placement(owners: Owners, rows: int, copies: int = 1) -> Placement:
            if len(owners := shared(group, owners)):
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
    arrays = shared_arrays(group, own.arrays if own else {})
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
    while told(group, (block := next(blocks, None)) is not None):
        mine = dealt(group, *(block or (rows, owners)))
        out[filled : filled + len(mine)] = mine
        filled += len(mine)
