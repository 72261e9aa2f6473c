"""Hashing strings, and numbering them in a hash table with linear probing.

Strings lie as Arrow has them: string i is `text[offsets[i] : offsets[i + 1]]`. A slot of the table
is 0 if it is free, and otherwise has a string's hash in its upper half and its id + 1 in the lower.
"""

from typing import Annotated, Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from kgtrain.kernels.cpu.jit import Index, NarrowIndex, Out, inline, kernel
from kgtrain.kernels.cpu.tiles import prefetch

Text = Annotated[NDArray[np.uint8], types.Array(types.uint8, 1, "C")]
Hashes = Annotated[NDArray[np.uint32], types.Array(types.uint32, 1, "C")]
Slots = Annotated[NDArray[np.uint64], types.Array(types.uint64, 1, "C")]

_AHEAD = 8  # strings between the stages of a look-up, each of which may miss the caches
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF, _LOWER, _ONES = np.uint64(32), np.uint64(2**32 - 1), np.uint64(2**64 - 1)


@intrinsic
def _eight_bytes(_: Any, text: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(text)(context, builder, values[0]).data
        word = context.get_value_type(types.uint64).as_pointer()
        return builder.load(builder.bitcast(builder.gep(data, [values[1]]), word), align=1)

    return types.uint64(text, types.intp), emit


@inline
def _word(text: Text, at: int, count: int) -> np.uint64:
    """The first eight of so many bytes, little-endian and padded with zeros."""
    if at + 8 <= len(text):
        return _eight_bytes(text, at) & (_ONES >> np.uint64(64 - 8 * min(count, 8)))
    word = np.uint64(0)
    for k in range(count):
        word |= np.uint64(text[at + k]) << np.uint64(8 * k)
    return word


@kernel
def hash_strings(offsets: Index, text: Text, hashes: Out[Hashes]) -> None:
    for i in range(len(hashes)):
        start, end = offsets[i], offsets[i + 1]
        state = np.uint64(end - start) * _ODD
        while start < end:
            state = (state ^ _word(text, start, end - start)) * _ODD
            state ^= state >> _HALF
            start += 8
        hashes[i] = state * _ODD >> _HALF


@inline
def _home(slots: Slots, hashed: Any) -> int:
    """It rises with the hash, so a table is copied into a larger one almost in order."""
    return np.int64(np.uint64(hashed) * np.uint64(len(slots)) >> _HALF)  # type: ignore[return-value]


@inline
def _probe(slots: Slots, hashed: Any, place: int) -> int:
    """The first slot from `place` on that is free, or has this hash."""
    place &= len(slots) - 1
    while slots[place] and slots[place] >> _HALF != hashed:
        place = (place + 1) & (len(slots) - 1)
    return place


@inline
def _id_in(slot: Any) -> int:
    """-1 for a free one."""
    return np.int64(slot & _LOWER) - 1  # type: ignore[return-value]


@inline
def _is_known(text: Text, start: int, size: int, offsets: Index, known: Text, k: int) -> bool:
    """Whether so many bytes from `start` on are known string k."""
    at = offsets[k]
    if offsets[k + 1] - at != size:
        return False
    difference = np.uint64(0)
    while size > 0:
        difference |= _word(text, start, size) ^ _word(known, at, size)
        start, at, size = start + 8, at + 8, size - 8
    return not difference


@kernel
def intern(
    offsets: Index,
    text: Text,
    hashes: Hashes,
    slots: Out[Slots],
    known_offsets: Out[Index],
    known_text: Out[Text],
    known: int,
    ids: Out[NarrowIndex],
) -> int:
    """Give each string its id among the `known` ones, which a new one joins. Returns their number.

    All must have room for every string to be new. The number of slots is a power of two.
    """
    last = len(ids) - 1
    for i in range(min(2 * _AHEAD, len(ids))):
        ids[i] = -1
    for i in range(len(ids)):
        # A slot leads to an offset, and that to the text. Meanwhile `ids` holds a guess, or -1.
        near, middle = min(i + _AHEAD, last), min(i + 2 * _AHEAD, last)
        prefetch(slots, _home(slots, hashes[min(i + 3 * _AHEAD, last)]))
        ids[middle] = _id_in(slots[_probe(slots, hashes[middle], _home(slots, hashes[middle]))])
        prefetch(known_offsets, ids[middle])
        prefetch(known_text, known_offsets[max(ids[near], 0)])
        prefetch(known_text, known_offsets[ids[near] + 1])

        start, size = offsets[i], offsets[i + 1] - offsets[i]
        if ids[i] >= 0 and _is_known(text, start, size, known_offsets, known_text, ids[i]):
            continue
        place = _probe(slots, hashes[i], _home(slots, hashes[i]))
        while slots[place]:
            if _is_known(text, start, size, known_offsets, known_text, _id_in(slots[place])):
                break
            place = _probe(slots, hashes[i], place + 1)
        if not slots[place]:
            at = known_offsets[known]
            for k in range(size):
                known_text[at + k] = text[start + k]
            known += 1
            known_offsets[known] = at + size
            slots[place] = np.uint64(hashes[i]) << _HALF | np.uint64(known)
        ids[i] = _id_in(slots[place])
    return known


@kernel
def rehash(old: Slots, slots: Out[Slots]) -> None:
    """Into a table that is empty."""
    for i in range(len(old)):
        if old[i]:
            place = _home(slots, old[i] >> _HALF)
            while slots[place]:
                place = (place + 1) & (len(slots) - 1)
            slots[place] = old[i]
