"""Arrays that may not fit in memory: read a block at a time, and built up in a temporary file."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.arrays import Triples
from kgtrain.errors import KgtrainError
from kgtrain.system import IS_WINDOWS

ROWS_AT_ONCE = 1 << 18
_MOST_IN_MEMORY = 1 << 22  # triples


def blocks_of(array: Any, rows: int = ROWS_AT_ONCE) -> Iterator[Any]:
    """Slices in order. Of a mapped file, only the current one stays resident."""
    mapping = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    for start in range(0, len(array), rows):
        yield array[start : start + rows]
        if isinstance(mapping, mmap.mmap) and not (array.flags.writeable or IS_WINDOWS):
            mapping.madvise(mmap.MADV_DONTNEED)


def mapped(path: Path, is_raw: bool = False) -> Any:
    """A .npy file's array, or any file's bytes, read-only.

    Windows could neither replace nor remove a mapped file, so there it is read.
    """
    array = np.memmap(path, mode="r") if is_raw else np.lib.format.open_memmap(path, mode="r")
    return np.array(array) if IS_WINDOWS else array


def joined(blocks: Iterable[Triples]) -> Triples:
    """Blocks of triples as one array. A large one is read-only, and maps a nameless file."""
    first, blocks, count = [np.empty((0, 3), np.int32)], iter(blocks), 0
    for block in blocks:
        first.append(block)
        if (count := count + len(block)) > _MOST_IN_MEMORY:
            break
    else:
        return np.concatenate(first)
    with tempfile.TemporaryFile() as file:
        for block in chain(first, blocks):
            try:
                file.write(np.ascontiguousarray(block, np.int32).data)
                file.flush()
            except OSError as error:
                raise KgtrainError(
                    f"cannot keep the triples in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room for 12 bytes a triple"
                ) from error
        return np.asarray(np.memmap(file, dtype=np.int32, mode="r")).reshape(-1, 3)
