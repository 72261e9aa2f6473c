"""The nearest keys by squared distance. Ties go to the earlier place."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgtrain.arrays import Floats, Ids
from kgtrain.blocks import blocks_of
from kgtrain.search.index import Index
from kgtrain.seeds import Stream, generator

KEYS_AT_ONCE = 4096
_NOISE = 1e-12  # of float64 products, beside the squared lengths
_QUERIES_TUNED = 200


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
        index = Index.of(keys, "l2", random)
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
