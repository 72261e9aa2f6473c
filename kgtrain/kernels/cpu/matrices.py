"""RESCAL's queries, whose relation is a square matrix M: h M for tails, and M t for heads.

These matrices come from main memory. So triples are sorted into runs of one relation, from
`bounds[r]` to `bounds[r + 1]`, and each few rows of M serve a whole run at once.
"""

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Mask, Rows, Side, runs
from kgtrain.kernels.buffers import matrix
from kgtrain.kernels.cpu.jit import (
    LANES,
    Flags,
    Index,
    Matrices,
    Matrix,
    Out,
    Vector,
    inline,
    kernel,
)
from kgtrain.kernels.cpu.products import DOT, ROWS, multiply, narrow
from kgtrain.kernels.cpu.rows import Penalty, penalty_gradient
from kgtrain.kernels.cpu.tile_math import fma
from kgtrain.kernels.cpu.tiles import (
    down,
    load,
    load_tile,
    load_within,
    prefetch,
    store,
    store_tile,
    sum_lanes,
    sum_rows,
    zero,
)

_LINE = 16  # floats in a cache line


@inline
def _fetch(ahead: Vector, k: int) -> None:
    """A share of the next rows. The CPU's own prefetcher stops at each page."""
    for line in range(0, ROWS * LANES, _LINE):
        prefetch(ahead, ROWS * k + line)


@kernel
def _add_products(
    by_row: bool, square: Matrix, a: int, vectors: Matrix, spare: Out[Matrix], out: Out[Matrix]
) -> None:
    """The part of the rows from a on in out = vectors M (`by_row`), or in out = vectors M.T."""
    width = len(square)
    rows, ahead = square[a : a + ROWS], square[min(a + ROWS, width - 1)]
    edge = width - width % LANES
    for i in range(len(vectors)):
        vector, found = vectors[i], out[i]
        if by_row:
            for r in range(ROWS):  # a tile repeats the last row
                spare[r, 0] = vector[a + r] if r < len(rows) else 0
            factors = down(narrow(), spare, 0, 0)
            for k in range(0, edge, LANES):
                if i == 0:
                    _fetch(ahead, k)
                part = sum_rows(factors * load_within(narrow(), rows, 0, k))
                store(found, k, part + load(found, k))
            part = sum_rows(factors * load_tile(narrow(), rows, 0, edge))
            store(found, edge, part + load(found, edge))
        else:
            sums = load_tile(narrow(), rows, 0, edge) * load(vector, edge)
            for k in range(0, edge, LANES):
                if i == 0:
                    _fetch(ahead, k)
                values = load_within(zero(), vectors, i, k)
                sums = fma(load_within(narrow(), rows, 0, k), values, sums)
            store_tile(spare[:, :LANES], 0, 0, sums)
            for r in range(len(rows)):
                found[a + r] = sum_lanes(load(spare[r, :LANES], 0))


@kernel
def _forward(
    tail: bool,
    squares: Matrices,
    ids: Index,
    bounds: Index,
    anchors: Matrix,
    spare: Out[Matrix],
    queries: Out[Matrix],
) -> None:
    for number in range(len(ids)):
        run = slice(bounds[number], bounds[number + 1])
        for a in range(0, anchors.shape[1], ROWS):
            _add_products(tail, squares[ids[number]], a, anchors[run], spare, queries[run])


@inline
def _squared_norm(row: Vector) -> float:
    total = zero()
    for k in range(0, len(row), LANES):
        total = fma(load(row, k), load(row, k), total)
    return sum_lanes(total)


@kernel
def _backward(
    tail: bool,
    squares: Matrices,
    ids: Index,
    bounds: Index,
    anchors: Matrix,
    spare: Out[Matrix],
    d_anchors: Out[Matrix],
    d_queries: Matrix,
    coefficient: float,
    norm: int,
    slots: Index,
    first: Flags,
    sums: Out[Matrices],
    mean_squares: Out[Vector],
) -> float:
    width, penalty, weight = anchors.shape[1], 0.0, coefficient * norm
    for number in range(len(ids)):
        run, slot, is_first = (
            slice(bounds[number], bounds[number + 1]),
            slots[number],
            first[number],
        )
        square, total, count = squares[ids[number]], sums[slot], len(anchors[run])
        left, right = (anchors[run], d_queries[run]) if tail else (d_queries[run], anchors[run])
        # A triple's gradient is an outer product plus the penalty's, and is never formed. The sum
        # of their squares is that of the outer products', and terms that follow from their sum.
        squared = 0.0
        for i in range(count):
            squared += _squared_norm(left[i]) * _squared_norm(right[i])
        for a in range(0, width, ROWS):
            _add_products(not tail, square, a, d_queries[run], spare, d_anchors[run])
            outer = spare[: min(ROWS, width - a), :width]
            multiply(DOT, left[:, a : a + ROWS].T, right, outer)
            terms, powers = zero(), zero()
            for r in range(len(outer)):
                row, products, out = square[a + r], outer[r], total[a + r]
                for k in range(0, width, LANES):
                    prefetch(row, 2 * ROWS * width + k)  # while memory has nothing else to do
                    x, product = load(row, k), load(products, k)
                    grad = penalty_gradient(x, norm)
                    g = fma(grad, weight * count, product)
                    powers, terms = fma(grad, x, powers), fma(grad, g + product, terms)
                    store(out, k, g if is_first else g + load(out, k))
            squared += weight * sum_lanes(terms)
            penalty += coefficient * count * sum_lanes(powers)
        mean_squares[slot] = max(squared, 0.0) / width**2 + (0 if is_first else mean_squares[slot])
    return penalty


class Runs:
    """Some triples, sorted by relation. `relations` has each of those once."""

    def __init__(self, side: Side, anchors: Rows, relations: Rows) -> None:
        self._order = order = np.argsort(relations.ids, kind="stable")
        bounds, self._width = runs(relations.ids[order]), anchors.table.shape[1]
        self.relations = relations.ids[order[bounds[:-1]]]
        own, spare = anchors.table[anchors.ids[order]], matrix(ROWS, max(self._width, LANES))
        self._found, self._bounds = matrix(*own.shape), bounds
        self._matrices = side == "tail", self._squares(relations.table)
        self._rows = own, spare, self._found

    def forward(self, queries: Floats) -> None:
        _forward(*self._matrices, self.relations, self._bounds, *self._rows)
        self.copy_results(queries)

    def sorted(self, rows: Floats) -> Floats:
        return rows[self._order]

    def backward(
        self,
        start: int,
        d_queries: Floats,
        penalty: Penalty,
        slots: Ids,
        first: Mask,
        sums: Floats,
        mean_squares: Floats,
    ) -> float:
        """For a run of each slot, from `start` on: merge the matrices' gradients as `rows.merge`
        would, and keep the anchors' as results. `d_queries` are `sorted`.
        """
        runs = self.relations[start : start + len(slots)], self._bounds[start:]
        merged = *penalty[:2], slots, first, self._squares(sums), mean_squares
        operands = *self._matrices, *runs, *self._rows, d_queries, *merged
        return _backward(*operands)

    def copy_results(self, out: Floats) -> None:
        """In the order of the triples."""
        out[self._order] = self._found

    def _squares(self, rows: Floats) -> Floats:
        return rows.reshape(len(rows), self._width, self._width)  # a view, even of padded rows
