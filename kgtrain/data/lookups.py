"""The known answers to queries that are not known beforehand."""

from functools import partial

import numpy as np

from kgtrain.arrays import Ids, Triples, matches, spans
from kgtrain.blocks import blocks_of
from kgtrain.data.inverses import pair_keys

_PASSES_A_SORT = 8  # after so many, more are likely to follow
_MOST_SORTED = 10**8  # triples, at 8 bytes each for an end


class Facts:
    """It passes over the triples for the first few questions, and then sorts them."""

    def __init__(self, triples: Triples) -> None:
        self.triples, self._passes = triples, {0: 0, 2: 0}
        self._sorted: dict[int, Ids] = {}  # by end: its entity, then the triple's position

    def answers(self, column: int, queries: Triples) -> tuple[Ids, Ids]:
        """Every (position in `queries`, answer) pair."""
        anchor, other = (2, 1) if column == 0 else (0, 3 - column)
        near = self._with(anchor, np.unique(queries[:, anchor]))
        keys, asked = (pair_keys(each[:, anchor], each[:, other]) for each in (near, queries))
        order = np.argsort(keys)
        rows, places = matches(keys[order], asked)
        return rows, near[order[places], column].astype(np.int64)

    def _with(self, end: int, entities: np.ndarray) -> Triples:
        triples = self.triples
        self._passes[end] += 1
        if self._passes[end] <= _PASSES_A_SORT or len(triples) > _MOST_SORTED:
            is_asked = (
                entities.__eq__ if len(entities) == 1 else partial(np.isin, test_elements=entities)
            )
            blocks = (block[is_asked(block[:, end])] for block in blocks_of(triples))
            return np.concatenate([triples[:0], *blocks])
        if end not in self._sorted:
            self._sorted[end] = np.sort(pair_keys(triples[:, end], np.arange(len(triples))))
        keys, first = self._sorted[end], entities.astype(np.int64) << 32
        starts, stops = np.searchsorted(keys, [first, first + (1 << 32)])
        return triples[keys[spans(starts, stops - starts)[1]] & 0xFFFFFFFF]
