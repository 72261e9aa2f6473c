"""The training queries with their answers, the search for the nearest ones, and their votes."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from kgtrain.config.options import ModelSettings
from kgtrain.config.spec import ENTITIES, ScoreSpec
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    RELATION_COLUMN,
    Floats,
    Ids,
    Side,
    Triples,
    blocks_of,
    find,
    runs,
    spans,
)
from kgtrain.core.scorer import finite
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.known import distinct, pair_keys
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.kernels.index import AnnIndex

if TYPE_CHECKING:
    from kgtrain.inference.model import StoredModel

KEYS_AT_ONCE = 4096
_NOISE = 1e-12  # of float64 products, beside the squared lengths
_QUERIES_TUNED = 200
QUERIES_AT_ONCE = 512
_HUB, _HUB_FIRST = 1024, 64  # answers that make a query a hub, and those that are always listed


@dataclass(frozen=True)
class Keys:
    """Query vectors, or the anchors' own vectors where no `settings` give a query operator."""

    settings: ModelSettings | None
    tables: Mapping[str, Floats]

    @classmethod
    def of_model(cls, model: "StoredModel") -> Self:
        score = model.settings.score
        if not model.settings.has_embeddings or score.is_custom or score.module:
            return cls(None, {ENTITIES: model.vectors[ENTITIES]})
        tables = {name: model.arrays[name] for name in ScoreSpec.of(model.settings).tables(0, 0)}
        return cls(replace(model.settings, objective=("link",)), tables)

    def of(self, side: Side, relation: int, anchors: Ids) -> Floats:
        if spec := self.settings and ScoreSpec.of(self.settings):
            relations = np.full(len(anchors), relation)
            keys = finite(LinkScorer(spec, self.tables).vectors(side, anchors, relations))
            if spec.comparator != "dot":
                return keys
        else:
            keys = finite(self.tables[ENTITIES][anchors])
        # Under a product, a query's length says how sure it is, and not what it asks for.
        return keys / np.linalg.norm(keys, axis=1, keepdims=True).clip(min=1e-30)


class Neighbours(NamedTuple):
    """(m, k), from the nearest on. Where there are too few, the distances end in infinity."""

    distances: Floats
    places: Ids


def nearest(asked: Floats, own: Ids, blocks: Iterable[Floats], count: int) -> Neighbours:
    """`own` is the place of each asked query among the keys, or -1. It is no neighbour."""
    held, start = np.empty((len(asked), 0), np.int64), 0
    for keys in blocks:
        distances, columns = _distances(asked, keys), own - start
        rows = np.flatnonzero((columns >= 0) & (columns < len(keys)))
        distances[rows, columns[rows]] = np.inf
        held = _least(np.hstack([held, _coded(distances, start + np.arange(len(keys)))]), count)
        start += len(keys)
    return _decoded(held)


class Approximate:
    """faiss names candidates, whose distances are then exact."""

    def __init__(self, keys: Floats, count: int, most: int) -> None:
        """A query scans the codes of about `most` keys, at the most."""
        random, self._keys, self._count = generator(0, Stream.MEMORY), keys, count
        own = random.choice(len(keys), 2 * _QUERIES_TUNED, replace=False)
        best = nearest(keys[own], own, blocks_of(keys, KEYS_AT_ONCE), count).places
        index = AnnIndex.of(keys, "l2", random)
        lists = most * index.probes // len(keys) // math.isqrt(max(count // 10, 1))
        index = replace(index, probes=min(max(1, lists), index.probes))
        self._index = index.tuned(keys[own[::2]], best[::2])
        self.recall = self._index.recall(keys[own[1::2]], best[1::2])

    def nearest(self, own: Ids) -> Neighbours:
        found = self._index.search(self._keys[own], self._count)
        distances = np.empty(found.shape, np.float32)
        for row, place, places in zip(distances, own, found, strict=True):
            gaps = self._keys[places] - self._keys[place]
            row[:] = np.einsum("ij,ij->i", gaps, gaps)
        distances[(found < 0) | (found == own[:, None])] = np.inf
        return _decoded(_least(_coded(distances, found.clip(min=0)), self._count))


def _distances(asked: Floats, keys: Floats) -> Floats:
    """In float64 and rounded once, so that equal keys tie wherever they stand in a block."""
    x, y = asked.astype(float), keys.astype(float)
    squares = np.einsum("ij,ij->i", x, x)[:, None]
    distances = (-2 * x) @ y.T
    distances += squares
    distances += np.einsum("ij,ij->i", y, y)
    distances[distances <= _NOISE * squares] = 0
    return distances.astype(np.float32)


def _coded(distances: Floats, places: Ids) -> Ids:
    """Numbers that sort by distance and then place. The bits of such floats sort as they do."""
    codes = np.left_shift(distances.view(np.int32), 32, dtype=np.int64)
    codes |= places
    return codes


def _least(codes: Ids, count: int) -> Ids:
    return np.partition(codes, count)[:, :count] if count < codes.shape[1] else codes


def _decoded(codes: Ids) -> Neighbours:
    codes = np.sort(codes)
    return Neighbours((codes >> 32).astype(np.int32).view(np.float32), codes & 0xFFFFFFFF)


class KnnSettings(NamedTuple):
    """How many neighbours count, and how much more the nearer ones do."""

    neighbours: int = 64
    temperature: float = 0.1  # as a share of their median distance


class NeighbourWeights:
    """The votes of one query's neighbours, nearest first: each splits one among its answers."""

    def __init__(self, distances: Floats, counts: Ids, voters: Ids, answers: Ids) -> None:
        """Neighbour `voters[i]` votes for `answers[i]`. It has `counts` answers, listed or not."""
        self._distances, self._counts, self.voters = distances.astype(float), counts, voters
        self.entities, self.choices = np.unique(answers, return_inverse=True)
        self.is_whole = len(answers) == counts.sum()

    def votes(self, knn: KnnSettings) -> np.ndarray:
        """The weight that each of `voters` gives to its one of `choices`. All would sum to 1."""
        weights, near = np.zeros(len(self._counts)), self._distances[: knn.neighbours]
        if count := len(near):
            median = (near[(count - 1) // 2] + near[count // 2]) / 2
            weights[:count] = np.exp((near[0] - near) / max(knn.temperature * median, 1e-100))
            weights /= weights.sum() * self._counts
        return weights[self.voters]

    def probabilities(self, knn: KnnSettings) -> np.ndarray:
        """Of `entities`."""
        return np.bincount(self.choices, self.votes(knn), len(self.entities))


def in_order(triples: Triples) -> Triples:
    """The distinct ones, by relation, head and tail."""
    triples = distinct(triples)
    return triples[np.argsort(triples[:, RELATION_COLUMN], kind="stable")]


class QueryGroup:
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

    def weights(
        self, distances: Floats, places: Ids, wanted: Ids | None = None
    ) -> NeighbourWeights:
        """With `wanted`, a hub's votes are listed only for those entities and the likeliest others.

        Those are its first answers, and the other neighbours' answers. Their weights stay exact.
        """
        places = places[: np.searchsorted(distances, np.inf)]
        starts, distances = self.offsets[places], distances[: len(places)]
        counts = self.offsets[places + 1] - starts
        is_hub = (counts > _HUB) & (wanted is not None)
        voters, at = spans(starts, np.where(is_hub, _HUB_FIRST, counts))
        if wanted is None or not is_hub.any():
            return NeighbourWeights(distances, counts, voters, self.answers[at])
        pool, is_listed = np.union1d(self.answers[at], wanted), ~is_hub[voters]
        parts = [(voters[is_listed], self.answers[at[is_listed]])]
        for hub in np.flatnonzero(is_hub):
            own = self.answers[starts[hub] : starts[hub] + counts[hub]]
            few, many = sorted([own, pool], key=len)
            common = few[find(many, few)[1]]
            parts.append((np.full(len(common), hub), common))
        return NeighbourWeights(distances, counts, *map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Datastore:
    keys: Keys
    parts: Sequence[Triples]  # each `in_order`, with no triple in two

    def group(self, side: Side, relation: int) -> QueryGroup:
        found = []
        for part in self.parts:
            start, stop = (bisect_left(part[:, RELATION_COLUMN], relation + k) for k in (0, 1))
            found.append(part[start:stop])
        return QueryGroup(self.keys, side, relation, np.concatenate(found))
