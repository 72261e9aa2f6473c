"""Rows into and out of a message, as they are or *halved*, to bfloat16.

A message is a flat array of four-byte words. In a halved row, word k pairs the k-th floats of the
row's two halves.
"""

from kgtrain.kernels.cpu import LANES
from kgtrain.kernels.jit import Index, Mask, Matrix, OutMatrix, OutVector, Vector, kernel
from kgtrain.kernels.rows import upcoming
from kgtrain.kernels.tile_math import first_of_pairs, pair_lanes, second_of_pairs
from kgtrain.kernels.tiles import load, prefetch, store


@kernel
def pack(table: Matrix, ids: Index, halved: bool, message: OutVector, starts: Index) -> None:
    width = table.shape[1]
    words = (width + 1) // 2 if halved else width
    for i in range(len(ids)):
        row, later = table[ids[i]], table[upcoming(ids, i)]
        low, high, out = row[:words], row[words:], message[starts[i] : starts[i] + words]
        for k in range(0, words, LANES):
            prefetch(later, k)
            if halved:
                prefetch(later, words + k)
                store(out, k, pair_lanes(load(low, k), load(high, k)))
            else:
                store(out, k, load(low, k))


@kernel
def unpack(
    message: Vector, starts: Index, halved: bool, table: OutMatrix, ids: Index, first: Mask
) -> None:
    """Add each row to its place in the table, or put it there if it is the `first`."""
    width = table.shape[1]
    words = (width + 1) // 2 if halved else width
    for i in range(len(ids)):
        row, later, is_first = table[ids[i]], table[upcoming(ids, i)], first[i]
        low, high, sent = row[:words], row[words:], message[starts[i] : starts[i] + words]
        for k in range(0, words, LANES):
            prefetch(later, k)
            x = load(sent, k)
            if halved:
                prefetch(later, words + k)
                x, y = first_of_pairs(x), second_of_pairs(x)
                store(high, k, y if is_first else y + load(high, k))
            store(low, k, x if is_first else x + load(low, k))
