"""Stores: where a step finds its rows, and who applies its update."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kgtrain.arrays import Ids, Rows
from kgtrain.kernels.rows import adagrad
from kgtrain.store.gradients import BlockSpec, Gradients, allocate
from kgtrain.store.tables import Table


class Store(Protocol):
    def open(self, needs: Mapping[str, Ids]) -> dict[str, Rows]:
        """The rows with these ids, for each named table."""

    def blank(self) -> Gradients:
        """Empty gradients for the next step to fill."""

    def apply(self, gradients: Gradients) -> None:
        """Update the tables, now or before the next `apply` returns."""

    def flush(self) -> None:
        """Return when every update is in the tables."""


class LocalStore:
    """Tables in this host's memory, which all its workers read and write without locks."""

    def __init__(
        self, tables: Mapping[str, Table], blocks: dict[str, BlockSpec], lr: float
    ) -> None:
        self._tables, self._lr = tables, lr
        self._gradients = allocate(blocks)

    def open(self, needs: Mapping[str, Ids]) -> dict[str, Rows]:
        return {name: Rows(self._tables[name].values.array, ids) for name, ids in needs.items()}

    def blank(self) -> Gradients:
        for block in self._gradients.values():
            block.clear()
        return self._gradients

    def apply(self, gradients: Gradients) -> None:
        for block in gradients.values():
            table = self._tables[block.spec.table]
            adagrad(
                table.values.array,
                table.state.array,
                block.ids,
                block.sums,
                block.squares,
                block.spec.once,
                self._lr,
            )

    def flush(self) -> None:
        pass


class AsyncStore(LocalStore):
    """Hands each update to a thread, so a step lacks at most the one update before it."""

    def __init__(
        self, tables: Mapping[str, Table], blocks: dict[str, BlockSpec], lr: float
    ) -> None:
        super().__init__(tables, blocks, lr)
        self._spare = allocate(blocks)
        self._updater = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-updater")
        self._pending: Future[None] | None = None

    def apply(self, gradients: Gradients) -> None:
        self.flush()
        self._pending = self._updater.submit(super().apply, gradients)
        self._gradients, self._spare = self._spare, self._gradients

    def flush(self) -> None:
        if self._pending is not None:
            self._pending.result()
