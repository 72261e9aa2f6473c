"""Tables in host memory with their Adagrad state, and the stores that read and update them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import Floats, Ids, Rows, SharedArray
from kgtrain.core.seeds import Stream, generator
from kgtrain.kernels.cpu.rows import adagrad, row_adagrad
from kgtrain.storage.gradients import Gradients, GradientSpec, allocate, cleared

Needs = Mapping[str, Ids]  # by table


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

    @classmethod
    def random(cls, spec: TableSpec, seed: int, number: int, row_wise: bool = True) -> Self:
        table = cls.zeros(spec, row_wise)
        randomise(table.values.array, spec, seed, number)
        return table

    def private(self) -> Self:
        return type(self)(self.values.private(), self.state.private(), self.frozen)

    def update(
        self, ids: Ids, sums: Floats, squares: Floats, once: bool, damping: float, lr: float
    ) -> None:
        """Adagrad on distinct rows, from the merged gradients of a `Block`."""
        values, state, frozen = self.values.array, self.state.array, self.frozen.array
        if state.ndim == 1:
            row_adagrad(values, state, frozen, ids, sums, squares, once, damping, lr)
        else:
            adagrad(values, state, frozen, ids, sums, lr)


def randomise(values: Floats, spec: TableSpec, seed: int, *key: int) -> None:
    generator(seed, Stream.TABLE, *key).random(dtype=np.float32, out=values)
    values -= 0.5
    values *= 2 * spec.init_range


class Store(Protocol):
    """Every worker calls `pull`, `blank` and `push` in each round, with a step or without."""

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        """The rows with these ids. `upcoming` gives the next round's, to fetch ahead."""

    def blank(self) -> Gradients:
        """Empty gradients for the next step to fill."""

    def push(self, gradients: Gradients, lr: float) -> None:
        """Update the tables, now or by the next round but one."""

    def flush(self) -> None:
        """Return when every update is in the tables."""


class LocalStore:
    """Tables in this host's memory, which all its workers read and write without locks."""

    def __init__(
        self, tables: Mapping[str, EmbeddingTable], blocks: dict[str, GradientSpec]
    ) -> None:
        self._tables = tables
        self._gradients = allocate(blocks)

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        return {name: Rows(self._tables[name].values.array, ids) for name, ids in needs.items()}

    def blank(self) -> Gradients:
        return cleared(self._gradients)

    def push(self, gradients: Gradients, lr: float) -> None:
        self._update(self._folded(gradients), lr)

    def flush(self) -> None:
        pass

    def _folded(self, gradients: Gradients) -> Gradients:
        """The blocks that are updates. Adagrad by coordinate takes a table's last, as their sum."""
        last = {block.spec.table: block for block in gradients.values()}
        updates = {}
        for name, block in gradients.items():
            table, whole = self._tables[block.spec.table], last[block.spec.table]
            if table.state.array.ndim == 1 or block is whole:
                updates[name] = block
            else:
                whole.absorb(block)
        return updates

    def _update(self, updates: Gradients, lr: float) -> None:
        for b in updates.values():
            spec = b.spec
            self._tables[spec.table].update(b.ids, b.sums, b.squares, spec.once, spec.damping, lr)


class AsyncStore(LocalStore):
    """Hands each update to a thread, so a step lacks at most the one update before it."""

    def __init__(
        self, tables: Mapping[str, EmbeddingTable], blocks: dict[str, GradientSpec]
    ) -> None:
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
