"""A few candidates of each triple's own, beside those that its chunk shares."""

import numpy as np

from kgtrain.kernels.cpu.jit import (
    LANES,
    FlagMatrix,
    Flags,
    Index,
    IndexMatrix,
    Matrix,
    NarrowIndex,
    Out,
    Vector,
    inline,
    kernel,
)
from kgtrain.kernels.cpu.losses import ABSENT
from kgtrain.kernels.cpu.rows import upcoming
from kgtrain.kernels.cpu.tile_math import fma
from kgtrain.kernels.cpu.tiles import load, prefetch, store, sum_lanes, zero

ANSWER, ANCHOR, FIRST_TARGET = range(3)  # columns of a support


@inline
def _place(ordered: Index | NarrowIndex, value: int) -> int:
    """The first at which it stands, or else -1."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low if low < len(ordered) and ordered[low] == value else -1


@kernel
def collate(
    rows: Index,
    anchors: Index,
    answers: Index,
    answer_offsets: Index,
    answer_ids: NarrowIndex,
    answer_probabilities: Vector,
    target_offsets: Index,
    target_ids: NarrowIndex,
    target_probabilities: Vector,
    ids: Out[IndexMatrix],
    probabilities: Out[Matrix],
    counted: Out[FlagMatrix],
) -> int:
    """Fill the supports from the queries' rows. Returns a triple that has no label there, or -1."""
    for i in range(len(rows)):
        start = answer_offsets[rows[i]]
        known = answer_ids[start : answer_offsets[rows[i] + 1]]
        place = _place(known, answers[i])
        if place < 0:
            return i
        for j in range(ids.shape[1]):
            ids[i, j], probabilities[i, j], counted[i, j] = answers[i], 0, j == ANSWER
        ids[i, ANCHOR], counted[i, ANCHOR] = anchors[i], _place(known, anchors[i]) < 0
        probabilities[i, ANSWER] = answer_probabilities[start + place]
        total, first = np.float64(probabilities[i, ANSWER]), target_offsets[rows[i]]
        for at in range(first, target_offsets[rows[i] + 1]):
            j = ANCHOR if target_ids[at] == anchors[i] else FIRST_TARGET + at - first
            ids[i, j], counted[i, j] = target_ids[at], True
            probabilities[i, j] = target_probabilities[at]
            total += target_probabilities[at]
        if total == 0:  # with no target, both parts of the loss are the cross-entropy
            probabilities[i, ANSWER] = total = np.float64(1)
        for j in range(ids.shape[1]):
            probabilities[i, j] /= total
    return -1


@inline
def _mask(ordered: Index, order: Index, entity: int, counted: Out[Flags]) -> None:
    at = _place(ordered, entity)
    while 0 <= at < len(ordered) and ordered[at] == entity:
        counted[order[at]], at = False, at + 1


@kernel
def mask_shared(
    rows: Index,
    answer_offsets: Index,
    answer_ids: NarrowIndex,
    support: IndexMatrix,
    ordered: Index,
    order: Index,
    sieve: Flags,
    counted: Out[FlagMatrix],
) -> None:
    """Leave each triple's support and known answers out of a chunk's candidates.

    `ordered` is those sorted, from the columns `order`. `sieve` marks the last bits of their ids.
    """
    bits = len(sieve) - 1
    for i in range(len(rows)):
        known = answer_ids[answer_offsets[rows[i]] : answer_offsets[rows[i] + 1]]
        for j in range(support.shape[1]):
            if sieve[support[i, j] & bits]:
                _mask(ordered, order, support[i, j], counted[i])
        if len(known) > 16 * len(ordered):  # a hub must not set the step's time
            for j in range(len(ordered)):
                counted[i, order[j]] &= _place(known, ordered[j]) < 0
        else:
            for j in range(len(known)):
                if sieve[known[j] & bits]:
                    _mask(ordered, order, known[j], counted[i])


@kernel
def keep(scores: Out[Matrix], counted: FlagMatrix) -> None:
    for i in range(len(scores)):
        for j in range(scores.shape[1]):
            if not counted[i, j]:
                scores[i, j] = ABSENT


@kernel
def forward(queries: Matrix, table: Matrix, owners: Index, ids: Index, scores: Out[Vector]) -> None:
    """The product of each pair: of query `owners[i]`, and row `ids[i]`."""
    for i in range(len(ids)):
        query, row, later = queries[owners[i]], table[ids[i]], table[upcoming(ids, i)]
        total = zero()
        for k in range(0, len(row), LANES):
            prefetch(later, k)
            total = fma(load(query, k), load(row, k), total)
        scores[i] = sum_lanes(total)


@kernel
def backward(
    queries: Matrix,
    table: Matrix,
    owners: Index,
    ids: Index,
    grads: Vector,
    d_queries: Out[Matrix],
    slots: Index,
    first: Flags,
    sums: Out[Matrix],
    squares: Out[Vector],
) -> None:
    """Add into the queries' gradients, and into a block's, as `rows.merge` does."""
    for i in range(len(ids)):
        query, d_query = queries[owners[i]], d_queries[owners[i]]
        row, total, grad, square = table[ids[i]], sums[slots[i]], grads[i], zero()
        later, later_total = table[upcoming(ids, i)], sums[upcoming(slots, i)]
        for k in range(0, len(row), LANES):
            prefetch(later, k)
            prefetch(later_total, k)
            g = load(query, k) * grad
            square = fma(g, g, square)
            store(total, k, g if first[i] else g + load(total, k))
            store(d_query, k, fma(load(row, k), grad, load(d_query, k)))
        squares[slots[i]] = sum_lanes(square) / len(row) + (0 if first[i] else squares[slots[i]])
