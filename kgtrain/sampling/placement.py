"""Where each method puts edges and rows, and what that costs in balance and traffic."""

from dataclasses import dataclass

import numpy as np

from kgtrain.data.graph import Graph
from kgtrain.sampling.metis import metis_parts
from kgtrain.sampling.partitions import (
    Owners,
    cross_relations,
    partition_by_relation,
    partition_randomly,
)

_EDGES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Placement:
    """The part of every training edge, entity and relation."""

    parts: int
    edges: Owners
    entities: Owners
    relations: Owners


@dataclass(frozen=True)
class Report:
    entities: list[int]  # on each part
    edges: list[int]
    entity_balance: float  # the largest part over the mean
    edge_balance: float
    entity_cut: float  # the share of heads and tails whose row is not on their edge's part
    relation_cut: float


def place(graph: Graph, method: str, parts: int, seed: int) -> Placement:
    triples = graph.splits["train"]
    if method == "metis":
        return place_by_tail(graph, metis_parts(triples, len(graph.entities), parts, seed), parts)
    relations = _in_turn(len(graph.relations), parts)
    if method == "random":
        edges = partition_randomly(len(triples), parts, seed)
    else:
        edges = partition_by_relation(triples[:, 1], parts, seed)
        is_whole = ~cross_relations(triples[:, 1], parts)[triples[:, 1]]
        relations[triples[is_whole, 1]] = edges[is_whole]
    return Placement(parts, edges, _in_turn(len(graph.entities), parts), relations)


def place_by_tail(graph: Graph, entities: Owners, parts: int) -> Placement:
    """Entities on the given parts, and each edge with its tail."""
    edges = entities[graph.splits["train"][:, 2]]
    return Placement(parts, edges, entities, _in_turn(len(graph.relations), parts))


def measure(graph: Graph, placement: Placement) -> Report:
    triples, parts = graph.splits["train"], placement.parts
    edges, far_entities, far_relations = np.zeros(parts, np.int64), 0, 0
    for start in range(0, len(triples), _EDGES_AT_ONCE):
        block = triples[start : start + _EDGES_AT_ONCE]
        owners = placement.edges[start : start + _EDGES_AT_ONCE]
        edges += np.bincount(owners, minlength=parts)
        far_entities += int(np.sum(placement.entities[block[:, ::2]] != owners[:, None]))
        far_relations += int(np.sum(placement.relations[block[:, 1]] != owners))
    entities = np.bincount(placement.entities, minlength=parts)
    return Report(
        entities.tolist(),
        edges.tolist(),
        float(entities.max() / entities.mean()),
        float(edges.max() / edges.mean()),
        far_entities / (2 * len(triples)),
        far_relations / len(triples),
    )


def _in_turn(count: int, parts: int) -> Owners:
    return (np.arange(count, dtype=np.int32) % parts).astype(np.int16)
