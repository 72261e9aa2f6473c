"""Relations of which one says what the other does, reversed. A symmetric one is its own inverse."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kgtrain.arrays import Ids, Triples, spans
from kgtrain.blocks import blocks_of

_LEAST_SHARE = 0.8  # of one's triples, that the other must have reversed
_BEYOND_CHANCE = 10  # triples. With fewer, the share must hold both ways.
_MOST_BETWEEN = 256  # relations between two entities that are looked at, which bounds the work
_SPARE_INVERSES = 3  # a relation has at most so many more inverses than triples
_TRIPLES_AT_ONCE = 1 << 12


class Inverses(NamedTuple):
    """Sorted. Each pair is there in both orders, but where a limit has cut one off."""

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

    The key is the `pair_keys` of the triple's relation and of the reversed one's. The blocks go
    through the triples' relations in order.
    """
    keys, wanted = pair_keys(among[:, 0], among[:, 2]), pair_keys(triples[:, 2], triples[:, 0])
    order = np.lexsort((wanted, triples[:, 1]))  # a search in order is faster
    for positions in blocks_of(order, _TRIPLES_AT_ONCE):
        heads, relations, tails = triples[positions].T
        starts, stops = (np.searchsorted(keys, wanted[positions], end) for end in ("left", "right"))
        rows, places = spans(starts, np.minimum(stops - starts, _MOST_BETWEEN) * (heads != tails))
        yield positions[rows], pair_keys(relations[rows], among[places, 1])


def find_inverses(triples: Triples) -> Inverses:
    """A relation is judged as soon as it is counted, since all the counts may not fit in memory."""
    triples = distinct(triples[triples[:, 0] != triples[:, 2]])
    totals, found = np.bincount(triples[:, 1]), []
    keys = counts = np.empty(0, np.int64)
    for _, block in reversals(triples, triples):
        more, theirs = np.unique(block, return_counts=True)
        if not len(more):
            continue
        # Only the last relation of a block may go on in the next.
        start = np.searchsorted(more, (keys[-1] >> 32) + 1 << 32) if len(keys) else 0
        joined, places = np.unique(np.append(keys, more[:start]), return_inverse=True)
        sums = np.bincount(places, np.append(counts, theirs[:start])).astype(np.int64)
        keys, counts = np.append(joined, more[start:]), np.append(sums, theirs[start:])
        last = np.searchsorted(keys, keys[-1] >> 32 << 32)
        found.append(_judged(keys[:last], counts[:last], totals))
        keys, counts = keys[last:], counts[last:]
    found.append(_judged(keys, counts, totals))
    return Inverses(*map(np.concatenate, zip(*found, strict=True)))


def _judged(keys: Ids, counts: Ids, totals: Ids) -> Inverses:
    """The pairs that are inverses, of those with these sorted keys."""
    relations, inverses = keys >> 32, keys & 0xFFFFFFFF
    own, theirs = totals[relations], totals[inverses]
    judged = np.where(counts < _BEYOND_CHANCE, np.maximum(own, theirs), np.minimum(own, theirs))
    kept = np.flatnonzero(counts >= _LEAST_SHARE * judged)
    # Rare relations between the same entities all mirror each other, and would make a square.
    places = np.arange(len(kept)) - np.searchsorted(relations[kept], relations[kept])
    kept = kept[places < _SPARE_INVERSES + own[kept]]
    return Inverses(relations[kept], inverses[kept], counts[kept] / own[kept])


def families(found: Inverses, relations: int) -> Ids:
    """For each relation, the lowest that a chain of inverses leads to from it."""
    lowest = np.arange(relations)
    while (lowest[found.relations] != lowest[found.inverses]).any():
        np.minimum.at(lowest, found.relations, lowest[found.inverses])
        np.minimum.at(lowest, found.inverses, lowest[found.relations])
        lowest = lowest[lowest]
    return lowest
