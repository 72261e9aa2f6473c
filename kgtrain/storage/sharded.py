"""The parameter server: every rank trains, and serves and updates the rows that it owns.

A round has three exchanges. The first says how long the second is. The second brings each owner
the last step's gradients and the next step's requests. The owner updates its rows, and the third
takes back those asked for.

A round's gradients are summed over the ranks, and Adagrad takes the sum as one update.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import numpy as np

from kgtrain.core.arrays import NO_IDS, Ids, Rows
from kgtrain.distributed.messages import Message, Messenger
from kgtrain.kernels.cpu.messages import pack, unpack
from kgtrain.storage.shards import Route, Shards
from kgtrain.storage.tables import (
    GradientBlock,
    Gradients,
    GradientSpecs,
    LocalStore,
    Needs,
    allocate,
)

_Update = tuple[Gradients, float]  # with its rate
_HEADER = 2  # words before a gradient: its row's place, and its sum of mean(g²)


class ShardedStore(LocalStore):
    """In step: a round sees every update before it. An update travels with the next pull."""

    _is_immediate = False

    def __init__(
        self, shards: Shards, blocks: GradientSpecs, messenger: Messenger, bfloat16: bool
    ) -> None:
        super().__init__({name: shard.table for name, shard in shards.items()}, blocks)
        self._shards, self._messenger, self._bfloat16 = shards, messenger, bfloat16
        words = {name: -(-shard.spec.width // (1 + bfloat16)) for name, shard in shards.items()}
        pushed = [_HEADER + words[b.spec.table] for b in self._folded(self._gradients).values()]
        self._row_strides = np.array([*words.values()])
        self._strides = np.array([1] * len(shards) + pushed)
        self._held: _Update | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        return self._messenger.sent, self._messenger.waited

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        return self.exchange(self._take(), needs, 0)

    def push(self, gradients: Gradients, lr: float) -> None:
        self._held = gradients, lr

    def flush(self) -> None:
        if self._held:
            self.exchange(self._take(), {}, 0)

    def _take(self) -> _Update | None:
        held, self._held = self._held, None
        return held

    def exchange(self, update: _Update | None, needs: Needs, buffer: int) -> dict[str, Rows]:
        """Apply the sum of every rank's `update`, and pull the `needs` into that buffer."""
        messenger, tables = self._messenger, len(self._shards)
        gradients = self._folded(update[0]) if update else {}
        blocks = [*gradients.values()]
        # Pushes first: they are of copies that the pulls may evict.
        pushes, rows, pulls = [*map(self._foreign, blocks)], {}, []
        for name, shard in self._shards.items():
            keys = shard.keys(ids := needs.get(name, NO_IDS))
            is_foreign, places = keys >> 32 != shard.rank, shard.places(ids).copy()
            foreign, copies = np.unique(keys[is_foreign], return_inverse=True)
            cached = shard.cache(foreign, buffer)
            places[is_foreign] = cached[copies]
            rows[name] = Rows(shard.values, places)
            pulls.append((Route.of(foreign, messenger.group.size), cached))

        counts = np.stack([route.counts for route, _ in pulls + pushes], axis=1)
        strides = self._strides[: counts.shape[1]]
        out = messenger.blank(counts, strides)
        for (route, _), starts in zip(pulls + pushes, out.sections, strict=True):
            out.ints[starts] = route.places
        for block, (_, slots), starts in zip(blocks, pushes, out.sections[tables:], strict=True):
            out.floats[starts + 1] = block.squares[slots]
            pack(block.sums, slots, self._bfloat16, out.floats, starts + _HEADER)
        came = messenger.send(out, due := messenger.counts_due(counts), strides)
        for block, starts in zip(blocks, came.sections[tables:], strict=True):
            self._merge(came, starts, block)
        if update:
            self._update(gradients, update[1])

        out, shards = messenger.blank(due[:, :tables], self._row_strides), self._shards.values()
        for shard, asked, starts in zip(shards, came.sections, out.sections, strict=False):
            places = came.ints[asked].astype(np.int64)
            pack(shard.values, places, self._bfloat16, out.floats, starts)
        came = messenger.send(out, counts[:, :tables], self._row_strides)
        for shard, (_, cached), starts in zip(shards, pulls, came.sections, strict=True):
            every = np.ones(len(starts), np.bool_)
            unpack(came.floats, starts, self._bfloat16, shard.values, cached, every)
        return rows

    def _foreign(self, block: GradientBlock) -> tuple[Route, Ids]:
        """The way of the gradients that other ranks own, and their slots in the block."""
        shard = self._shards[block.spec.table]
        slots = np.flatnonzero(shard.is_foreign[block.ids])
        keys = shard.cached_at(block.ids[slots])
        order = np.argsort((keys >> 32).astype(np.int16), kind="stable")
        return Route.of(keys[order], shard.placement.ranks), slots[order]

    def _merge(self, came: Message, starts: Ids, block: GradientBlock) -> None:
        block.grow(len(starts))
        slots, first = block.claim(came.ints[starts].astype(np.int64))
        block.squares[slots[first]] = 0
        np.add.at(block.squares, slots, came.floats[starts + 1])
        unpack(came.floats, starts + _HEADER, self._bfloat16, block.sums, slots, first)


class OverlappedStore(ShardedStore):
    """A thread exchanges while a round computes, so a round lacks at most the one before it."""

    def __init__(
        self, shards: Shards, blocks: GradientSpecs, messenger: Messenger, bfloat16: bool
    ) -> None:
        super().__init__(shards, blocks, messenger, bfloat16)
        self._spare, self._buffer, self._stalled = allocate(blocks), 0, 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-exchange")
        self._next: Future[dict[str, Rows]] | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        return self._messenger.sent, self._stalled

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        later = upcoming()
        rows = self._arrived() or self.exchange(None, needs, self._buffer)
        self._buffer = 1 - self._buffer
        self._next = self._thread.submit(self.exchange, self._take(), later, self._buffer)
        return rows

    def push(self, gradients: Gradients, lr: float) -> None:
        super().push(gradients, lr)
        self._gradients, self._spare = self._spare, self._gradients

    def flush(self) -> None:
        self._arrived()
        super().flush()

    def _arrived(self) -> dict[str, Rows] | None:
        start = perf_counter()
        rows = self._next.result() if self._next else None
        self._stalled += perf_counter() - start
        return rows
