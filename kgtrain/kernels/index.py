"""Approximate search through faiss: inverted lists of 4-bit product codes, two floats to a code.

It only names candidates, which are then scored as any others.
"""

import math
import os
import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kgtrain.core.arrays import Floats, Ids, blocks_of
from kgtrain.core.errors import KgtrainError
from kgtrain.core.scorer import finite

_ROWS_A_LIST = 64  # that the lists' centres are trained on
_ROWS_AT_ONCE = 1 << 15
_DEEPEST = 4096
_BY_CODES, _IN_ALL = 0.99, 0.97  # the recall that tuning asks of the codes alone, and of the whole


def library() -> Any:
    # On macOS, faiss and PyTorch each bring an OpenMP, and the two crash on several threads.
    if is_mac := sys.platform == "darwin":
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    try:
        import faiss
    except ImportError:
        raise KgtrainError("an index needs faiss: pip install faiss-cpu") from None
    if is_mac and "torch" in sys.modules:
        faiss.omp_set_num_threads(1)
    return faiss


def _coded(rows: Floats, measure: str) -> Floats:
    if measure == "cosine":
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
    return np.pad(finite(rows), [(0, 0), (0, -rows.shape[1] % 4)])


@dataclass(frozen=True)
class AnnIndex:
    """A distance that is not L2 is searched as L2."""

    lists: Any
    measure: str
    probes: int  # lists that a search opens
    depth: int  # candidates that it names, beyond those that are wanted

    @classmethod
    def of(cls, rows: Floats, measure: str, random: np.random.Generator) -> Self:
        faiss, count = library(), max(1, min(math.isqrt(len(rows)), len(rows) // _ROWS_A_LIST))
        sample = random.choice(len(rows), min(count * _ROWS_A_LIST, len(rows)), replace=False)
        trained = _coded(rows[np.sort(sample)], measure)
        metric = faiss.METRIC_INNER_PRODUCT if measure in ("dot", "cosine") else faiss.METRIC_L2
        width = trained.shape[1]
        lists = faiss.index_factory(width, f"IVF{count},PQ{width // 2}x4fsr", metric)
        lists.cp.niter = 10
        lists.train(trained)
        for block in blocks_of(rows, _ROWS_AT_ONCE):
            lists.add(_coded(block, measure))
        return cls(lists, measure, count, _DEEPEST)

    def search(self, vectors: Floats, count: int) -> Ids:
        """(m, at least `count`) candidates, with -1 where there are too few."""
        # More are wanted than it was tuned for, so it opens more lists.
        probes = min(self.probes * math.isqrt(max(count // 10, 1)), self.lists.nlist)
        own = library().SearchParametersIVF(nprobe=probes)  # since threads share the index
        size = min(self.depth + 2 * count, self.lists.ntotal)
        return self.lists.search(_coded(vectors, self.measure), size, params=own)[1]

    def near(self, vectors: Floats, count: int) -> Ids | None:
        """Those of any of the vectors, sorted, or None if it finds too few."""
        found = np.setdiff1d(self.search(vectors, count), [-1])
        return found if len(found) >= count else None

    def recall(self, vectors: Floats, best: Ids) -> float:
        """The share of the (m, k) best that it names."""
        found = self.search(vectors, best.shape[1])
        return float(np.mean([np.isin(*pair) for pair in zip(best, found, strict=True)]))

    def tuned(self, vectors: Floats, best: Ids) -> Self:
        """As shallow, and then with as few probes, as will do."""
        index = replace(self, depth=32)
        while index.depth < _DEEPEST and index.recall(vectors, best) < _BY_CODES:
            index = replace(index, depth=2 * index.depth)
        index = replace(index, probes=1)
        while index.probes < self.probes and index.recall(vectors, best) < _IN_ALL:
            index = replace(index, probes=min(math.ceil(1.5 * index.probes), self.probes))
        return index
