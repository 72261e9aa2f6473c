"""Which worker gets which edge and entity, and what that costs in balance and traffic."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from kgtrain.core.arrays import Ids, Mask, Triples, blocks_of, runs, scrambled
from kgtrain.core.errors import KgtrainError
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.graph import Graph

Owners = NDArray[np.int16]
_LARGEST_WHOLE_SHARE = 0.05
_MOST_ENTITIES_OVER_MEAN = 1.03  # METIS's own default tolerance


@dataclass(frozen=True)
class Partitioning:
    """The part of every training edge, entity and relation."""

    parts: int
    edges: Owners
    entities: Owners
    relations: Owners


@dataclass(frozen=True)
class PartitionReport:
    entities: list[int]  # on each part
    edges: list[int]
    entity_balance: float  # the largest part over the mean
    edge_balance: float
    entity_cut: float  # the share of heads and tails whose row is not on their edge's part
    relation_cut: float


def place(graph: Graph, method: str, parts: int, seed: int) -> Partitioning:
    triples = graph.splits["train"]
    if method == "metis":
        return place_by_tail(graph, metis_parts(triples, len(graph.entities), parts, seed), parts)
    relations = _at_random(len(graph.relations), parts)
    if method == "random":
        edges = partition_by_answer(triples[:, 2], np.zeros(len(graph.entities), bool), parts, seed)
    else:
        edges = partition_by_relation(triples[:, 1], parts, seed)
        is_whole = ~cross_relations(triples[:, 1], parts)[triples[:, 1]]
        relations[triples[is_whole, 1]] = edges[is_whole]
    return Partitioning(parts, edges, _at_random(len(graph.entities), parts), relations)


def place_by_tail(graph: Graph, entities: Owners, parts: int) -> Partitioning:
    """Entities on the given parts, and each edge with its tail."""
    edges = entities[graph.splits["train"][:, 2]]
    return Partitioning(parts, edges, entities, _at_random(len(graph.relations), parts))


def measure(graph: Graph, placement: Partitioning) -> PartitionReport:
    triples, parts = graph.splits["train"], placement.parts
    edges, far_entities, far_relations = counted(placement.edges, parts), 0, 0
    for block, owners in zip(blocks_of(triples), blocks_of(placement.edges), strict=True):
        far_entities += int(np.sum(placement.entities[block[:, ::2]] != owners[:, None]))
        far_relations += int(np.sum(placement.relations[block[:, 1]] != owners))
    entities = np.bincount(placement.entities, minlength=parts)
    return PartitionReport(
        entities.tolist(),
        edges.tolist(),
        float(entities.max() / entities.mean()),
        float(edges.max() / edges.mean()),
        far_entities / (2 * len(triples)),
        far_relations / len(triples),
    )


def partition_randomly(edges: int, parts: int, seed: int) -> Owners:
    owners = np.tile(np.arange(parts, dtype=np.int16), -(-edges // parts))[:edges]
    generator(seed, Stream.PARTITION).shuffle(owners)
    return owners


def partition_by_relation(relations: NDArray[np.int32], parts: int, seed: int) -> Owners:
    """By falling frequency, a relation goes whole to the lightest part, or evenly to all."""
    counts, is_cross = counted(relations), cross_relations(relations, parts)
    loads = np.zeros(parts, np.int64)
    owner_of_relation = np.zeros(len(counts), np.int16)
    spread = {}
    for relation in np.argsort(-counts, kind="stable"):
        if is_cross[relation]:
            lightest_first = np.argsort(loads, kind="stable").astype(np.int16)
            spread[relation] = np.resize(lightest_first, counts[relation])
            loads += np.bincount(spread[relation], minlength=parts)
        else:
            owner_of_relation[relation] = loads.argmin()
            loads[loads.argmin()] += counts[relation]
    owners = np.concatenate([owner_of_relation[block] for block in blocks_of(relations)])
    random = generator(seed, Stream.PARTITION)
    for relation, shares in spread.items():
        is_its = np.concatenate([block == relation for block in blocks_of(relations)])
        owners[is_its] = random.permutation(shares)
    return owners


def cross_relations(relations: NDArray[np.int32], parts: int) -> NDArray[np.bool_]:
    """Which relations are too frequent for one part. With none, the partition is *strict*."""
    return counted(relations) > len(relations) * min(_LARGEST_WHOLE_SHARE, 1 / parts)


def partition_by_tail(triples: Triples, parts: Owners, ranks: int, seed: int) -> Owners:
    """An edge goes with the part of its tail, as far as the ranks stay even."""
    by_edge = np.concatenate([parts[block[:, 2]] for block in blocks_of(triples)])
    owners = onto_ranks(by_edge, ranks, int(parts.max()) + 1)
    return _with_even_edges(owners, ranks, generator(seed, Stream.PARTITION))


def partition_by_answer(answers: np.ndarray, is_hub: Mask, ranks: int, seed: int) -> Owners:
    """An edge goes to the `random_owners` of its answer, as far as the ranks stay even.

    A hub's edges go anywhere. They would overload one rank, and it is a hard negative for all.
    """
    random, owners = generator(seed, Stream.PARTITION), np.empty(len(answers), np.int16)
    for block, own in zip(blocks_of(answers), blocks_of(owners), strict=True):
        own[:] = random_owners(block.astype(np.int64), ranks)
        own[is_hub[block]] = random.integers(ranks, size=is_hub[block].sum())
    return _with_even_edges(owners, ranks, random)


def _with_even_edges(owners: Owners, ranks: int, random: np.random.Generator) -> Owners:
    """Ranks take equal steps, so the edges of a light one would be drawn more than the rest."""
    later = counted(owners, ranks)
    surplus = later - (len(owners) + np.arange(ranks)) // ranks
    takers = random.permutation(np.repeat(np.arange(ranks, dtype=np.int16), (-surplus).clip(0)))
    surplus = surplus.clip(0)
    for block in blocks_of(owners):
        counts, order = np.bincount(block, minlength=ranks), np.argsort(block, kind="stable")
        later -= counts
        # NumPy's hypergeometric distribution stops at a billion.
        drawn = random.binomial(surplus, counts / (counts + later).clip(1))
        surplus -= (moved := drawn.clip(surplus - later, counts))
        by_rank = np.split(order, counts.cumsum())
        for rank in np.flatnonzero(moved):
            new, takers = np.split(takers, [moved[rank]])
            block[random.choice(by_rank[rank], len(new), replace=False)] = new
    return owners


def random_owners(ids: Ids, ranks: int) -> Ids:
    """Each run of ids goes round the ranks, from a random one. A file's order thus has no say."""
    return (ids + turn_of(ids // ranks)) % ranks


def turn_of(numbers: Ids) -> Ids:
    """How far the runs of these numbers are turned."""
    return (scrambled(numbers.astype(np.uint64)) >> 32).astype(np.int64)


def onto_ranks(parts: Owners, ranks: int, count: int = 0) -> Owners:
    """Each of `count` parts is spread over a run of the ranks, however many those are."""
    count = count or int(parts.max()) + 1
    spread = (b * np.int64(ranks) + np.arange(len(b)) % ranks for b in blocks_of(parts))
    return np.concatenate([(block // count).astype(np.int16) for block in spread])


def metis_parts(triples: Triples, entities: int, parts: int, seed: int) -> Owners:
    """The part of each entity. Parts get about as many entities, and as many edges by tail."""
    pymetis = require_metis()
    if parts > entities:
        raise KgtrainError(f"METIS cannot cut {entities:,} entities into {parts:,} parts")
    if parts == 1:
        return np.zeros(entities, np.int16)
    starts, neighbours, weights = adjacency(triples, entities)
    # pymetis balances one weight only, so it is the edges, and the entities are evened after.
    loads = np.bincount(triples[:, 2], minlength=entities) + 1
    # METIS goes wrong, and prints about it, when one vertex outweighs a part.
    loads = loads.clip(max=max(1, int(loads.sum()) // parts))
    options = pymetis.Options(seed=int(generator(seed, Stream.PARTITION).integers(2**31 - 1)))
    try:
        _, owners = pymetis.part_graph(
            parts,
            pymetis.CSRAdjacency(starts, neighbours),
            vweights=loads,
            eweights=weights,
            recursive=False,
            options=options,
        )
    except RuntimeError as error:
        raise KgtrainError(f"METIS failed ({error}); --method random needs less memory") from error
    degrees = np.bincount(triples[:, 0], minlength=entities) + loads
    return _evened(np.asarray(owners).astype(np.int16), degrees, parts)


def require_metis() -> ModuleType:
    try:
        import pymetis
    except ImportError as error:
        raise KgtrainError(
            f"METIS needs pymetis ({error}): `pip install pymetis`, or use --method random"
        ) from error
    if not hasattr(pymetis, "CSRAdjacency"):
        raise KgtrainError("METIS needs pymetis 2025.2 or newer: `pip install --upgrade pymetis`")
    return pymetis


def adjacency(triples: Triples, entities: int) -> tuple[Ids, Ids, Ids]:
    """The undirected graph without loops, in CSR: row starts, neighbours, and triples a pair."""
    heads, tails = triples[triples[:, 0] != triples[:, 2], ::2].T
    keys = np.concatenate([heads, tails], dtype=np.int64)
    keys *= entities
    keys += np.concatenate([tails, heads])
    keys.sort()
    bounds = runs(keys) if len(keys) else np.zeros(1, np.int64)
    keys = keys[bounds[:-1]]
    starts = np.searchsorted(keys, np.arange(entities + 1) * entities)
    keys %= entities
    return starts, keys, np.diff(bounds)


def _evened(owners: Owners, degrees: Ids, parts: int) -> Owners:
    """Move a crowded part's least connected entities, which cuts and moves the fewest edges."""
    mean = len(owners) / parts
    most = max(int(np.ceil(mean)), int(mean * _MOST_ENTITIES_OVER_MEAN))
    sizes = np.bincount(owners, minlength=parts)
    order = np.lexsort((-degrees, owners))
    places = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    surplus = order[places >= most]
    # A vacancy is named by the size that it brings its part to, so the smallest fill first.
    vacancies = np.maximum(most - sizes, 0)
    takers = np.repeat(np.arange(parts, dtype=np.int16), vacancies)
    levels = np.arange(len(takers)) - np.repeat(np.cumsum(vacancies) - most, vacancies)
    owners[surplus] = takers[np.argsort(levels, kind="stable")[: len(surplus)]]
    return owners


def counted(values: np.ndarray, least: int = 0) -> Ids:
    """`np.bincount`, which would first copy all the values to eight bytes each."""
    counts = np.zeros(least, np.int64)
    for block in blocks_of(values):
        more = np.bincount(block, minlength=len(counts))
        more[: len(counts)] += counts
        counts = more
    return counts


def _at_random(count: int, parts: int) -> Owners:
    blocks = blocks_of(np.arange(count))
    return np.concatenate([random_owners(ids, parts).astype(np.int16) for ids in blocks])
