"""`Links` whose heads and tails are scored by a mixture with a memory."""

from collections.abc import Iterator

import numpy as np

from kgtrain.answers.grounds import Grounds
from kgtrain.arrays import RELATION_COLUMN, SIDE_OF, Floats, Ids, Triples, find
from kgtrain.blocks import blocks_of
from kgtrain.data.known import query_keys
from kgtrain.data.lookups import Facts
from kgtrain.memory.mix import Mix
from kgtrain.memory.recall import Opinion, Recall
from kgtrain.search.links import Links


class Voices:
    """The two parts of a mixture."""

    def __init__(self, base: Grounds, recall: Recall) -> None:
        self.base, self._recall = base, recall
        self.learned = [*base.learned, *map(Facts, recall.facts)]

    def of(self, column: int, queries: Triples) -> Iterator[tuple[Floats, Ids, Opinion]]:
        """For each query: the base's scores, what is no answer to it, and the memory's opinion.

        Held-out answers stay in, or their labels would shift the chances of the others.
        """
        for part, scores in self.base.scans(column, queries):
            barred = np.zeros_like(scores)
            self.base.hold_to_types(column, queries[part], barred)
            for facts in self.learned:
                barred[facts.answers(column, queries[part])] = -np.inf
            known = [np.flatnonzero(row < 0) for row in barred]
            opinions = self._recall.opinions(column, queries[part], known)
            yield from zip(scores, known, opinions, strict=True)


class MemoryLinks(Links):
    """A score takes a query's whole row, in float32. Relations and triples keep the base's."""

    def __init__(self, voices: Voices, mix: Mix) -> None:
        self._voices, self._mix, self._base = voices, mix, voices.base.links
        self.spec, self.is_search = self._base.spec, False
        self._last: tuple[int, Ids, Floats] | None = None  # a column, its keys, and their rows

    def count(self, column: int) -> int:
        return self._base.count(column)

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        if column == RELATION_COLUMN:
            return self._base.scores(column, queries, candidates)
        ids = slice(None) if candidates is None else candidates
        return np.array([row[ids] for row in self._rows(column, queries)], np.float32)

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        if column == RELATION_COLUMN:
            return self._base.exact(triples)
        pairs = zip(self._rows(column, triples), triples[:, column], strict=True)
        return np.array([row[answer] for row, answer in pairs], np.float32)

    def _rows(self, column: int, queries: Triples) -> Iterator[Floats]:
        """The answers to one question are asked for several times over, so the last rows stay."""
        keys, last = query_keys(queries, SIDE_OF[column]), self._last
        if last and last[0] == column and (found := find(last[1], keys))[1].all():
            yield from (last[2][place] for place in found[0])
            return
        for part in blocks_of(np.arange(len(keys)), self._voices.base.queries_at_once(column)):
            distinct, first, places = np.unique(keys[part], return_index=True, return_inverse=True)
            rows = np.empty((len(distinct), self.count(column)), np.float32)
            for row, voices in zip(
                rows, self._voices.of(column, queries[part[first]]), strict=True
            ):
                row[:] = self._mix.scores(*voices)
            self._last = column, distinct, rows
            yield from (rows[place] for place in places)
