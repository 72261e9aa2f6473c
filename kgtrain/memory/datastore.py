"""The distinct training queries with their answers, on a shelf for each relation and side."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kgtrain.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    RELATION_COLUMN,
    Floats,
    Ids,
    Side,
    Triples,
    find,
    runs,
    spans,
)
from kgtrain.blocks import blocks_of
from kgtrain.data.inverses import distinct, pair_keys
from kgtrain.memory.keys import Keys
from kgtrain.memory.neighbours import KEYS_AT_ONCE, Neighbours, nearest
from kgtrain.memory.votes import Ballot

QUERIES_AT_ONCE = 512
_HUB, _HUB_FIRST = 1024, 64  # answers that make a query a hub, and those that are always listed


def in_order(triples: Triples) -> Triples:
    """The distinct ones, by relation, head and tail."""
    triples = distinct(triples)
    return triples[np.argsort(triples[:, RELATION_COLUMN], kind="stable")]


class Shelf:
    """Query k has `anchors[k]`, and `answers[offsets[k] : offsets[k + 1]]`. Both are sorted."""

    def __init__(self, keys: Keys, side: Side, relation: int, triples: Triples) -> None:
        self._keys, self.side, self.relation = keys, side, relation
        pairs = np.sort(pair_keys(triples[:, ANCHOR_COLUMN[side]], triples[:, ANSWER_COLUMN[side]]))
        self.offsets = runs(pairs >> 32)[: len(pairs) + 1]
        self.anchors, self.answers = pairs[self.offsets[:-1]] >> 32, pairs & 0xFFFFFFFF

    def key_blocks(self) -> Iterator[Floats]:
        for anchors in blocks_of(self.anchors, KEYS_AT_ONCE):
            yield self._keys.of(self.side, self.relation, anchors)

    def search(self, anchors: Ids, count: int, blocks: Iterable[Floats]) -> Neighbours:
        """Among its `key_blocks`, for queries that it may or may not have."""
        own = np.full(len(anchors), -1)
        if len(self.anchors):
            places, found = find(self.anchors, anchors)
            own[found] = places[found]
        return nearest(self._keys.of(self.side, self.relation, anchors), own, blocks, count)

    def ballot(self, distances: Floats, places: Ids, wanted: Ids | None = None) -> Ballot:
        """With `wanted`, a hub's votes are listed only for those entities and the likeliest others.

        Those are its first answers, and the other neighbours' answers. Their chances stay exact.
        """
        places = places[: np.searchsorted(distances, np.inf)]
        starts, distances = self.offsets[places], distances[: len(places)]
        counts = self.offsets[places + 1] - starts
        is_hub = (counts > _HUB) & (wanted is not None)
        voters, at = spans(starts, np.where(is_hub, _HUB_FIRST, counts))
        if wanted is None or not is_hub.any():
            return Ballot(distances, counts, voters, self.answers[at])
        pool, is_listed = np.union1d(self.answers[at], wanted), ~is_hub[voters]
        parts = [(voters[is_listed], self.answers[at[is_listed]])]
        for hub in np.flatnonzero(is_hub):
            own = self.answers[starts[hub] : starts[hub] + counts[hub]]
            few, many = sorted([own, pool], key=len)
            common = few[find(many, few)[1]]
            parts.append((np.full(len(common), hub), common))
        return Ballot(distances, counts, *map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Datastore:
    keys: Keys
    parts: Sequence[Triples]  # each `in_order`, with no triple in two

    def shelf(self, side: Side, relation: int) -> Shelf:
        found = []
        for part in self.parts:
            start, stop = (bisect_left(part[:, RELATION_COLUMN], relation + k) for k in (0, 1))
            found.append(part[start:stop])
        return Shelf(self.keys, side, relation, np.concatenate(found))
