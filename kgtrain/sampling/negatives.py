"""The negatives of chunks, and the correction that a softmax needs for having only those."""

import numpy as np

from kgtrain.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Side
from kgtrain.sampling.domains import Domains
from kgtrain.sampling.edges import EdgeSampler
from kgtrain.settings import Settings

_EDGES_AT_ONCE = 1 << 16


class Negatives:
    """With `domains`, each negative is drawn from the domain of a random triple of its chunk."""

    def __init__(
        self, edges: EdgeSampler, entities: int, settings: Settings, domains: Domains | None = None
    ) -> None:
        self._entities, self._count = entities, settings.negatives(entities)
        self._softmax, self._in_chunk = settings.loss.softmax, settings.batch.neg_deg_sample
        self._edges = len(edges)
        self._domains = None if self._softmax and self._count == entities else domains
        # How many of the partition's edges have each entity for their answer.
        self._degrees = {side: np.zeros(entities, np.int32) for side in SIDES}
        for start in (
            range(0, len(edges), _EDGES_AT_ONCE) if self._softmax and self._in_chunk else ()
        ):
            triples, _ = edges.draw(np.arange(start, min(start + _EDGES_AT_ONCE, len(edges))))
            for side, degrees in self._degrees.items():
                np.add.at(degrees, triples[ANSWER_COLUMN[side]], np.int32(1))

    def draw(self, random: np.random.Generator, side: Side, relations: Ids) -> Ids:
        """(chunks, n) for relations (chunks, m). Without domains, a softmax gets distinct ones."""
        chunks, size = relations.shape
        if self._domains:
            triples = random.integers(size, size=(chunks, self._count))
            asked = self._domains.asked(side, np.take_along_axis(relations, triples, axis=1))
            return self._domains.members(asked, random.integers(self._domains.sizes[asked]))
        if not self._softmax:
            return random.integers(self._entities, size=(chunks, self._count))
        samples = [random.choice(self._entities, self._count, replace=False) for _ in range(chunks)]
        return np.sort(samples)

    def shifts(self, side: Side, relations: Ids, answers: Ids, negatives: Ids) -> Floats:
        """For each candidate of each chunk, -log(how often a triple expects it among them).

        Added to the scores, this makes their sum of exponentials an unbiased estimate of that over
        all entities. Other losses take no notice of it.
        """
        candidates = np.concatenate([answers, negatives], axis=1) if self._in_chunk else negatives
        if not self._softmax:
            return np.zeros(candidates.shape, np.float32)
        expected = np.full(candidates.shape, self._count / self._entities, np.float32)
        if domains := self._domains:
            for row, asked, ids in zip(
                expected, domains.asked(side, relations), candidates, strict=True
            ):
                chances = (domains.sets[asked] / domains.sizes[asked, None]).mean(axis=0)
                row[:] = self._count * chances[domains.types[ids]]
        if self._in_chunk:
            expected += (answers.shape[1] - 1) / self._edges * self._degrees[side][candidates]
        return -np.log(expected)
