"""`Runs.of` and `Layout.pack` for ids on the host, where PyTorch's sort is slow."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from kgtrain.core.arrays import Ids
from kgtrain.kernels.cpu.jit import Index, IndexMatrix, Out, kernel
from kgtrain.kernels.cuda.updates import Layout


def stable_order(keys: Ids) -> Ids:
    """Along the last axis. NumPy's quickest sort is not stable, so each key gets its position."""
    bits = keys.shape[-1].bit_length()
    if int(max(keys.max(initial=0), -keys.min(initial=0))).bit_length() + bits > 62:
        return np.argsort(keys, kind="stable")
    both = keys << bits
    both |= np.arange(keys.shape[-1])
    both.sort()
    both &= (1 << bits) - 1
    return both


@kernel
def place_copies(
    keys: Index, order: Index, kept: int, first: int, places: Out[Index], copied: Out[Index]
) -> int:
    """A negative key counts back from the end of the `kept` rows. The others get places from
    `first` on, and are listed in `copied`, once each. Returns their number.
    """
    count, last = 0, -1
    for occurrence in order:
        key = keys[occurrence]
        if key < 0:
            places[occurrence] = kept + key
        else:
            copied[count - (key == last)] = key
            count += key != last
            places[occurrence], last = first + count - 1, key
    return count


@kernel
def list_runs(ids: Index, order: Index, start: int, stop: int, out: Out[Index]) -> int:
    """Of `ids[start:stop]`, given the `order` of all. `out` gets the three parts of `Runs`.

    Returns the number of distinct ids.
    """
    size = stop - start
    capacity = (len(out) - size - 1) // 2
    starts, found = out[size : size + capacity + 1], out[size + capacity + 1 :]
    at, count, last = 0, 0, -1
    for occurrence in order:
        if start <= occurrence < stop:
            if ids[occurrence] != last:
                starts[count], found[count] = at, ids[occurrence]
                count, last = count + 1, ids[occurrence]
            out[at] = occurrence - start
            at += 1
    for slot in range(count, capacity):
        starts[slot], found[slot] = size, -1
    starts[capacity] = size
    return count


@kernel
def transpose_blocks(
    values: Index, sizes: IndexMatrix, out: Out[Index], starts: Out[Index]
) -> None:
    """Blocks of these sizes lie row by row, and go column by column. `starts` is scratch space."""
    at = 0
    for column in range(sizes.shape[1]):
        starts[column] = at
        for row in range(sizes.shape[0]):
            at += sizes[row, column]
    at = 0
    for row in range(sizes.shape[0]):
        for column in range(sizes.shape[1]):
            source, target = values[at:], out[starts[column] :]
            for k in range(sizes[row, column]):
                target[k] = source[k]
            at += sizes[row, column]
            starts[column] += sizes[row, column]


def pack(
    layout: Layout, ids: Mapping[str, Ids], orders: Mapping[str, Ids]
) -> tuple[Ids, list[Ids]]:
    """The words of a step whose ids have these `stable_order`s, and each update's distinct ids."""
    bounds = [0, *accumulate(layout.sizes)]
    words, distinct, tables = np.empty(bounds[-1], np.int64), [], len(layout.reads)
    np.concatenate([ids[name] for name in layout.reads], out=words[: bounds[tables]])
    for number, update in enumerate(layout.updates):
        first, _, of_ids, last = bounds[tables + 3 * number :][:4]
        name, span = update.table, update.span
        count = list_runs(ids[name], orders[name], span.start, span.stop, words[first:last])
        distinct.append(words[of_ids : of_ids + count])
    return words, distinct
