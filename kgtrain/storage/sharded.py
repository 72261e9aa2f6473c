"""The parameter server: every rank trains, and serves and updates the rows that it owns.

The first says how long the second is. The second brings each owner the last step's gradients and
the next step's requests. The owner updates its rows, and the third takes back those asked for.

A round's gradients are summed over the ranks, and Adagrad takes the sum as one update.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Rows
from kgtrain.distributed.group import Group, all_to_all_counts
from kgtrain.kernels.cpu.rows import pack, unpack
from kgtrain.storage.gradients import GradientBlock, Gradients, GradientSpec, allocate
from kgtrain.storage.shards import Shard
from kgtrain.storage.tables import LocalStore, Needs

_HEADER = 2  # words before a gradient: its row's place, and its sum of mean(g²)
_NO_IDS = np.empty(0, np.int64)
_Update = tuple[Gradients, float]


class _Records(NamedTuple):
    """Foreign rows, in the order of their owners."""

    counts: Ids  # for each rank
    places: Ids  # at the owner
    rows: Ids  # here: of the gradient to send, or for the copy to come


class _Message:
    """Rank by rank, and for each rank section by section, `counts[rank, section]` records."""

    def __init__(self, counts: Ids, strides: Ids, buffer: "_Buffer") -> None:
        words = counts * strides
        firsts = words.cumsum().reshape(words.shape) - words
        self.sizes = words.sum(axis=1)
        self.floats = buffer(int(self.sizes.sum()))
        self.ints = self.floats.view(np.int32)
        self.starts = [  # of each section's records
            np.repeat(first - (count.cumsum() - count) * stride, count)
            + np.arange(count.sum()) * stride
            for count, first, stride in zip(counts.T, firsts.T, strides, strict=True)
        ]


class _Buffer:
    def __init__(self) -> None:
        self._words = np.empty(0, np.float32)

    def __call__(self, size: int) -> Floats:
        if size > len(self._words):
            self._words = np.empty(size + size // 4, np.float32)
        return self._words[:size]


class Courier:
    """Every rank makes one alike, and calls it at the same points. `blocks` are those it pushes."""

    def __init__(
        self,
        shards: Mapping[str, Shard],
        blocks: Mapping[str, GradientSpec],
        group: Group,
        halved: bool,
    ) -> None:
        self._shards, self._blocks, self._group, self._halved = shards, blocks, group, halved
        words = {name: -(-shard.spec.width // (1 + halved)) for name, shard in shards.items()}
        self._row_strides = np.array([*words.values()])
        pushed = [_HEADER + words[block.table] for block in blocks.values()]
        self._strides = np.array([1] * len(shards) + pushed)
        self._outgoing, self._incoming = _Buffer(), _Buffer()
        self._none = _Records(np.zeros(group.size, np.int64), _NO_IDS, _NO_IDS)
        self.sent, self.waited = 0, 0.0  # bytes and seconds

    def trade(
        self,
        needs: Mapping[str, Ids],
        room: int,
        gradients: Gradients | None = None,
        update: Callable[[], None] = lambda: None,
    ) -> dict[str, Rows]:
        """Add each rank's `gradients` into their owners', call `update`, and pull the `needs`."""
        # Pushes first: they are of copies that the pulls may evict.
        pushes = [self._push(gradients[name]) if gradients else self._none for name in self._blocks]
        rows, pulls = {}, []
        for name, shard in self._shards.items():
            places, records = self._pull(shard, needs.get(name, _NO_IDS), room)
            rows[name] = Rows(shard.values, places)
            pulls.append(records)
        counts = np.stack([records.counts for records in pulls + pushes], axis=1)
        blocks, tables = [gradients[name] for name in self._blocks] if gradients else [], len(pulls)

        out = _Message(counts, self._strides, self._outgoing)
        for records, starts in zip(pulls + pushes, out.starts, strict=True):
            out.ints[starts] = records.places
        for block, records, starts in zip(blocks, pushes, out.starts[tables:], strict=False):
            out.floats[starts + 1] = block.squares[records.rows]
            pack(block.sums, records.rows, self._halved, out.floats, starts + _HEADER)
        start = perf_counter()
        due = all_to_all_counts(self._group, counts)
        self.waited += perf_counter() - start
        came = self._exchange(out, _Message(due, self._strides, self._incoming))
        for block, starts in zip(blocks, came.starts[tables:], strict=False):
            self._merge(came, starts, block)
        update()

        asked = [came.ints[starts].astype(np.int64) for starts in came.starts[:tables]]
        out = _Message(due[:, :tables], self._row_strides, self._outgoing)
        for shard, places, starts in zip(self._shards.values(), asked, out.starts, strict=True):
            pack(shard.values, places, self._halved, out.floats, starts)
        came = self._exchange(out, _Message(counts[:, :tables], self._row_strides, self._incoming))
        for shard, records, starts in zip(self._shards.values(), pulls, came.starts, strict=True):
            every = np.ones(len(starts), np.bool_)
            unpack(came.floats, starts, self._halved, shard.values, records.rows, every)
        return rows

    def _pull(self, shard: Shard, ids: Ids, room: int) -> tuple[Ids, _Records]:
        """The place here of each id, and the distinct foreign ones."""
        owners, places = shard.placement.owners(ids), shard.places(ids).copy()
        is_foreign = owners != shard.rank
        keys, copies = np.unique((owners << 32 | ids)[is_foreign], return_inverse=True)
        foreign = keys & 0xFFFFFFFF
        lodged = shard.lodge(foreign, room)
        places[is_foreign] = lodged[copies]
        counts = np.bincount(keys >> 32, minlength=self._group.size)
        return places, _Records(counts, shard.places(foreign), lodged)

    def _push(self, block: GradientBlock) -> _Records:
        shard = self._shards[block.spec.table]
        slots = np.flatnonzero(shard.is_foreign[block.ids])
        ids = shard.copied_at(block.ids[slots])
        owners = shard.placement.owners(ids)
        order = np.argsort(owners.astype(np.int16), kind="stable")
        counts = np.bincount(owners, minlength=self._group.size)
        return _Records(counts, shard.places(ids[order]), slots[order])

    def _merge(self, message: _Message, starts: Ids, block: GradientBlock) -> None:
        block.make_room(len(starts))
        slots, first = block.claim(message.ints[starts].astype(np.int64))
        block.squares[slots[first]] = 0
        np.add.at(block.squares, slots, message.floats[starts + 1])
        unpack(message.floats, starts + _HEADER, self._halved, block.sums, slots, first)

    def _exchange(self, out: _Message, incoming: _Message) -> _Message:
        start = perf_counter()
        self._group.exchange(out.floats, out.sizes, incoming.floats, incoming.sizes)
        self.waited += perf_counter() - start
        self.sent += out.floats.nbytes
        return incoming


class ShardedStore(LocalStore):
    """In step: a round sees every update before it. An update travels with the next pull."""

    def __init__(
        self,
        shards: Mapping[str, Shard],
        blocks: dict[str, GradientSpec],
        group: Group,
        halved: bool,
    ) -> None:
        super().__init__({name: shard.table for name, shard in shards.items()}, blocks)
        pushed = {name: blocks[name] for name in self._folded(self._gradients)}
        self._courier = Courier(shards, pushed, group, halved)
        self._held: _Update | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        """The bytes sent so far, and the seconds for which training has waited for other ranks."""
        return self._courier.sent, self._courier.waited

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        return self._trade(self._take(), needs, 0)

    def push(self, gradients: Gradients, lr: float) -> None:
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
        self,
        shards: Mapping[str, Shard],
        blocks: dict[str, GradientSpec],
        group: Group,
        halved: bool,
    ) -> None:
        super().__init__(shards, blocks, group, halved)
        self._spare, self._room, self._waited = allocate(blocks), 0, 0.0
        self._trader = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-trader")
        self._next: Future[dict[str, Rows]] | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        return self._courier.sent, self._waited

    def pull(self, needs: Needs, upcoming: Callable[[], Needs] = dict) -> dict[str, Rows]:
        later = upcoming()
        rows = self._arrived() or self._trade(None, needs, self._room)
        self._room = 1 - self._room
        self._next = self._trader.submit(self._trade, self._take(), later, self._room)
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
        self._waited += perf_counter() - start
        return rows
