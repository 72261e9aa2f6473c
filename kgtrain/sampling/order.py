"""The order of a partition's edges. It is computed, so it takes no memory and starts anywhere."""

import math

import numpy as np

from kgtrain.arrays import Ids, scrambled
from kgtrain.seeds import Stream, generator


class EdgeOrder:
    """An endless run of shuffled passes. A batch may span passes, so no graph is too small."""

    def __init__(self, edges: int, seed: int, *key: int) -> None:
        self._edges = edges
        self._width = np.uint64(math.isqrt(edges - 1) + 1)
        self._height = np.uint64(-(-edges // int(self._width)))
        self._key = generator(seed, Stream.EDGE_ORDER, *key).integers(2**64, dtype=np.uint64)

    def positions(self, start: int, count: int) -> Ids:
        return self.at(np.arange(start, start + count, dtype=np.uint64))

    def at(self, places: np.ndarray) -> Ids:
        passes, cells = np.divmod(places, self._edges)
        keys = scrambled(passes + self._key)
        cells = self._permuted(cells, keys)
        # The grid has a few cells too many. Permuting these again keeps the whole a permutation.
        while len(outside := np.flatnonzero(cells >= self._edges)):
            cells[outside] = self._permuted(cells[outside], keys[outside])
        return cells.astype(np.int64)

    def _permuted(self, cells: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """A Feistel network: the grid's columns and rows take turns to slide, each by a hash."""
        rows, columns = np.divmod(cells, self._width)
        for turn in (0, 2):
            rows = _slid(rows, self._height, 4 * columns + turn + keys)
            columns = _slid(columns, self._width, 4 * rows + (turn + 1) + keys)
        return rows * self._width + columns


def _slid(places: np.ndarray, size: np.uint64, keys: np.ndarray) -> np.ndarray:
    """(places + a hash of the keys) % size, without a division."""
    places = places + ((scrambled(keys) >> 32) * size >> 32)
    return np.minimum(places, places - size)  # which wraps around if it is negative
