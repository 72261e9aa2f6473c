"""A worker's partition of the edges, as something to draw from."""

from importlib import metadata
from typing import Protocol

import numpy as np

from kgtrain.arrays import Floats, Ids, Triples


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
    from kgtrain.sampling.dgl_edges import DGLEdgeSampler

    return DGLEdgeSampler(triples, weights, entities)
