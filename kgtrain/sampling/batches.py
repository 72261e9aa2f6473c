"""Batches of edges with their negatives. One follows from (seed, partition, step) alone."""

from dataclasses import dataclass

import numpy as np

from kgtrain.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES, Floats, Ids, Side
from kgtrain.sampling.edges import EdgeSampler
from kgtrain.seeds import Stream, generator
from kgtrain.settings import BatchSettings

# A draw has a fixed cost, so it serves as many steps as fit in this many edges.
_EDGES_PER_DRAW = 32768


@dataclass(frozen=True)
class Batch:
    """B triples in chunks of n. The triples of a chunk share the n negatives at its positions."""

    side: Side  # the end that negatives replace
    anchors: Ids  # (B,)
    relations: Ids  # (B,)
    answers: Ids  # (B,)
    negatives: Ids  # (B,)
    weights: Floats  # (B,)


class _EdgeOrder:
    """An endless run of shuffled passes. A batch may span passes, so no graph is too small."""

    def __init__(self, edges: int, seed: int, *key: int) -> None:
        self._edges, self._seed, self._key = edges, seed, key
        self._passes_at_once = -(-_EDGES_PER_DRAW // edges)
        self._number, self._order = -1, np.empty(0, np.uint32)

    def positions(self, start: int, count: int) -> Ids:
        pieces, stop = [], start + count
        while start < stop:
            number, offset = divmod(start, self._edges * self._passes_at_once)
            pieces.append(self._shuffled(number)[offset : offset + stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces, dtype=np.int64)

    def _shuffled(self, number: int) -> np.ndarray:
        if number != self._number:
            one_pass = np.arange(self._edges, dtype=np.min_scalar_type(-self._edges))
            order = np.tile(one_pass, (self._passes_at_once, 1))
            random = generator(self._seed, Stream.EDGE_ORDER, *self._key, number)
            self._number, self._order = number, random.permuted(order, axis=1, out=order).ravel()
        return self._order


class Sampler:
    """Even steps corrupt tails and odd steps heads, each side on its own order of the edges.

    With `by_relation`, each batch is sorted, so that a relation meets few chunks' negatives.
    """

    def __init__(
        self,
        edges: EdgeSampler,
        entities: int,
        settings: BatchSettings,
        seed: int,
        partition: int,
        by_relation: bool = False,
    ) -> None:
        self._edges, self._entities, self._seed, self._partition = edges, entities, seed, partition
        self._size = settings.triples
        # In-chunk negatives would turn into the answers of the same relation.
        self._by_relation = by_relation and not settings.neg_deg_sample
        self._batches_per_draw = max(1, _EDGES_PER_DRAW // self._size)
        self._orders = [_EdgeOrder(len(edges), seed, partition, turn) for turn in range(2)]
        self._drawn: list[tuple[int, list[Batch]]] = [(-1, []), (-1, [])]

    def batch(self, step: int) -> Batch:
        position, turn = divmod(step, 2)
        draw, index = divmod(position, self._batches_per_draw)
        if self._drawn[turn][0] != draw:
            self._drawn[turn] = draw, self._draw(turn, draw)
        return self._drawn[turn][1][index]

    def _draw(self, turn: int, draw: int) -> list[Batch]:
        side, count = SIDES[turn], self._batches_per_draw * self._size
        triples, weights = self._edges.draw(self._orders[turn].positions(draw * count, count))
        random = generator(self._seed, Stream.NEGATIVES, self._partition, turn, draw)
        columns = (
            triples[ANCHOR_COLUMN[side]],
            triples[1],
            triples[ANSWER_COLUMN[side]],
            random.integers(self._entities, size=count),
            np.ones(count, np.float32) if weights is None else weights,
        )
        by_batch = [column.reshape(-1, self._size) for column in columns]
        if self._by_relation:
            order = np.argsort(by_batch[1], kind="stable")
            by_batch = [np.take_along_axis(column, order, axis=1) for column in by_batch]
        return [Batch(side, *batch) for batch in zip(*by_batch, strict=True)]
