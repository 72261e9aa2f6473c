"""Laying out the messages between ranks, and packing rows into them.

A message is a flat array of four-byte words. In a bfloat16 row, word k pairs the k-th floats of the
row's two halves.
"""

from kgtrain.kernels.cpu.jit import LANES, Flags, Index, IndexMatrix, Matrix, Out, Vector, kernel
from kgtrain.kernels.cpu.rows import upcoming
from kgtrain.kernels.cpu.tile_math import first_of_pairs, pair_lanes, second_of_pairs
from kgtrain.kernels.cpu.tiles import load, prefetch, store


@kernel
def record_starts(
    counts: IndexMatrix, strides: Index, firsts: Index, bounds: Out[Index], starts: Out[Index]
) -> None:
    """A rank's part begins at `firsts[rank]`, and has `counts[rank, section]` records in turn.

    Those of section k start at `starts[bounds[k] : bounds[k + 1]]`, rank by rank.
    """
    bounds[0] = done = 0
    for section in range(len(strides)):
        for rank in range(len(firsts)):
            first = firsts[rank]
            for earlier in range(section):
                first += counts[rank, earlier] * strides[earlier]
            for record in range(counts[rank, section]):
                starts[done + record] = first + record * strides[section]
            done += counts[rank, section]
        bounds[section + 1] = done


@kernel
def pack(table: Matrix, ids: Index, bfloat16: bool, message: Out[Vector], starts: Index) -> None:
    width = table.shape[1]
    words = (width + 1) // 2 if bfloat16 else width
    for i in range(len(ids)):
        row, later = table[ids[i]], table[upcoming(ids, i)]
        low, high, out = row[:words], row[words:], message[starts[i] : starts[i] + words]
        for k in range(0, words, LANES):
            prefetch(later, k)
            if bfloat16:
                prefetch(later, words + k)
                store(out, k, pair_lanes(load(low, k), load(high, k)))
            else:
                store(out, k, load(low, k))


@kernel
def unpack(
    message: Vector, starts: Index, bfloat16: bool, table: Out[Matrix], ids: Index, first: Flags
) -> None:
    """Add each row to its place in the table, or put it there if it is the `first`."""
    width = table.shape[1]
    words = (width + 1) // 2 if bfloat16 else width
    for i in range(len(ids)):
        row, later, is_first = table[ids[i]], table[upcoming(ids, i)], first[i]
        low, high, sent = row[:words], row[words:], message[starts[i] : starts[i] + words]
        for k in range(0, words, LANES):
            prefetch(later, k)
            x = load(sent, k)
            if bfloat16:
                prefetch(later, words + k)
                x, y = first_of_pairs(x), second_of_pairs(x)
                store(high, k, y if is_first else y + load(high, k))
            store(low, k, x if is_first else x + load(low, k))
