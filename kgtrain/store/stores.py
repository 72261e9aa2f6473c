"""Stores: where a step finds its rows, and who applies its update."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kgtrain.arrays import Floats, Ids, Rows
from kgtrain.kernels.rows import adagrad, row_adagrad
from kgtrain.store.gradients import Block, BlockSpec, Gradients, allocate
from kgtrain.store.tables import Table


class Store(Protocol):
    def open(self, needs: Mapping[str, Ids]) -> dict[str, Rows]:
        """The rows with these ids, for each named table."""

    def blank(self) -> Gradients:
        """Empty gradients for the next step to fill."""

    def apply(self, gradients: Gradients, lr: float) -> None:
        """Update the tables, now or before the next `apply` returns."""

    def flush(self) -> None:
        """Return when every update is in the tables."""


class LocalStore:
    """Tables in this host's memory, which all its workers read and write without locks."""

    def __init__(self, tables: Mapping[str, Table], blocks: dict[str, BlockSpec]) -> None:
        self._tables = tables
        self._gradients = allocate(blocks)

    def open(self, needs: Mapping[str, Ids]) -> dict[str, Rows]:
        return {name: Rows(self._tables[name].values.array, ids) for name, ids in needs.items()}

    def blank(self) -> Gradients:
        for block in self._gradients.values():
            block.clear()
        return self._gradients

    def apply(self, gradients: Gradients, lr: float) -> None:
        for name, table in self._tables.items():
            values, state, frozen = table.values.array, table.state.array, table.frozen.array
            blocks = [block for block in gradients.values() if block.spec.table == name]
            if state.ndim == 1:
                for b in blocks:
                    row_adagrad(values, state, frozen, b.ids, b.sums, b.squares, b.spec.once, lr)
            else:
                whole = _summed(blocks, values)
                adagrad(values, state, frozen, whole.ids, whole.sums, lr)

    def flush(self) -> None:
        pass


def _summed(blocks: list[Block], values: Floats) -> Block:
    """The last block, which has room for the others, with them added in."""
    for block in blocks[:-1]:
        blocks[-1].add(Rows(values, block.ids), block.sums)
    return blocks[-1]


class AsyncStore(LocalStore):
    """Hands each update to a thread, so a step lacks at most the one update before it."""

    def __init__(self, tables: Mapping[str, Table], blocks: dict[str, BlockSpec]) -> None:
        super().__init__(tables, blocks)
        self._spare = allocate(blocks)
        self._updater = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-updater")
        self._pending: Future[None] | None = None

    def apply(self, gradients: Gradients, lr: float) -> None:
        self.flush()
        self._pending = self._updater.submit(super().apply, gradients, lr)
        self._gradients, self._spare = self._spare, self._gradients

    def flush(self) -> None:
        if self._pending is not None:
            self._pending.result()
