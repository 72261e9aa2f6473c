"""A hash table that numbers names as they first appear, and lasts from one block to the next."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kgtrain.core.errors import require
from kgtrain.data.graph import MOST_IDS, Names
from kgtrain.data.strings import GrowingStrings, layout_of
from kgtrain.kernels.cpu.names import hash_strings, intern, rehash


class NameTable:
    def __init__(self, names: Names) -> None:
        self._slots, self._known = np.zeros(1, np.uint64), GrowingStrings()
        self.encode(names)

    @property
    def names(self) -> Names:
        return self._known.strings

    def encode(self, fields: pa.Array) -> NDArray[np.int32]:
        offsets, text = layout_of(fields)
        offsets = offsets.astype(np.int64, copy=False)
        self._reserve(len(fields), len(text))
        hashes, ids = np.empty(len(fields), np.uint32), np.empty(len(fields), np.int32)
        hash_strings(offsets, text, hashes)
        known = self._known
        table = self._slots, known.offsets, known.text, known.count
        known.count = intern(offsets, text, hashes, *table, ids)
        require(known.count <= MOST_IDS, f"the data has more than {MOST_IDS:,} names of one kind")
        return ids

    def _reserve(self, names: int, size: int) -> None:
        """Make room for so many more names, of so many bytes in all."""
        self._known.reserve(names, size)
        # Probes get long in a table that is over two thirds full.
        if (least := 3 * (self._known.count + names) // 2) >= len(self._slots):
            old, self._slots = self._slots, np.zeros(1 << least.bit_length(), np.uint64)
            rehash(old, self._slots)
