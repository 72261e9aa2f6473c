"""Reading rows from tables, merging their gradients, and updating them."""

from typing import NamedTuple

import numpy as np

from kgtrain.kernels.cpu.jit import LANES, Flags, Index, Matrix, Out, Vector, inline, kernel
from kgtrain.kernels.cpu.tile_math import (
    fma,
    sqrt,
    times_sign,
)
from kgtrain.kernels.cpu.tiles import Tile, load, prefetch, store, sum_lanes, zero

_GOLDEN = 2654435761  # spreads consecutive ids over a hash table


class Penalty(NamedTuple):
    """coefficient * sum(|x| ** norm) on each occurrence of a row."""

    coefficient: float = 0.0
    norm: int = 0
    once: bool = False  # only on its first occurrence in the block
    is_complex: bool = False  # x is the modulus of the row's halves, and the norm is 3


NO_PENALTY = Penalty()

_LONG_ROW = 1 << 17  # floats


@inline
def upcoming(ids: Index, i: int) -> int:
    """The row to prefetch while working on `ids[i]`. The CPU cannot foresee a random one."""
    return int(ids[min(i + 2, len(ids) - 1)])


@kernel
def gather(table: Matrix, ids: Index, out: Out[Matrix]) -> None:
    for i in range(len(ids)):
        row, later = table[ids[i]], table[upcoming(ids, i)]
        for k in range(0, len(row), LANES):
            prefetch(later, k)
            store(out[i], k, load(row, k))


@kernel
def accumulate(values: Matrix, out: Out[Matrix], add: bool) -> None:
    """out = values, or `+=`. NumPy takes padded rows several times more slowly."""
    for i in range(len(values)):
        for k in range(0, values.shape[1], LANES):
            store(out[i], k, load(values[i], k) + (load(out[i], k) if add else zero()))


@inline
def bucket_of(number: int, buckets: int) -> int:
    """In a hash table whose length is a power of two."""
    return (number * _GOLDEN >> 7) & (buckets - 1)


@kernel
def claim_slots(
    ids: Index,
    buckets: Out[Index],
    distinct: Out[Index],
    count: Out[Index],
    claimed: Out[Flags],
    slots: Out[Index],
    first: Out[Flags],
) -> None:
    """Find each id's place in `distinct[: count[0]]`, appending new ones.

    `buckets` is an open hash table of places, -1 where empty, whose length is a power of two. It
    grows with the batch, where a direct index would grow with the table.
    """
    for i in range(len(ids)):
        bucket = bucket_of(ids[i], len(buckets))
        while buckets[bucket] >= 0 and distinct[buckets[bucket]] != ids[i]:
            bucket = (bucket + 1) & (len(buckets) - 1)
        if buckets[bucket] < 0:
            buckets[bucket], distinct[count[0]], claimed[count[0]] = count[0], ids[i], False
            count[0] += 1
        slot = buckets[bucket]
        slots[i], first[i], claimed[slot] = slot, not claimed[slot], True


@inline
def penalty_gradient(x: Tile, norm: int) -> Tile:
    """sign(x) |x| ** (norm - 1). Times x, it is the penalty |x| ** norm."""
    if norm == 3:
        return x * abs(x)
    grad = times_sign(1.0, x)
    for _ in range(norm - 1):
        grad *= abs(x)
    return grad


@kernel
def merge(
    gradients: Matrix,
    table: Matrix,
    ids: Index,
    coefficient: float,
    norm: int,
    once: bool,
    is_complex: bool,
    slots: Index,
    first: Flags,
    sums: Out[Matrix],
    squares: Out[Vector],
) -> float:
    """Add each occurrence's gradient, with its penalty's, into its slot. Returns the penalty.

    `squares` sums mean(g ** 2) over occurrences. With `once`, only the first is penalised.
    With `is_complex`, the penalty is on the cubed moduli of a row's halves.
    """
    width, penalty = gradients.shape[1], zero()
    length = width // 2 if is_complex else width
    for i in range(len(ids)):
        is_first, later, later_total = first[i], table[upcoming(ids, i)], sums[upcoming(slots, i)]
        penalised = coefficient > 0 and (is_first or not once)
        square = zero()
        for start in range(0, width, length):
            stop = start + length
            gradient, total = gradients[i, start:stop], sums[slots[i], start:stop]
            row, partner = table[ids[i], start:stop], table[ids[i], width - stop : width - start]
            for k in range(0, length, LANES):
                prefetch(later_total, start + k)
                g = load(gradient, k)
                if penalised:
                    prefetch(later, start + k)
                    x = load(row, k)
                    if is_complex:
                        grad = x * sqrt(fma(x, x, load(partner, k) * load(partner, k)))
                    else:
                        grad = penalty_gradient(x, norm)
                    penalty = fma(grad, x, penalty)
                    g = fma(grad, coefficient * norm, g)
                square = fma(g, g, square)
                store(total, k, g if is_first else g + load(total, k))
        squares[slots[i]] = sum_lanes(square) / width + (0 if is_first else squares[slots[i]])
    return coefficient * sum_lanes(penalty)


@kernel
def row_adagrad(
    table: Out[Matrix],
    state: Out[Vector],
    frozen: Flags,
    ids: Index,
    sums: Matrix,
    squares: Vector,
    once: bool,
    damping: float,
    lr: float,
) -> None:
    """Row-wise Adagrad. With `once`, a row's summed gradient counts as its only occurrence.

    What a row's occurrences have in common, other workers' concurrent steps have too. So that
    part counts `damping` times in this step's rate, but is not accumulated.
    """
    width = table.shape[1]
    for i in range(len(ids)):
        if len(frozen) and frozen[ids[i]]:
            continue
        row, gradient, later = table[ids[i]], sums[i], table[upcoming(ids, i)]
        mean_square, common = squares[i], np.float32(0)
        if once or damping:
            square = zero()
            for k in range(0, width, LANES):
                square = fma(load(gradient, k), load(gradient, k), square)
            whole = sum_lanes(square) / np.float32(width)
            mean_square = whole if once else mean_square
            common = np.float32(damping) * max(whole - mean_square, np.float32(0))
        # The rate comes from this worker's own sum, not from a second read of the shared one: a
        # racing write may lose an increment, but can never leave a step unbounded.
        accumulated = state[ids[i]] + mean_square
        state[ids[i]] = accumulated
        rate = -lr / (np.sqrt(accumulated + common) + np.float32(1e-10))
        if width < _LONG_ROW:
            for k in range(0, width, LANES):
                prefetch(later, k)
                store(row, k, fma(load(gradient, k), rate, load(row, k)))
        else:  # the cache has only the end of a matrix that was just worked on
            for k in range((width - 1) // LANES * LANES, -1, -LANES):
                prefetch(later, k)
                store(row, k, fma(load(gradient, k), rate, load(row, k)))


@kernel
def adagrad(
    table: Out[Matrix], state: Out[Matrix], frozen: Flags, ids: Index, sums: Matrix, lr: float
) -> None:
    """Adagrad with a sum of squares for each coordinate."""
    for i in range(len(ids)):
        if len(frozen) and frozen[ids[i]]:
            continue
        row, squares, gradient = table[ids[i]], state[ids[i]], sums[i]
        later, later_squares = table[upcoming(ids, i)], state[upcoming(ids, i)]
        for k in range(0, len(row), LANES):
            prefetch(later, k)
            prefetch(later_squares, k)
            g = load(gradient, k)
            accumulated = fma(g, g, load(squares, k))
            store(squares, k, accumulated)
            store(row, k, fma(g / (sqrt(accumulated) + 1e-10), -lr, load(row, k)))


@kernel
def scale(values: Out[Matrix], factor: float) -> float:
    """Multiply in place. Returns the sum of the squares of what was there."""
    total = 0.0
    for i in range(len(values)):
        square = zero()
        for k in range(0, values.shape[1], LANES):
            x = load(values[i], k)
            square = fma(x, x, square)
            store(values[i], k, x * factor)
        total += sum_lanes(square)
    return total
