"""An entity table on disk, with a buffer in memory for the blocks that are being trained."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from kgtrain.config.buffer import BufferLayout
from kgtrain.config.spec import ENTITIES
from kgtrain.core import files
from kgtrain.core.arrays import Floats, Ids, Rows, SharedArray, runs
from kgtrain.core.system import Handed, allocate
from kgtrain.distributed.group import Group
from kgtrain.storage.tables import (
    AsyncStore,
    EmbeddingTable,
    GradientSpecs,
    IsFrozen,
    LocalStore,
    Needs,
    SharedTables,
    Specs,
    Tables,
    randomise,
)

if TYPE_CHECKING:
    from kgtrain.storage.device import DevicePlan, DeviceStore

_PAGE, _LEAST_DIRECT = 4096, 1 << 17  # bytes. For fewer, the wait costs more than a copy.
_FLOATS_AT_ONCE = 1 << 22
_ABSENT = -1


class DiskArray:
    """Rows in a nameless file, which a killed run cannot leave behind. Workers share the file."""

    def __init__(
        self, descriptor: int, shape: tuple[int, ...], dtype: DTypeLike, folder: Path
    ) -> None:
        self._descriptor, self._folder = descriptor, folder
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: DTypeLike, folder: Path) -> Self:
        """Its room is taken now, where the system can, so that a write does not lack it later."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with files.writing(folder), tempfile.TemporaryFile(dir=folder) as file:
            allocate(file.fileno(), size)
            return cls(os.dup(file.fileno()), shape, dtype, folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (Handed(self._descriptor), self.shape, self.dtype, self._folder)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Ids) -> Any:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            self.read(start, out := np.empty((stop - start, *self.shape[1:]), self.dtype))
            return out
        ids = np.asarray(rows, np.int64).ravel()
        out = np.empty((len(ids), *self.shape[1:]), self.dtype)
        bounds = runs(ids - np.arange(len(ids))).tolist() if len(ids) else []
        parts = [(int(ids[start]), out[start:stop]) for start, stop in pairwise(bounds)]
        if len(parts) > 1 and hasattr(os, "posix_fadvise"):  # the disk then seeks them all at once
            for start, part in parts:
                offset = start * self._row_bytes
                os.posix_fadvise(self._descriptor, offset, part.nbytes, os.POSIX_FADV_WILLNEED)
        for start, part in parts:
            self.read(start, part)
        return out.reshape(np.shape(rows) + self.shape[1:])

    def __setitem__(self, rows: slice, values: Any) -> None:
        self.write(rows.indices(len(self))[0], np.ascontiguousarray(values, self.dtype))

    def read(self, start: int, out: np.ndarray) -> None:
        """Fill a contiguous array, from that row on."""
        try:
            self._move(os.preadv, start, out)
        except OSError:
            with files.reading(f"the run's temporary file in {self._folder}"):
                raise

    def write(self, start: int, rows: np.ndarray) -> None:
        with files.writing(self._folder):
            self._move(os.pwritev, start, rows)

    def mapped(self) -> Any:
        with open(self._descriptor, "r+b", closefd=False) as file:
            return np.asarray(np.memmap(file, self.dtype, "r+", shape=self.shape))

    def _move(self, call: Callable[..., int], start: int, rows: np.ndarray) -> None:
        offset, left = int(start) * self._row_bytes, rows.reshape(-1, copy=False).view(np.uint8)
        while len(left):
            is_large = len(left) >= _LEAST_DIRECT
            is_direct = is_large and not (offset | len(left) | left.ctypes.data) % _PAGE
            if not (count := call(self._direct if is_direct else self._descriptor, [left], offset)):
                raise OSError("it is cut short")
            offset, left = offset + count, left[count:]

    @cached_property
    def _direct(self) -> int:
        """A descriptor that passes the page cache by, which would take a copy and memory."""
        with suppress(AttributeError, OSError):  # it takes Linux, and most but not all file systems
            direct = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDWR | os.O_DIRECT)
            weakref.finalize(self, os.close, direct)
            return direct
        return self._descriptor


def _attach(handle: Handed, shape: tuple[int, ...], dtype: DTypeLike, folder: Path) -> DiskArray:
    return DiskArray(handle.descriptor(), shape, dtype, folder)


@dataclass(frozen=True)
class _PagedTable:
    """The entity table, and its buffer. That is made of *frames*, each of which holds a block."""

    layout: BufferLayout
    values: DiskArray
    state: DiskArray
    buffer: EmbeddingTable
    is_frozen: IsFrozen | None

    def load(self, block: int, frame: int) -> None:
        start, rows = self._place(block, frame)
        self.values.read(start, self.buffer.values.array[rows])
        self.state.read(start, self.buffer.state.array[rows])
        if self.is_frozen:
            ids = np.arange(start, start + rows.stop - rows.start)
            self.buffer.frozen.array[rows] = self.is_frozen(ENTITIES, ids)

    def save(self, block: int, frame: int) -> None:
        start, rows = self._place(block, frame)
        self.values.write(start, self.buffer.values.array[rows])
        self.state.write(start, self.buffer.state.array[rows])

    def _place(self, block: int, frame: int) -> tuple[int, slice]:
        """The block's first row on disk, and its rows in the buffer."""
        size = self.layout.block_rows
        count = min(size, self.layout.entities - block * size)
        return block * size, slice(frame * size, frame * size + count)


class BufferedStore(LocalStore):
    """It pulls only the entities that it was told to `hold`.

    All workers share the buffer, keep the same account of it, and move a part of the blocks each.
    """

    def __init__(
        self, tables: Mapping[str, EmbeddingTable], blocks: GradientSpecs, paged: _PagedTable
    ) -> None:
        super().__init__({**tables, ENTITIES: paged.buffer}, blocks)
        layout, self._paged, self._group = paged.layout, paged, Group()
        self._block_in = np.full(layout.buffer_blocks, _ABSENT)  # each frame
        self._is_held, self._is_dirty = np.zeros((2, layout.buffer_blocks), bool)
        self._shifts = np.zeros(layout.blocks, np.int64)  # from a block's ids to rows of the buffer
        self._mover = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-disk")
        self._moving: Future[None] | None = None

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        self._is_dirty |= self._is_held
        if (ids := needs.get(ENTITIES)) is None:
            return super().pull(needs)
        places = ids + self._shifts[ids // self._paged.layout.block_rows]
        assert places.min() >= 0, "kernels index the buffer unchecked"
        return super().pull({**needs, ENTITIES: places})

    def hold(self, blocks: Ids, upcoming: Ids, group: Group) -> None:
        """Bring these in, and begin to fetch the `upcoming` ones that fit. All workers call it."""
        self._group, layout = group, self._paged.layout
        self._stand_still()
        if not np.isin(blocks, self._block_in).all():
            self._move(*self._replace(blocks, blocks))
            group.barrier()
        self._is_held = np.isin(self._block_in, blocks)
        frames = np.flatnonzero(self._is_held)
        self._shifts.fill(-layout.entities)
        self._shifts[self._block_in[frames]] = (frames - self._block_in[frames]) * layout.block_rows
        moves = self._replace(upcoming, np.union1d(blocks, upcoming))
        self._moving = self._mover.submit(self._move, *moves)

    def publish(self) -> None:
        self._stand_still()
        frames = np.flatnonzero(self._is_dirty)
        self._is_dirty[:] = False
        self._move(frames, self._block_in[frames], np.full(len(frames), _ABSENT))

    def _stand_still(self) -> None:
        """Wait until no worker updates a row or moves a block."""
        self.flush()
        if self._moving:
            self._moving.result()
        self._group.barrier()

    def _replace(self, wanted: Ids, spared: Ids) -> tuple[Ids, Ids, Ids]:
        """Enter those that are missing in the account. Returns the arguments of their `_move`."""
        missing = wanted[~np.isin(wanted, self._block_in)]
        frames = np.flatnonzero(~np.isin(self._block_in, spared))[: len(missing)]
        evicted = np.where(self._is_dirty[frames], self._block_in[frames], _ABSENT)
        self._block_in[frames], self._is_dirty[frames] = missing[: len(frames)], False
        return frames, evicted, missing[: len(frames)]

    def _move(self, frames: Ids, evicted: Ids, loaded: Ids) -> None:
        """This worker's share of the frames."""
        group, moves = self._group, np.stack([frames, evicted, loaded], axis=1)
        for frame, old, new in moves[group.rank :: group.size].tolist():
            if old != _ABSENT:
                self._paged.save(old, frame)
            if new != _ABSENT:
                self._paged.load(new, frame)
            group.heartbeat.beat()


class _AsyncBufferedStore(BufferedStore, AsyncStore):
    pass


class DiskTables(Tables):
    """The entities are on disk, and up to date there once the stores have published."""

    def __init__(
        self,
        specs: Specs,
        row_wise: bool,
        seed: int,
        is_frozen: IsFrozen | None,
        layout: BufferLayout,
        folder: Path,
    ) -> None:
        self.specs, self._seed, spec = specs, seed, specs[ENTITIES]
        others = {name: each for name, each in specs.items() if name != ENTITIES}
        self._shared = SharedTables(others, row_wise, seed, is_frozen)
        rows = layout.buffer_blocks * layout.block_rows
        buffer = EmbeddingTable.zeros(replace(spec, rows=rows), row_wise)
        if is_frozen:
            buffer = replace(buffer, frozen=SharedArray.zeros((rows,), np.bool_))
        values, state = (
            DiskArray.zeros((spec.rows, *each.array.shape[1:]), np.float32, folder)
            for each in (buffer.values, buffer.state)
        )
        self._paged = _PagedTable(layout, values, state, buffer, is_frozen)

    @property
    def values(self) -> dict[str, Any]:
        return {ENTITIES: self._paged.values, **self._shared.values}

    @property
    def states(self) -> dict[str, Any]:
        return {ENTITIES: self._paged.state, **self._shared.states}

    def randomise(self) -> None:
        """To the values that tables in memory get."""
        for number, (name, spec) in enumerate(self.specs.items()):
            size = 2 * -(-_FLOATS_AT_ONCE // (2 * spec.width))
            for start in range(0, spec.rows, size):
                rows = np.empty((min(size, spec.rows - start), spec.width), np.float32)
                randomise(rows, spec, self._seed, number, first=start)
                self.values[name][start : start + len(rows)] = rows

    @contextmanager
    def edited(self) -> Iterator[Mapping[str, Floats]]:
        yield self.values | {ENTITIES: self._paged.values.mapped()}

    def store(self, blocks: GradientSpecs, overlaps: bool, bfloat16: bool) -> BufferedStore:
        kind = _AsyncBufferedStore if overlaps else BufferedStore
        return kind(self._shared.tables, blocks, self._paged)

    def device_store(self, plan: "DevicePlan") -> "DeviceStore":
        raise NotImplementedError("the settings refuse a GPU with tables on disk")
