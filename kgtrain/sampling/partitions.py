"""Which worker trains on which edge. Each function returns the owner of every edge."""

import numpy as np
from numpy.typing import NDArray

from kgtrain.seeds import Stream, generator

Owners = NDArray[np.int16]

_LARGEST_WHOLE_SHARE = 0.05


def partition_randomly(edges: int, parts: int, seed: int) -> Owners:
    owners = np.tile(np.arange(parts, dtype=np.int16), -(-edges // parts))[:edges]
    generator(seed, Stream.PARTITION).shuffle(owners)
    return owners


def cross_relations(relations: NDArray[np.int32], parts: int) -> NDArray[np.bool_]:
    """Which relations are too frequent for one part. With none, the partition is *strict*."""
    return np.bincount(relations) > len(relations) * min(_LARGEST_WHOLE_SHARE, 1 / parts)


def partition_by_relation(relations: NDArray[np.int32], parts: int, seed: int) -> Owners:
    """By falling frequency, a relation goes whole to the lightest part, or evenly to all."""
    counts, is_cross = np.bincount(relations), cross_relations(relations, parts)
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
    owners = owner_of_relation[relations]
    random = generator(seed, Stream.PARTITION)
    for relation, shares in spread.items():
        owners[relations == relation] = random.permutation(shares)
    return owners
