"""A worker's partition of the edges, and the order in which it draws from them."""

import math
from importlib import metadata
from typing import Protocol

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Triples, scrambled
from kgtrain.core.seeds import Stream, generator

Edges = tuple[Triples, Floats | None]  # with any weights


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


class EdgeSampler(Protocol):
    def __len__(self) -> int: ...

    def draw(self, positions: Ids) -> tuple[Ids, Floats | None]:
        """The triples (3, n) at these positions of the partition, and their weights."""


class ArrayEdgeSampler:
    def __init__(self, triples: Triples, weights: Floats | None) -> None:
        self._triples, self._weights = triples, weights

    def __len__(self) -> int:
        return len(self._triples)

    def draw(self, positions: Ids) -> tuple[Ids, Floats | None]:
        triples = np.ascontiguousarray(self._triples[positions].T, np.int64)
        return triples, None if self._weights is None else self._weights[positions]


def has_dgl() -> bool:
    """Earlier versions have another API, and later ones do not import beside a current PyTorch."""
    return any(each.version.startswith("1.1.") for each in metadata.distributions(name="dgl"))


def edge_sampler(triples: Triples, weights: Floats | None, entities: int) -> EdgeSampler:
    """DGL's sampler where DGL is installed, the array sampler elsewhere. Both draw alike."""
    if not has_dgl():
        return ArrayEdgeSampler(triples, weights)
    from kgtrain.data.dgl_edges import DGLEdgeSampler

    return DGLEdgeSampler(triples, weights, entities)
