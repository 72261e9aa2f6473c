"""Stores: where a step finds its rows, and who applies its update."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kgtrain.arrays import Ids, Rows
from kgtrain.store.gradients import BlockSpec, Gradients, allocate, cleared
from kgtrain.store.tables import Table

Needs = Mapping[str, Ids]  # by table


class Store(Protocol):
    """Every worker calls `open`, `blank` and `apply` in each round, with a step or without."""

    def open(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        """The rows with these ids. `upcoming` gives the next round's, to fetch ahead."""

    def blank(self) -> Gradients:
        """Empty gradients for the next step to fill."""

    def apply(self, gradients: Gradients, lr: float) -> None:
        """Update the tables, now or by the next round but one."""

    def flush(self) -> None:
        """Return when every update is in the tables."""


class LocalStore:
    """Tables in this host's memory, which all its workers read and write without locks."""

    def __init__(self, tables: Mapping[str, Table], blocks: dict[str, BlockSpec]) -> None:
        self._tables = tables
        self._gradients = allocate(blocks)

    def open(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        return {name: Rows(self._tables[name].values.array, ids) for name, ids in needs.items()}

    def blank(self) -> Gradients:
        return cleared(self._gradients)

    def apply(self, gradients: Gradients, lr: float) -> None:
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
