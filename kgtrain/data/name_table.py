"""A hash table that numbers names as they first appear, and lasts from one block to the next."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kgtrain.core.errors import require
from kgtrain.data.graph import MOST_IDS, Names
from kgtrain.data.strings import layout_of, strings_of
from kgtrain.kernels.cpu.names import hash_strings, intern, rehash


class NameTable:
    def __init__(self, names: Names) -> None:
        self._count = 0
        self._slots = np.zeros(1, np.uint64)
        self._offsets, self._text = np.zeros(1, np.int64), np.empty(0, np.uint8)
        self.encode(names)

    @property
    def names(self) -> Names:
        """They are not copied, and later names leave them as they are."""
        return strings_of(self._offsets[: self._count + 1], self._text)

    def encode(self, fields: pa.Array) -> NDArray[np.int32]:
        offsets, text = layout_of(fields)
        offsets = offsets.astype(np.int64, copy=False)
        self._reserve(len(fields), len(text))
        hashes, ids = np.empty(len(fields), np.uint32), np.empty(len(fields), np.int32)
        hash_strings(offsets, text, hashes)
        table = self._slots, self._offsets, self._text, self._count
        self._count = intern(offsets, text, hashes, *table, ids)
        require(self._count <= MOST_IDS, f"the data has more than {MOST_IDS:,} names of one kind")
        return ids

    def _reserve(self, names: int, size: int) -> None:
        """Make room for so many more names, of so many bytes in all."""
        self._text = _with_room(self._text, int(self._offsets[self._count]), size)
        self._offsets = _with_room(self._offsets, self._count + 1, names)
        # Probes get long in a table that is over two thirds full.
        if (least := 3 * (self._count + names) // 2) >= len(self._slots):
            old, self._slots = self._slots, np.zeros(1 << least.bit_length(), np.uint64)
            rehash(old, self._slots)


def _with_room(array: np.ndarray, used: int, more: int) -> np.ndarray:
    if used + more <= len(array):
        return array
    larger = np.empty(2 * (used + more), array.dtype)  # whose pages cost nothing until written
    larger[:used] = array[:used]
    return larger
