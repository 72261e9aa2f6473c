"""Tables in host memory, a step's merged gradients, and the stores that pull and push them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import Floats, Ids, Mask, Rows, SharedArray, Sliced
from kgtrain.core.machine import allowed_cores
from kgtrain.core.seeds import Stream, generator
from kgtrain.kernels.buffers import Threads, matrix
from kgtrain.kernels.cpu import rows as kernels
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty, adagrad, row_adagrad

if TYPE_CHECKING:
    from kgtrain.storage.device import DevicePlan, DeviceStore

_FLOATS_AT_ONCE = 1 << 16  # which stay in the cache while they are scaled

Needs = Mapping[str, Ids]  # by table
Specs = Mapping[str, TableSpec]
IsFrozen = Callable[[str, Ids], Mask]  # which of these rows of a table no update may change


@dataclass(frozen=True)
class GradientSpec:
    table: str
    capacity: int  # the most distinct rows in a step
    width: int
    # Row-wise Adagrad sees a row once, not once for each time that it occurs.
    once: bool = False
    damping: float = 0.0  # of row-wise Adagrad's steps, where other workers' come at the same time
    rate: float = 1.0  # in units of the run's learning rate


class GradientBlock:
    """Gradients of one table that Adagrad takes as one update.

    Beside each sum stands the sum of mean(g²) over the row's occurrences. That is what DGL-KE's
    Adagrad accumulates, so its published learning rates keep their meaning.
    """

    def __init__(self, spec: GradientSpec) -> None:
        self.spec = spec
        # If a store sets it, a step may call it once the rows so far have all their gradients. It
        # updates them while they are still in the cache, and clears the block.
        self.apply_early: Callable[[], None] | None = None
        self._allocate(spec.capacity)

    def _allocate(self, capacity: int) -> None:
        self._count = np.zeros(1, np.int64)
        self.sums = matrix(capacity, self.spec.width)
        self.squares = np.zeros(capacity, np.float32)
        self._ids = np.zeros(capacity, np.int64)
        self._claimed = np.zeros(capacity, np.bool_)
        self._buckets = np.full(4 << capacity.bit_length(), -1, np.int64)

    def grow(self, more: int) -> None:
        """To hold so many more rows. What the other ranks will push has no useful bound."""
        ids, sums, squares = self.ids, self.sums, self.squares
        if len(ids) + more > len(self._ids):
            self._allocate(2 * (len(ids) + more))
            self.claim(ids)
            self.sums[: len(ids)], self.squares[: len(ids)] = sums[: len(ids)], squares[: len(ids)]

    @property
    def ids(self) -> Ids:
        """Indices into the table that the store opened, one for each row of `sums` in use."""
        return self._ids[: self._count[0]]

    def clear(self) -> None:
        if self._count[0]:
            self._count[0] = 0
            self._buckets.fill(-1)

    def claim(self, ids: Ids) -> tuple[Ids, Mask]:
        """Each id's row of `sums`, and whether it is the first there and so must overwrite it."""
        slots, first = np.empty(len(ids), np.int64), np.empty(len(ids), np.bool_)
        kernels.claim_slots(ids, self._buckets, self._ids, self._count, self._claimed, slots, first)
        return slots, first

    def reserve(self, ids: Ids) -> None:
        """Give rows to ids that will all be added. Threads may then do so, each for its own."""
        slots, first = self.claim(ids)
        self._claimed[slots[first]] = False

    def add_sum(self, row: Rows, gradient: Floats, mean_squares: float) -> None:
        """Add what several occurrences of one row sum to, and what their mean(g²) do."""
        slots, first = self.claim(row.ids)
        before = 0 if first[0] else self.squares[slots[0]]
        kernels.merge(
            gradient, row.table, row.ids, *NO_PENALTY, slots, first, self.sums, self.squares
        )
        self.squares[slots[0]] = before + mean_squares

    def add(self, rows: Rows, gradients: Floats, penalty: Penalty = NO_PENALTY) -> float:
        """Add one gradient for each of `rows`, with that of a penalty, which is returned."""
        (table, ids), (slots, first) = rows, self.claim(rows.ids)
        return kernels.merge(gradients, table, ids, *penalty, slots, first, self.sums, self.squares)

    def absorb(self, other: "GradientBlock") -> Ids:
        """Add each of its sums, as one occurrence. Returns the rows of `sums` that they went to."""
        (slots, first), sums = self.claim(other.ids), other.sums
        places = np.arange(len(slots))
        kernels.merge(sums, sums, places, *NO_PENALTY, slots, first, self.sums, self.squares)
        return slots


# By name, in the order in which they are applied.
Gradients = dict[str, GradientBlock]
GradientSpecs = Mapping[str, GradientSpec]


def allocate(blocks: GradientSpecs) -> Gradients:
    return {name: GradientBlock(spec) for name, spec in blocks.items()}


def cleared(gradients: Gradients) -> Gradients:
    for block in gradients.values():
        block.clear()
        block.apply_early = None
    return gradients


def folded(gradients: Gradients) -> Gradients:
    """Move all of each table's gradients into its last block. Returns those blocks, by table."""
    last = {block.spec.table: block for block in gradients.values()}
    for block in gradients.values():
        if block is not last[block.spec.table]:
            last[block.spec.table].absorb(block)
            block.clear()
    return last


@dataclass(frozen=True)
class EmbeddingTable:
    values: SharedArray  # (rows, width) float32
    state: SharedArray  # float32: the sum so far of g² (rows, width), or of mean(g²) (rows,)
    frozen: SharedArray  # bool: the rows that no update may change (rows,), or (0,) for none

    @classmethod
    def zeros(cls, spec: TableSpec, row_wise: bool) -> Self:
        shape = spec.rows, spec.width
        return cls(
            SharedArray.zeros(shape, np.float32),
            SharedArray.zeros(shape[:1] if row_wise else shape, np.float32),
            SharedArray.zeros((0,), np.bool_),
        )

    def private(self) -> Self:
        return type(self)(self.values.private(), self.state.private(), self.frozen)

    def update(
        self, ids: Ids, sums: Floats, squares: Floats, once: bool, damping: float, lr: float
    ) -> None:
        """Adagrad on distinct rows, from the merged gradients of a `GradientBlock`."""
        values, state, frozen = self.values.array, self.state.array, self.frozen.array
        if state.ndim == 1:
            row_adagrad(values, state, frozen, ids, sums, squares, once, damping, lr)
        else:
            adagrad(values, state, frozen, ids, sums, lr)


def randomise(values: Floats, spec: TableSpec, seed: int, *key: int, first: int = 0) -> None:
    """One stream of numbers, whose parts threads fill. Most of their time goes to new pages.

    The values are a table's from row `first` on, which is even.
    """
    flat = np.reshape(values, -1, copy=False)

    def fill(starts: range) -> None:
        random = generator(seed, Stream.TABLE, *key)
        skipped = (first * spec.width + starts.start) // 2  # two floats a draw
        cast(np.random.PCG64, random.bit_generator).advance(skipped)
        for start in starts:
            part = random.random(dtype=np.float32, out=flat[start : start + _FLOATS_AT_ONCE])
            part -= 0.5
            part *= 2 * spec.init_range

    starts = range(0, max(len(flat), 1), _FLOATS_AT_ONCE)
    each = -(-len(starts) // allowed_cores())
    shares = [starts[k : k + each] for k in range(0, len(starts), each)]
    Threads(len(shares)).map(fill, shares)


class Store:
    """A worker's way to the rows, which it pulls and pushes in each round, with a step or without.

    `LocalStore` does so with arrays, and `DeviceStore` with tensors in fixed places.
    """

    def flush(self) -> None:
        """Leave no update waiting for the next round."""

    def publish(self) -> None:
        """After a flush, bring the tables up to date with any copies on a device or in a buffer."""

    @property
    def traffic(self) -> tuple[int, float] | None:
        """Of a rank: the bytes sent so far, and the seconds spent waiting for the others."""
        return None


class LocalStore(Store):
    """Tables in this host's memory, which all its workers read and write without locks."""

    _is_immediate = True  # `push` does nothing but update the tables

    def __init__(self, tables: Mapping[str, EmbeddingTable], blocks: GradientSpecs) -> None:
        self._tables, self._gradients = tables, allocate(blocks)
        self._row_wise = all(table.state.array.ndim == 1 for table in tables.values())

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        """The rows with these ids. `upcoming` gives the next round's, to fetch ahead."""
        return {name: Rows(self._tables[name].values.array, ids) for name, ids in needs.items()}

    def blank(self) -> Gradients:
        """Empty gradients for the next step to fill."""
        return cleared(self._gradients)

    def allow_early_updates(self, gradients: Gradients, lr: float) -> None:
        """For a step whose gradients go to `push` as they are."""

        def apply(block: GradientBlock) -> None:
            self._update({block.spec.table: block}, lr)
            block.clear()

        for block in gradients.values() if self._is_immediate else ():
            block.apply_early = partial(apply, block)

    def push(self, gradients: Gradients, lr: float) -> None:
        """Update the tables, now or by the next round but one."""
        self._update(self._folded(gradients), lr)

    def _folded(self, gradients: Gradients) -> Gradients:
        """The blocks that are updates. Adagrad by coordinate takes each table's sum."""
        return gradients if self._row_wise else folded(gradients)

    def _update(self, updates: Gradients, lr: float) -> None:
        for b in updates.values():
            spec, table = b.spec, self._tables[b.spec.table]
            table.update(b.ids, b.sums, b.squares, spec.once, spec.damping, lr * spec.rate)


class AsyncStore(LocalStore):
    """Hands each update to a thread, so a step lacks at most the one update before it."""

    _is_immediate = False

    def __init__(self, tables: Mapping[str, EmbeddingTable], blocks: GradientSpecs) -> None:
        super().__init__(tables, blocks)
        self._spare = allocate(blocks)
        self._updater = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-updater")
        self._pending: Future[None] | None = None

    def push(self, gradients: Gradients, lr: float) -> None:
        self.flush()
        self._pending = self._updater.submit(super().push, gradients, lr)
        self._gradients, self._spare = self._spare, self._gradients

    def flush(self) -> None:
        if self._pending is not None:
            self._pending.result()


class Tables(ABC):
    """A run's tables. Each worker takes a store, and the rest is for the run folder's process."""

    specs: Specs

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Sliced]: ...

    @property
    @abstractmethod
    def states(self) -> Mapping[str, Sliced]: ...

    @abstractmethod
    def randomise(self) -> None: ...

    @abstractmethod
    def edited(self) -> AbstractContextManager[Mapping[str, Floats]]:
        """The values as plain arrays, to change in any order."""

    @abstractmethod
    def store(self, blocks: GradientSpecs, overlaps: bool, bfloat16: bool) -> LocalStore:
        """For steps on the CPU. One that `overlaps` a step lets it lack the update before it.

        Rows that travel between ranks may do so in `bfloat16`.
        """

    @abstractmethod
    def device_store(self, plan: "DevicePlan") -> "DeviceStore":
        """For steps on this worker's device."""


class SharedTables(Tables):
    """In one host's memory. Given to a starting worker, they are mapped there, not copied."""

    def __init__(
        self, specs: Specs, row_wise: bool, seed: int, is_frozen: IsFrozen | None = None
    ) -> None:
        self.specs, self._seed = specs, seed
        self.tables = {name: EmbeddingTable.zeros(spec, row_wise) for name, spec in specs.items()}
        if is_frozen:
            for name, spec in specs.items():
                frozen = SharedArray.copy_of(is_frozen(name, np.arange(spec.rows)))
                self.tables[name] = replace(self.tables[name], frozen=frozen)

    @property
    def values(self) -> dict[str, Floats]:
        return {name: table.values.array for name, table in self.tables.items()}

    @property
    def states(self) -> dict[str, Floats]:
        return {name: table.state.array for name, table in self.tables.items()}

    def randomise(self) -> None:
        for number, (name, spec) in enumerate(self.specs.items()):
            randomise(self.values[name], spec, self._seed, number)

    def edited(self) -> AbstractContextManager[Mapping[str, Floats]]:
        return nullcontext(self.values)

    def store(self, blocks: GradientSpecs, overlaps: bool, bfloat16: bool) -> LocalStore:
        return (AsyncStore if overlaps else LocalStore)(self.tables, blocks)

    def device_store(self, plan: "DevicePlan") -> "DeviceStore":
        from kgtrain.storage.device import DeviceStore
        from kgtrain.storage.staged import HostStagedStore

        return (HostStagedStore if plan.compute.mix_cpu_gpu else DeviceStore)(self.tables, plan)
