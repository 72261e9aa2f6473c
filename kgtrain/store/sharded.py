"""The parameter server: every rank trains, and serves and updates the rows that it owns.

A round's gradients are summed over the ranks, and Adagrad takes the sum as one update.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

from kgtrain.arrays import Rows
from kgtrain.distributed.group import Group
from kgtrain.store.courier import Courier
from kgtrain.store.gradients import BlockSpec, Gradients, allocate
from kgtrain.store.shards import Shard
from kgtrain.store.stores import LocalStore, Needs

_Update = tuple[Gradients, float]


class ShardedStore(LocalStore):
    """In step: a round sees every update before it. An update travels with the next pull."""

    def __init__(
        self, shards: Mapping[str, Shard], blocks: dict[str, BlockSpec], group: Group, halved: bool
    ) -> None:
        super().__init__({name: shard.table for name, shard in shards.items()}, blocks)
        pushed = {name: blocks[name] for name in self._folded(self._gradients)}
        self._courier = Courier(shards, pushed, group, halved)
        self._held: _Update | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        """The bytes sent so far, and the seconds for which training has waited for other ranks."""
        return self._courier.sent, self._courier.waited

    def open(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        return self._trade(self._take(), needs, 0)

    def apply(self, gradients: Gradients, lr: float) -> None:
        self._held = gradients, lr

    def flush(self) -> None:
        if self._held:
            self._trade(self._take(), {}, 0)

    def _take(self) -> _Update | None:
        held, self._held = self._held, None
        return held

    def _trade(self, update: _Update | None, needs: Needs, room: int) -> dict[str, Rows]:
        if update is None:
            return self._courier.trade(needs, room)
        gradients, lr = self._folded(update[0]), update[1]
        return self._courier.trade(needs, room, gradients, lambda: self._update(gradients, lr))


class OverlappedStore(ShardedStore):
    """A thread trades while a round computes, so a round lacks at most the one before it."""

    def __init__(
        self, shards: Mapping[str, Shard], blocks: dict[str, BlockSpec], group: Group, halved: bool
    ) -> None:
        super().__init__(shards, blocks, group, halved)
        self._spare, self._room, self._waited = allocate(blocks), 0, 0.0
        self._trader = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-trader")
        self._next: Future[dict[str, Rows]] | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        return self._courier.sent, self._waited

    def open(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        later = upcoming()
        rows = self._arrived() or self._trade(None, needs, self._room)
        self._room = 1 - self._room
        self._next = self._trader.submit(self._trade, self._take(), later, self._room)
        return rows

    def apply(self, gradients: Gradients, lr: float) -> None:
        super().apply(gradients, lr)
        self._gradients, self._spare = self._spare, self._gradients

    def flush(self) -> None:
        self._arrived()
        super().flush()

    def _arrived(self) -> dict[str, Rows] | None:
        start = perf_counter()
        rows = self._next.result() if self._next else None
        self._waited += perf_counter() - start
        return rows
