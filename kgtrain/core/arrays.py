"""Array types and helpers, arrays that may not fit in memory, and arrays that workers share."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kgtrain.core.errors import KgtrainError
from kgtrain.core.system import IS_WINDOWS, Handed, allocate

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
# (n, 3): head, relation, tail. Half the size of Ids, as edges can outweigh the tables.
Triples = NDArray[np.int32]
# The end of a triple that is asked for: its *answer*. The other end is its *anchor*.
Side = Literal["tail", "head"]
SIDES: tuple[Side, Side] = ("tail", "head")
OTHER_SIDE: dict[Side, Side] = {"tail": "head", "head": "tail"}
ANCHOR_COLUMN: dict[Side, int] = {"tail": 0, "head": 2}
ANSWER_COLUMN: dict[Side, int] = {"tail": 2, "head": 0}
SIDE_OF = {column: side for side, column in ANSWER_COLUMN.items()}
RELATION_COLUMN = 1
NO_IDS: Ids = np.empty(0, np.int64)
NO_TRIPLES: Triples = np.empty((0, 3), np.int32)
ROWS_AT_ONCE = 1 << 18
_MOST_IN_MEMORY = 1 << 22  # triples
_MOST_BYTES_IN_MEMORY = 1 << 28  # of a scratch array


class Readable(Protocol):
    """An array, or a stand-in for one that lies elsewhere, to be read by slices."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


class Sliced(Readable, Protocol):
    """One to be written by slices too."""

    def __setitem__(self, rows: slice, values: Any, /) -> None: ...


class Rows(NamedTuple):
    """Some rows of a table, in place: row i is `table[ids[i]]`."""

    table: Floats
    ids: Ids

    def part(self, positions: slice | Ids) -> "Rows":
        return Rows(self.table, self.ids[positions])


def answered(queries: Triples, column: int, answers: ArrayLike) -> Triples:
    triples = queries.copy()
    triples[:, column] = answers
    return triples


def runs(values: Ids) -> Ids:
    """The bounds of each run of equal values: run k is `values[bounds[k] : bounds[k + 1]]`."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.concatenate([[0], changes, [len(values)]])


def spans(starts: Ids, counts: Ids) -> tuple[Ids, Ids]:
    """Every (k, place) with the place among the `counts[k]` from `starts[k]` on."""
    places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.repeat(np.arange(len(starts)), counts), places


def matches(ordered: Ids, values: Ids) -> tuple[Ids, Ids]:
    """Every (k, place) at which a sorted array has `values[k]`."""
    starts = np.searchsorted(ordered, values)
    return spans(starts, np.searchsorted(ordered, values, "right") - starts)


def scrambled(values: np.ndarray) -> np.ndarray:
    """A hash of each uint64: SplitMix64's. Checkpoints rely on its staying the same."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def find(ordered: Ids, values: Ids) -> tuple[Ids, np.ndarray]:
    """The place of each value in a sorted array, and whether it is there."""
    if not len(ordered):
        return np.zeros(np.shape(values), np.int64), np.zeros(np.shape(values), np.bool_)
    places = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return places, ordered[places] == values


def best(scores: np.ndarray, count: int) -> Ids:
    """The places of the highest, from the highest down, but for those at minus infinity."""
    rest = scores[scores > -np.inf]  # a partition is very slow where most values are equal
    floor = np.partition(rest, -count)[-count] if count < len(rest) else -np.inf
    places = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def first_true(mask: ArrayLike) -> int | None:
    places = np.flatnonzero(np.asarray(mask))
    return int(places[0]) if len(places) else None


def file_of(array: np.ndarray) -> Path | None:
    """The named file that it maps, or that it is a part of."""
    base: Any = array
    while isinstance(base, np.ndarray) and not getattr(base, "filename", None):
        base = base.base
    return Path(base.filename) if isinstance(base, np.memmap) and base.filename else None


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
    first, blocks, count = [NO_TRIPLES], iter(blocks), 0
    for block in blocks:
        first.append(block)
        if (count := count + len(block)) > _MOST_IN_MEMORY:
            break
    else:
        return np.concatenate(first)
    with tempfile.TemporaryFile() as file:
        for block in chain(first, blocks):
            with _keeping("the triples", "12 bytes a triple"):
                file.write(np.ascontiguousarray(block, np.int32).data)
                file.flush()
        return np.asarray(np.memmap(file, dtype=np.int32, mode="r")).reshape(-1, 3)


def scratch_array(count: int, dtype: np.dtype[Any], what: str) -> np.ndarray:
    """To fill. A very large one maps a nameless file, so that the system can page it out."""
    if (size := count * dtype.itemsize) <= _MOST_BYTES_IN_MEMORY:
        return np.empty(count, dtype)  # whose pages cost nothing until written
    with _keeping(what, f"{size:,} bytes more"), tempfile.TemporaryFile() as file:
        allocate(file.fileno(), size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=count))


@contextmanager
def _keeping(what: str, room: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KgtrainError(
            f"cannot keep {what} in {tempfile.gettempdir()}: {error.strerror}; "
            f"set TMPDIR to a folder with room for {room}"
        ) from error


class SharedArray:
    """An array in a nameless file. Given to a starting process, it is mapped there, not copied.

    Having no name, it leaves nothing behind when a job is killed. Nor does it lie in /dev/shm,
    whose size a container may limit.
    """

    def __init__(
        self,
        descriptor: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        header: int | None = None,
        is_private: bool = False,
    ) -> None:
        """A file with a `header`, of so many bytes, is on disk, and is only read."""
        self._descriptor, self._header = descriptor, header
        weakref.finalize(self, os.close, descriptor)
        access = mmap.ACCESS_WRITE if header is None else mmap.ACCESS_READ
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY if is_private else access)
        self.array: NDArray[Any] = np.ndarray(shape, dtype, mapping, header or 0)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """It stays as it is if the file is then replaced, which on Windows takes a copy."""
        array = np.lib.format.open_memmap(path, mode="r")
        if IS_WINDOWS or not array.flags.c_contiguous:
            return cls.copy_of(array)
        return cls(os.open(path, os.O_RDONLY), array.shape, array.dtype, array.offset)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("kgtrain")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, max(1, math.prod(shape) * np.dtype(dtype).itemsize))
        return cls(descriptor, shape, dtype)

    @classmethod
    def copy_of(cls, values: NDArray[Any]) -> Self:
        shared = cls.zeros(values.shape, values.dtype)
        shared.array[...] = values
        return shared

    @classmethod
    def on_disk(cls, values: NDArray[Any], folder: Path) -> Self:
        """A read-only copy of a vector or of a few long rows. The system may page it out."""
        with tempfile.TemporaryFile(dir=folder) as file:
            for block in chain.from_iterable(map(blocks_of, np.atleast_2d(values))):
                file.write(np.ascontiguousarray(block).data)
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            return cls(os.dup(file.fileno()), values.shape, values.dtype, header=0)

    def private(self) -> Self:
        """A copy that costs only the pages written to it. The original must stand still."""
        shape, dtype = self.array.shape, self.array.dtype
        return type(self)(os.dup(self._descriptor), shape, dtype, self._header, is_private=True)

    def __reduce__(self) -> tuple[Any, ...]:
        handle = Handed(self._descriptor)
        return _attach, (handle, self.array.shape, self.array.dtype, self._header)


def _attach(
    handle: Handed, shape: tuple[int, ...], dtype: DTypeLike, header: int | None
) -> SharedArray:
    return SharedArray(handle.descriptor(), shape, dtype, header)
