"""Relations of which one says what the other does, reversed. A symmetric one is its own inverse."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kgtrain.arrays import Ids, Triples, spans
from kgtrain.blocks import blocks_of

_LEAST_SHARE = 0.8  # of one's triples, that the other must have reversed
_BEYOND_CHANCE = 10  # triples. With fewer, the share must hold both ways.
_MOST_BETWEEN = 256  # relations between two entities that are looked at, which bounds the work
_TRIPLES_AT_ONCE = 1 << 14


class Inverses(NamedTuple):
    """Each pair is there in both orders."""

    relations: Ids
    inverses: Ids
    shares: np.ndarray  # of the relation's triples, that the inverse has reversed


def pair_keys(heads: np.ndarray, tails: np.ndarray) -> Ids:
    return heads.astype(np.int64) << 32 | tails


def distinct(triples: Triples) -> Triples:
    """Sorted by head, and then tail."""
    triples = triples[np.lexsort((triples[:, 1], pair_keys(triples[:, 0], triples[:, 2])))]
    return triples[np.append(True, (triples[1:] != triples[:-1]).any(axis=1))[: len(triples)]]


def reversals(triples: Triples, among: Triples) -> Iterator[tuple[Ids, Ids]]:
    """Blocks of (i, key): `among`, which is `distinct`, has triple i reversed. A loop has none.

    The key is the `pair_keys` of the triple's relation and of the reversed one's.
    """
    keys = pair_keys(among[:, 0], among[:, 2])
    order = np.argsort(pair_keys(triples[:, 2], triples[:, 0]))  # a search in order is faster
    for positions in blocks_of(order, _TRIPLES_AT_ONCE):
        heads, relations, tails = triples[positions].T
        starts = np.searchsorted(keys, wanted := pair_keys(tails, heads))
        counts = np.minimum(np.searchsorted(keys, wanted, "right") - starts, _MOST_BETWEEN)
        rows, places = spans(starts, counts * (heads != tails))
        yield positions[rows], pair_keys(relations[rows], among[places, 1])


def find_inverses(triples: Triples) -> Inverses:
    triples = distinct(triples[triples[:, 0] != triples[:, 2]])
    found = [np.unique(keys, return_counts=True) for _, keys in reversals(triples, triples)]
    keys, counts = (np.concatenate([np.empty(0, np.int64), *(f[k] for f in found)]) for k in (0, 1))
    keys, places = np.unique(keys, return_inverse=True)
    counts, totals = np.bincount(places, counts), np.bincount(triples[:, 1])
    relations, inverses = keys >> 32, keys & 0xFFFFFFFF
    sizes = np.stack([totals[relations], totals[inverses]])
    judged = np.where(counts < _BEYOND_CHANCE, sizes.max(axis=0), sizes.min(axis=0))
    are_inverse = counts >= _LEAST_SHARE * judged
    relations, inverses, counts = (each[are_inverse] for each in (relations, inverses, counts))
    return Inverses(relations, inverses, counts / totals[relations])


def families(found: Inverses, relations: int) -> Ids:
    """For each relation, the lowest that a chain of inverses leads to from it."""
    lowest = np.arange(relations)
    while (lowest[found.relations] != lowest[found.inverses]).any():
        np.minimum.at(lowest, found.relations, lowest[found.inverses])
    return lowest
