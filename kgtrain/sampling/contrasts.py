"""The retrieval head's batches. One follows from (seed, partition, step) alone."""

from dataclasses import dataclass

import numpy as np

from kgtrain.arrays import Floats, Ids, Triples
from kgtrain.data.graph import degrees_of
from kgtrain.sampling.edges import EdgeSampler
from kgtrain.sampling.order import EdgeOrder
from kgtrain.seeds import Stream, generator


@dataclass(frozen=True)
class Contrast:
    """Each triple asks for both its ends. All ends and all negatives are every query's rivals."""

    triples: Ids  # (B, 3), where B may be 0
    weights: Floats  # (B,)
    negatives: Ids
    random: np.random.Generator  # for mining and dropout


class Contrasts:
    """Only entities that training has are drawn: the others must not be learned to be no answer."""

    def __init__(
        self, edges: EdgeSampler, train: Triples, entities: int, seed: int, partition: int
    ) -> None:
        self._edges, self._seed, self._partition = edges, seed, partition
        degrees = degrees_of(train, entities)
        self.trained, self._shares = np.flatnonzero(degrees), degrees / len(train)

    def batch(self, step: int | None, size: int, negatives: int, stage: int = 0) -> Contrast:
        """Empty for no step. Each `stage` of a run has batches of its own."""
        if step is None:
            step = size = negatives = 0
        order = EdgeOrder(len(self._edges), self._seed, self._partition, 2 + stage)
        triples, weights = self._edges.draw(order.positions(step * size, max(size, 1)))
        random = generator(self._seed, Stream.RETRIEVAL, self._partition, stage, step)
        weights = np.ones(size, np.float32) if weights is None else weights[:size]
        return Contrast(triples.T[:size], weights, self.negatives(negatives, random), random)

    def negatives(self, count: int, random: np.random.Generator) -> Ids:
        pool = self.trained
        return random.choice(pool, count, replace=False) if 0 <= count < len(pool) else pool

    def shifts(self, entities: Ids, triples: int, negatives: int) -> np.ndarray:
        """Minus the log of the chance that each is among the rivals, of so many as all ranks drew.

        Without it, a softmax would learn that a frequent entity is seldom the answer.
        """
        undrawn = max(0.0, 1 - negatives / len(self.trained))
        return -np.log1p(-undrawn * np.exp(-triples * self._shares[entities]))
