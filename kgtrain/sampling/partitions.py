"""Which worker trains on which edge. Each function returns the owner of every edge."""

import numpy as np
from numpy.typing import NDArray

from kgtrain.arrays import Ids, Triples
from kgtrain.blocks import blocks_of
from kgtrain.seeds import Stream, generator

Owners = NDArray[np.int16]

_LARGEST_WHOLE_SHARE = 0.05


def counted(values: np.ndarray, least: int = 0) -> Ids:
    """`np.bincount`, which would first copy all the values to eight bytes each."""
    counts = np.zeros(least, np.int64)
    for block in blocks_of(values):
        more = np.bincount(block, minlength=len(counts))
        more[: len(counts)] += counts
        counts = more
    return counts


def partition_randomly(edges: int, parts: int, seed: int) -> Owners:
    owners = np.tile(np.arange(parts, dtype=np.int16), -(-edges // parts))[:edges]
    generator(seed, Stream.PARTITION).shuffle(owners)
    return owners


def cross_relations(relations: NDArray[np.int32], parts: int) -> NDArray[np.bool_]:
    """Which relations are too frequent for one part. With none, the partition is *strict*."""
    return counted(relations) > len(relations) * min(_LARGEST_WHOLE_SHARE, 1 / parts)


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


def onto_ranks(parts: Owners, ranks: int, count: int = 0) -> Owners:
    """Each of `count` parts is dealt out over a run of the ranks, however many those are."""
    count = count or int(parts.max()) + 1
    return np.concatenate(
        [
            ((block * np.int64(ranks) + np.arange(len(block)) % ranks) // count).astype(np.int16)
            for block in blocks_of(parts)
        ]
    )


def partition_by_tail(triples: Triples, parts: Owners, ranks: int, seed: int) -> Owners:
    """An edge goes with the part of its tail, but for those that would leave the ranks uneven.

    Ranks take equal steps, so the edges of a light one would be drawn more often than the rest.
    """
    by_edge = np.concatenate([parts[block[:, 2]] for block in blocks_of(triples)])
    owners = onto_ranks(by_edge, ranks, int(parts.max()) + 1)
    even = (len(owners) + np.arange(ranks)) // ranks
    surplus, random = counted(owners, ranks) - even, generator(seed, Stream.PARTITION)
    moved = [
        random.choice(np.flatnonzero(owners == rank), surplus[rank], replace=False)
        for rank in np.flatnonzero(surplus > 0)
    ]
    if moved:
        owners[np.concatenate(moved)] = np.repeat(np.arange(ranks), (-surplus).clip(0))
    return owners
