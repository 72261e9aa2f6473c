"""Batches of edges with their negatives. One follows from (seed, partition, step) alone."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES, Floats, Ids, Mask, Side
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.domains import Domains
from kgtrain.data.edges import EdgeOrder, EdgeSampler, edge_sampler
from kgtrain.storage.buckets import Stage
from kgtrain.storage.shards import Locality

_EDGES_AT_ONCE = 1 << 16
# A draw has a fixed cost, so it serves as many steps as fit in this many edges.
_EDGES_PER_DRAW = 32768
ANCHOR_TYPE = -1  # stands for that of a triple's own anchor, which is a candidate in a softmax


class Negatives:
    """With `domains`, each negative is drawn from the domain of a random triple of its chunk.

    With a `locality`, most are drawn from the rows of that `rank`.
    """

    def __init__(
        self,
        edges: EdgeSampler,
        entities: int,
        settings: Settings,
        domains: Domains | None = None,
        locality: Locality | None = None,
        rank: int = 0,
    ) -> None:
        self._entities, self._count = entities, settings.negatives(entities)
        self._softmax, self._in_chunk = settings.loss.softmax, settings.batch.neg_deg_sample
        self._locality, self._rank = locality, rank
        self._domains = None if self._softmax and self._count == entities else domains
        self._types = domains.types if domains else None
        self._stage: Stage | None = None
        self._edges = locality.all_edges if locality else len(edges)
        if settings.needs_degrees:
            self._degrees = locality.degrees if locality else _degrees(edges, entities)

    def within(self, stage: Stage) -> Self:
        """Drawn only from the entities in the buffer."""
        own = copy(self)
        own._stage, own._entities = stage, stage.entities
        if whole := self._domains:
            types = whole.types[stage.ids(np.arange(stage.entities))]
            own._domains = Domains(types, whole.sets, whole.numbers)
        return own

    def draw(self, random: np.random.Generator, side: Side, relations: Ids) -> Ids:
        """(chunks, n) for relations (chunks, m). A softmax gets distinct ones, or nearly so."""
        places = self._places(random, side, relations)
        return self._stage.ids(places) if self._stage else places

    def _places(self, random: np.random.Generator, side: Side, relations: Ids) -> Ids:
        chunks, size = relations.shape
        if self._domains:
            triples = random.integers(size, size=(chunks, self._count))
            asked = self._domains.asked(side, np.take_along_axis(relations, triples, axis=1))
            return self._domains.members(asked, random.integers(self._domains.sizes[asked]))
        if not self._locality:
            return self._uniform(random, self._entities, chunks, self._count)
        placement, local = self._locality.placement, int(self._locality.share * self._count)
        places = self._uniform(random, placement.count(self._rank), chunks, local)
        rest = self._uniform(random, self._entities, chunks, self._count - local)
        return np.hstack([placement.ids(self._rank, places), rest])

    def _uniform(self, random: np.random.Generator, among: int, chunks: int, count: int) -> Ids:
        if not self._softmax:
            return random.integers(among, size=(chunks, count))
        return np.sort([random.choice(among, count, replace=False) for _ in range(chunks)])

    def logq(self, side: Side, relations: Ids, answers: Ids, negatives: Ids) -> Floats:
        """The logQ correction of each chunk's candidates: -log(how often a triple expects each).

        Added to the scores, this makes their sum of exponentials an unbiased estimate of that over
        all entities. Other losses take no notice of it.
        """
        candidates = np.concatenate([answers, negatives], axis=1) if self._in_chunk else negatives
        if not self._softmax:
            return np.zeros(candidates.shape, np.float32)
        expected = np.full(candidates.shape, self._count / self._entities, np.float32)
        if (domains := self._domains) and self._types is not None:
            by_chunk = zip(expected, domains.asked(side, relations), candidates, strict=True)
            for row, asked, ids in by_chunk:
                probabilities = (domains.sets[asked] / domains.sizes[asked, None]).mean(axis=0)
                row[:] = self._count * probabilities[self._types[ids]]
        if stage := self._stage:  # a hub can be drawn at any time, and the others only now and then
            expected *= stage.presence(candidates)
        if self._in_chunk:
            expected += (answers.shape[1] - 1) / self._edges * self._degrees[side][candidates]
        return -np.log(expected)


def _degrees(edges: EdgeSampler, entities: int) -> dict[Side, np.ndarray]:
    """How many of the edges have each entity for their answer."""
    found = {side: np.zeros(entities, np.int32) for side in SIDES}
    for start in range(0, len(edges), _EDGES_AT_ONCE):
        triples, _ = edges.draw(np.arange(start, min(start + _EDGES_AT_ONCE, len(edges))))
        for side, degrees in found.items():
            np.add.at(degrees, triples[ANSWER_COLUMN[side]], np.int32(1))
    return found


class Support(NamedTuple):
    """Soft labels: w candidates of each triple's own, of which the first is its answer."""

    entities: Ids  # (B, w)
    probabilities: Floats  # (B, w): each row sums to 1
    counted: Mask  # (B, w): not padding, nor another known answer
    candidates: Mask  # (B, n): those of the chunk that are neither here nor known answers


@dataclass(frozen=True)
class Batch:
    """B triples in C chunks of m. The triples of a chunk share its n negatives."""

    side: Side  # the end that negatives replace
    anchors: Ids  # (B,)
    relations: Ids  # (B,)
    answers: Ids  # (B,)
    weights: Floats  # (B,)
    dither: Floats  # (B,): uniform in [0, 1), to sample gradients with
    negatives: Ids  # (C, n)
    logq: Floats  # (C, n), or (C, m + n) with the chunk's answers first: see Negatives.logq
    # With typed negatives, a triple's loss has only the candidates of types that it takes.
    takes: Mask | None = None  # (B, types + 1): the last is ANCHOR_TYPE
    types: Ids | None = None  # of the candidates, which are shaped like `logq`
    support: Support | None = None


class Sampler:
    """Even steps corrupt tails and odd steps heads, each side on its own order of the edges."""

    def __init__(
        self,
        edges: EdgeSampler,
        entities: int,
        settings: Settings,
        partition: int,
        domains: Domains | None = None,
        locality: Locality | None = None,
    ) -> None:
        """With a `locality`, the `edges` are those of its tails."""
        batch, seed = settings.batch, settings.compute.seed
        heads = edge_sampler(*locality.edges["head"], entities) if locality else edges
        self._edges, self._entities, self._seed = (edges, heads), entities, seed
        self._key: tuple[int, ...] = (partition,)
        self._first = 0  # step
        self._size, self._chunk, self._in_chunk = batch.triples, batch.chunk, batch.neg_deg_sample
        self._domains = domains if batch.typed_negatives else None
        self._negatives = Negatives(edges, entities, settings, self._domains, locality, partition)
        # Sorted, a relation's matrix meets few chunks' negatives. But in-chunk negatives would
        # turn into the answers of the same relation.
        self._by_relation = settings.model.score.is_projected and not batch.neg_deg_sample
        ids = max(self._size, self._size // self._chunk * settings.negatives(entities))
        self._batches_per_draw = max(1, _EDGES_PER_DRAW // ids)
        self._orders = [EdgeOrder(len(edges), seed, partition, turn) for turn in range(2)]
        self.epoch = 2 * -(-len(edges) // self._size)  # steps that ask for both ends of every edge
        is_svrg = settings.variance.is_on and settings.variance.is_svrg
        self._svrg_from = settings.variance.vr_from_epoch - 1 if is_svrg else None
        self._drawn: list[tuple[int, list[Batch]]] = [(-1, []), (-1, [])]

    def within(self, stage: Stage) -> Self:
        """For the steps of that stage."""
        own = copy(self)
        edges = edge_sampler(*stage.edges, self._entities)
        own._edges, own._first = (edges, edges), stage.rounds.start
        own._negatives, own._key = self._negatives.within(stage), (*self._key, own._first)
        own._orders = [EdgeOrder(len(edges), self._seed, *own._key, turn) for turn in range(2)]
        draws = -(-len(stage.rounds) // (2 * self._batches_per_draw))
        own._batches_per_draw = -(-len(stage.rounds) // (2 * draws))
        own._drawn = [(-1, []), (-1, [])]
        return own

    def batch(self, step: int) -> Batch:
        position, turn = divmod(step - self._first, 2)
        draw, index = divmod(position, self._batches_per_draw)
        if self._drawn[turn][0] != draw:
            self._drawn[turn] = draw, self._draw(turn, draw)
        return self._drawn[turn][1][index]

    def _draw(self, turn: int, draw: int) -> list[Batch]:
        edges, count = self._edges[turn], self._batches_per_draw * self._size
        places = np.arange(draw * count, (draw + 1) * count, dtype=np.uint64)
        if self._svrg_from is not None:  # each of its epochs begins with a pass, and so holds it
            epochs, rest = np.divmod(places, self.epoch // 2 * self._size)
            places = np.where(epochs >= self._svrg_from, epochs * len(edges) + rest, places)
        random = generator(self._seed, Stream.NEGATIVES, *self._key, turn, draw)
        return self.of_edges(SIDES[turn], *edges.draw(self._orders[turn].at(places)), random)

    def of_edges(
        self, side: Side, triples: Ids, weights: Floats | None, random: np.random.Generator
    ) -> list[Batch]:
        """Of triples (3, n) that fill whole batches."""
        count: int = triples.shape[1]
        columns = (
            triples[ANCHOR_COLUMN[side]],
            triples[1],
            triples[ANSWER_COLUMN[side]],
            np.ones(count, np.float32) if weights is None else weights,
            random.random(count, np.float32),
        )
        by_batch: list[np.ndarray] = [column.reshape(-1, self._size) for column in columns]
        if self._by_relation:
            order = np.argsort(by_batch[1], kind="stable")
            by_batch = [np.take_along_axis(column, order, axis=1) for column in by_batch]
        relations, answers = (column.reshape(-1, self._chunk) for column in by_batch[1:3])
        negatives = self._negatives.draw(random, side, relations)
        logq = self._negatives.logq(side, relations, answers, negatives)
        by_batch += [np.stack(np.split(x, count // self._size)) for x in (negatives, logq)]
        if domains := self._domains:
            takes = domains.sets[domains.asked(side, by_batch[1])]
            own = np.take_along_axis(takes, domains.types[by_batch[0]][..., None], axis=2)
            types = domains.types[np.hstack([answers] * self._in_chunk + [negatives])]
            by_chunk = np.split(types.astype(np.int64), count // self._size)
            by_batch += [np.concatenate([takes, own], axis=2), np.stack(by_chunk)]
        return [Batch(side, *batch) for batch in zip(*by_batch, strict=True)]
