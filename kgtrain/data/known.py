"""Indexes of triples: the known answers of queries, each entity's edges, and inverse relations."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    Ids,
    Side,
    Triples,
    blocks_of,
    find,
    matches,
    spans,
)

_LEAST_SHARE = 0.8  # of one's triples, that the other must have reversed
_BEYOND_CHANCE = 10  # triples. With fewer, the share must hold both ways.
_MOST_BETWEEN = 256  # relations between two entities that are looked at, which bounds the work
_SPARE_INVERSES = 3  # a relation has at most so many more inverses than triples
_TRIPLES_AT_ONCE = 1 << 12
_SIEVE_BITS, _MOST_SIEVE_BITS = 9, 22  # so one in 2^9 slips through, until a sieve has 4 MB
_MOST_SAMPLED = 500  # triples, for a share
_PASSES_A_SORT = 8  # after so many, more are likely to follow
_MOST_SORTED = 10**8  # triples, at 8 bytes each for an end


def query_keys(triples: Triples, side: Side) -> Ids:
    """One number for each triple's query, which sorts by relation, then anchor."""
    return triples[:, 1].astype(np.int64) << 32 | triples[:, ANCHOR_COLUMN[side]]


def split_keys(keys: Ids) -> tuple[Ids, Ids]:
    """(anchors, relations)."""
    return keys & 0xFFFFFFFF, keys >> 32


def sifted(parts: Iterable[Triples], column: int, ids: np.ndarray) -> Iterator[Triples]:
    """Blocks of all the triples with one of these ids in that column, and of a few others.

    Looking an id's low bits up costs far less than the search that most triples are then spared.
    """
    low_bits = (1 << min(_SIEVE_BITS + len(ids).bit_length(), _MOST_SIEVE_BITS)) - 1
    is_wanted = np.zeros(low_bits + 1, bool)
    is_wanted[ids & low_bits] = True
    for triples in parts if len(ids) else ():
        for block in blocks_of(triples):
            yield block[np.flatnonzero(is_wanted.take(block[:, column] & low_bits))]


def answering(known: Sequence[Triples], side: Side, asked: Ids) -> Iterator[Triples]:
    """Blocks of the triples that answer the queries with these keys."""
    asked = np.unique(asked)
    for block in sifted(known, ANCHOR_COLUMN[side], split_keys(asked)[0]):
        yield block[find(asked, query_keys(block, side))[1]]


class KnownAnswers:
    """Keeps only the answers of the queries that will be asked, not an index of the graph."""

    def __init__(self, blocks: Iterable[Triples], side: Side) -> None:
        keys, answers = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for block in blocks:
            keys.append(query_keys(block, side))
            answers.append(block[:, ANSWER_COLUMN[side]].copy())
        order = np.argsort(np.concatenate(keys))
        self._keys, self._answers = np.concatenate(keys)[order], np.concatenate(answers)[order]

    def of(self, keys: Ids) -> tuple[Ids, Ids]:
        """Every (position in `keys`, known answer) pair."""
        rows, places = matches(self._keys, keys)
        return rows, self._answers[places].astype(np.int64)


class Inverses(NamedTuple):
    """Sorted. Each pair is there in both orders, but where a limit has cut one off."""

    relations: Ids
    inverses: Ids
    shares: np.ndarray  # of the relation's triples, that the inverse has reversed


def pair_keys(heads: np.ndarray, tails: np.ndarray) -> Ids:
    return heads.astype(np.int64) << 32 | tails


def linked_share(triples: Triples, known: Triples) -> float:
    """Of an even sample of the triples: those whose two entities a known one links, either way."""

    def pairs(some: Triples) -> Ids:
        return pair_keys(np.minimum(some[:, 0], some[:, 2]), np.maximum(some[:, 0], some[:, 2]))

    sample = triples[:: 1 + len(triples) // _MOST_SAMPLED]
    asked, is_linked = pairs(sample), np.zeros(len(sample), bool)
    for block in sifted([known], 0, sample[:, ::2].ravel()):
        is_linked |= np.isin(asked, pairs(block))
    return float(is_linked.sum() / max(len(sample), 1))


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


class TripleIndex:
    """It passes over the triples for the first few questions, and then sorts them."""

    def __init__(self, triples: Triples) -> None:
        self.triples, self._passes = triples, {0: 0, 2: 0}
        self._sorted: dict[int, Ids] = {}  # by end: its entity, then the triple's position

    def answers(self, column: int, queries: Triples) -> tuple[Ids, Ids]:
        """Every (position in `queries`, answer) pair."""
        anchor, other = (2, 1) if column == 0 else (0, 3 - column)
        ends = queries[:, anchor]  # a lone question should not pay for the start of `unique`
        near = self.having(anchor, np.unique(ends) if len(ends) > 1 else ends)
        keys, asked = (pair_keys(each[:, anchor], each[:, other]) for each in (near, queries))
        order = np.argsort(keys)
        rows, places = matches(keys[order], asked)
        return rows, near[order[places], column].astype(np.int64)

    def having(self, end: int, entities: np.ndarray) -> Triples:
        """The triples that have one of these distinct entities in that column."""
        triples = self.triples
        self._passes[end] += 1
        if self._passes[end] <= _PASSES_A_SORT or len(triples) > _MOST_SORTED:
            is_among = np.equal if len(entities) == 1 else np.isin
            blocks = (block[is_among(block[:, end], entities)] for block in blocks_of(triples))
            return np.concatenate([triples[:0], *blocks])
        if end not in self._sorted:
            self._sorted[end] = np.sort(pair_keys(triples[:, end], np.arange(len(triples))))
        keys, first = self._sorted[end], entities.astype(np.int64) << 32
        starts, stops = np.searchsorted(keys, [first, first + (1 << 32)])
        return triples[keys[spans(starts, stops - starts)[1]] & 0xFFFFFFFF]


class Adjacency:
    """Entity i has the places from `starts[i]` to `starts[i + 1]`."""

    def __init__(self, triples: Triples, entities: int) -> None:
        ends = triples[:, ::2].ravel()
        self.starts = np.append(0, np.bincount(ends, minlength=entities).cumsum())
        order = np.argsort(ends)
        self.others: Ids = ends[order ^ 1].astype(np.int64)
        self.edges: Ids = order >> 1  # positions among the triples

    def counts(self, entities: Ids) -> Ids:
        return self.starts[entities + 1] - self.starts[entities]

    def around(self, entities: Ids) -> tuple[Ids, Ids]:
        """Every (position in `entities`, place) pair."""
        return spans(self.starts[entities], self.counts(entities))
