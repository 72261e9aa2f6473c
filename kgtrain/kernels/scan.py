"""A few vectors against many rows, in NumPy, which is there at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from kgtrain.core.arrays import Floats, Ids
from kgtrain.core.machine import allowed_cores
from kgtrain.kernels.scores import matched, pairwise

# Higher is more alike. Beside the comparators, these follow from a product and two norms.
_BY_NORMS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "l2": lambda xy, xx, yy: -np.sqrt((xx + yy - 2 * xy).clip(min=0)),
    "cosine": lambda xy, xx, yy: xy / (np.sqrt(xx) * np.sqrt(yy)).clip(min=1e-30),
    "ext_jaccard": lambda xy, xx, yy: xy / (xx + yy - xy).clip(min=1e-30),
}
_BY_COORDINATES = ("l1", "modulus", "scaled_l1")
_FLOATS_AT_ONCE, _FLOATS_IN_CACHE = 1 << 22, 1 << 16
_WORTH_A_KERNEL = 1 << 29  # terms, which take NumPy about as long as numba takes to load


def _squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def exactly(measure: str, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each query with its own row, in float64, and free of cancellation."""
    queries, rows = np.asarray(queries, float), np.asarray(rows, float)
    if measure in ("cosine", "ext_jaccard"):
        return _BY_NORMS[measure](matched("dot", queries, rows), _squares(queries), _squares(rows))
    return matched(measure, queries, rows)


class Scan:
    """In float32, and L2 through products. So what is shown is scored again, `exactly`."""

    def __init__(self, rows: Floats, measure: str) -> None:
        self.rows, self.measure = rows, measure
        self._terms = 0  # that have been asked for

    @cached_property
    def _squares(self) -> Floats:
        return _squares(self.rows)

    def scores(
        self,
        queries: Floats,
        candidates: Ids | None,
        projected: Callable[[Floats], Floats] | None = None,
    ) -> Floats:
        """(m, n), against these rows or all."""
        count = len(self.rows if candidates is None else candidates)
        scores = np.empty((len(queries), count), np.float32)
        self._terms += scores.size * queries.shape[1]

        def rows_of(part: slice) -> Floats:
            rows = self.rows[part] if candidates is None else _taken(self.rows, candidates[part])
            return projected(rows) if projected else rows

        def fill(parts: Iterator[slice], compare: Callable[[Floats, Floats, Floats], None]) -> None:
            for part in parts:
                compare(queries, rows_of(part), scores[:, part])

        if self.measure in _BY_COORDINATES:
            cores, size = allowed_cores(), max(64, _FLOATS_IN_CACHE // queries.shape[1])
            shares = (_parts(count, size, core, cores) for core in range(cores))
            with ThreadPoolExecutor(cores) as threads:
                [*threads.map(fill, shares, [self._by_coordinates() for _ in range(cores)])]
            return scores
        is_copied, by_norms = candidates is not None or projected, _BY_NORMS.get(self.measure)
        width = max(queries.shape) if is_copied else len(queries)
        for part in _parts(count, max(1, _FLOATS_AT_ONCE // width)):
            products = np.matmul(queries, (rows := rows_of(part)).T, out=scores[:, part])
            if by_norms:
                squares = _squares(rows) if is_copied else self._squares[part]
                products[...] = by_norms(products, _squares(queries)[:, None], squares)
        return scores

    def _by_coordinates(self) -> Callable[[Floats, Floats, Floats], None]:
        if self._terms > _WORTH_A_KERNEL:
            from kgtrain.kernels.cpu.comparators import distance

            return distance(self.measure, 0.0).forward

        def compare(queries: Floats, rows: Floats, out: Floats) -> None:
            for part in _parts(len(queries), max(1, _FLOATS_IN_CACHE // rows.size)):
                out[part] = pairwise(self.measure, queries[part], rows)

        return compare


def _taken(rows: Floats, ids: Ids) -> Floats:
    """Consecutive rows of a whole table need no copy."""
    is_range = isinstance(rows, np.ndarray) and ids[0] >= 0 and (np.diff(ids) == 1).all()
    return rows[ids[0] : ids[-1] + 1] if is_range else rows[ids]


def _parts(count: int, size: int, first: int = 0, every: int = 1) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(first * size, count, every * size))
