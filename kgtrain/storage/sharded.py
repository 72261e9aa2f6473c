"""The parameter server: every rank trains, and serves and updates the rows that it owns.

A round has three exchanges. The first says how long the second is. The second brings each owner
the last step's gradients and the next step's requests. The owner updates its rows, and the third
takes back those asked for.

A round's gradients are summed over the ranks, and Adagrad takes the sum as one update.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from kgtrain.config.spec import ENTITIES
from kgtrain.core import files
from kgtrain.core.arrays import NO_IDS, Floats, Ids, Rows
from kgtrain.distributed.group import (
    Group,
    all_to_all,
    all_to_all_counts,
    broadcast_object,
    broadcast_rows,
)
from kgtrain.kernels.cpu.rows import pack, unpack
from kgtrain.storage.shards import RANKING_BUFFER, Placement, Replica, Route, Shard, Shards
from kgtrain.storage.tables import (
    GradientBlock,
    Gradients,
    GradientSpecs,
    IsFrozen,
    LocalStore,
    Needs,
    Specs,
    Tables,
    allocate,
    randomise,
)

if TYPE_CHECKING:
    from kgtrain.storage.device import DevicePlan, DeviceStore

_Update = tuple[Gradients, float]  # with its rate
_HEADER = 2  # words before a gradient: its row's place, and its sum of mean(g²)


class _Message:
    """Rank by rank, and for each rank section by section, `counts[rank, section]` records."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)

    def lay_out(self, counts: Ids, strides: Ids) -> list[Ids]:
        """Returns the starts of each section's records."""
        words = counts * strides
        firsts = words.cumsum().reshape(words.shape) - words
        self.sizes = words.sum(axis=1)
        if (size := int(self.sizes.sum())) > len(self._memory):
            self._memory = np.empty(size + size // 4, np.float32)
        self.floats, self.ints = self._memory[:size], self._memory[:size].view(np.int32)
        return [
            np.repeat(first - (count.cumsum() - count) * stride, count)
            + np.arange(count.sum()) * stride
            for count, first, stride in zip(counts.T, firsts.T, strides, strict=True)
        ]


class ShardedStore(LocalStore):
    """In step: a round sees every update before it. An update travels with the next pull."""

    _is_immediate = False

    def __init__(self, shards: Shards, blocks: GradientSpecs, group: Group, bfloat16: bool) -> None:
        super().__init__({name: shard.table for name, shard in shards.items()}, blocks)
        self._shards, self._group, self._bfloat16 = shards, group, bfloat16
        words = {name: -(-shard.spec.width // (1 + bfloat16)) for name, shard in shards.items()}
        pushed = [_HEADER + words[b.spec.table] for b in self._folded(self._gradients).values()]
        self._row_strides = np.array([*words.values()])
        self._strides = np.array([1] * len(shards) + pushed)
        self._outgoing, self._incoming = _Message(), _Message()
        self._held: _Update | None = None
        self._sent, self._waited = 0, 0.0

    @property
    def traffic(self) -> tuple[int, float]:
        return self._sent, self._waited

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
        out, came, tables = self._outgoing, self._incoming, len(self._shards)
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
            pulls.append((Route.of(foreign, self._group.size), cached))

        counts = np.stack([route.counts for route, _ in pulls + pushes], axis=1)
        strides = self._strides[: counts.shape[1]]
        sections = out.lay_out(counts, strides)
        for (route, _), starts in zip(pulls + pushes, sections, strict=True):
            out.ints[starts] = route.places
        for block, (_, slots), starts in zip(blocks, pushes, sections[tables:], strict=True):
            out.floats[starts + 1] = block.squares[slots]
            pack(block.sums, slots, self._bfloat16, out.floats, starts + _HEADER)
        start = perf_counter()
        due = all_to_all_counts(self._group, counts)
        self._waited += perf_counter() - start
        sections = self._send(due, strides)
        for block, starts in zip(blocks, sections[tables:], strict=True):
            self._merge(starts, block)
        if update:
            self._update(gradients, update[1])

        replies = out.lay_out(due[:, :tables], self._row_strides)
        for shard, asked, starts in zip(self._shards.values(), sections, replies, strict=False):
            places = came.ints[asked].astype(np.int64)
            pack(shard.values, places, self._bfloat16, out.floats, starts)
        replies = self._send(counts[:, :tables], self._row_strides)
        for shard, (_, cached), starts in zip(self._shards.values(), pulls, replies, strict=True):
            every = np.ones(len(starts), np.bool_)
            unpack(came.floats, starts, self._bfloat16, shard.values, cached, every)
        return rows

    def _foreign(self, block: GradientBlock) -> tuple[Route, Ids]:
        """The way of the gradients that other ranks own, and their slots in the block."""
        shard = self._shards[block.spec.table]
        slots = np.flatnonzero(shard.is_foreign[block.ids])
        keys = shard.cached_at(block.ids[slots])
        order = np.argsort((keys >> 32).astype(np.int16), kind="stable")
        return Route.of(keys[order], self._group.size), slots[order]

    def _merge(self, starts: Ids, block: GradientBlock) -> None:
        came = self._incoming
        block.grow(len(starts))
        slots, first = block.claim(came.ints[starts].astype(np.int64))
        block.squares[slots[first]] = 0
        np.add.at(block.squares, slots, came.floats[starts + 1])
        unpack(came.floats, starts + _HEADER, self._bfloat16, block.sums, slots, first)

    def _send(self, due: Ids, strides: Ids) -> list[Ids]:
        """Send the outgoing message. Returns the sections of the one that comes in."""
        out, came = self._outgoing, self._incoming
        sections, start = came.lay_out(due, strides), perf_counter()
        self._group.exchange(out.floats, out.sizes, came.floats, came.sizes)
        self._waited += perf_counter() - start
        self._sent += out.floats.nbytes
        return sections


class OverlappedStore(ShardedStore):
    """A thread exchanges while a round computes, so a round lacks at most the one before it."""

    def __init__(self, shards: Shards, blocks: GradientSpecs, group: Group, bfloat16: bool) -> None:
        super().__init__(shards, blocks, group, bfloat16)
        self._spare, self._buffer, self._stalled = allocate(blocks), 0, 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kgtrain-exchange")
        self._next: Future[dict[str, Rows]] | None = None

    @property
    def traffic(self) -> tuple[int, float]:
        return self._sent, self._stalled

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


class ShardedTables(Tables):
    """Every rank makes them at the same point. The first sees them whole, while the rest `obey`.

    The entities are sharded, and a pull may ask for `buffer_rows` of them. The rest are replicated.
    """

    def __init__(
        self,
        specs: Specs,
        row_wise: bool,
        seed: int,
        is_frozen: IsFrozen | None,
        placements: Mapping[str, Placement],
        buffer_rows: int,
        group: Group,
    ) -> None:
        self.specs, self._seed, self._group = specs, seed, group
        self.shards: dict[str, Shard] = {}
        for name, spec in specs.items():
            kind, rows = (Shard, buffer_rows) if name == ENTITIES else (Replica, 0)
            rows = min(rows, spec.rows - placements[name].count(group.rank))
            self.shards[name] = shard = kind(spec, placements[name], group.rank, row_wise, rows)
            if is_frozen:
                shard.freeze(partial(is_frozen, name))
        self._ranking = ShardedStore(self.shards, {}, group, bfloat16=False)

    @property
    def values(self) -> dict[str, "WholeTable"]:
        return {name: WholeTable(self, name, "values") for name in self.shards}

    @property
    def states(self) -> dict[str, "WholeTable"]:
        return {name: WholeTable(self, name, "state") for name in self.shards}

    def randomise(self) -> None:
        self.order(["randomise"])

    @contextmanager
    def edited(self) -> Iterator[Mapping[str, Floats]]:
        """In mapped files, which need not fit in memory."""
        with tempfile.TemporaryDirectory(prefix="kgtrain-") as folder:
            paths = {name: Path(folder, f"{name}.npy") for name in self.shards}
            with files.writing(Path(folder)):
                for name, path in paths.items():
                    files.write(path, files.array_blocks(self.values[name]))
            yield {name: np.asarray(np.load(path, "r+")) for name, path in paths.items()}
            for name, path in paths.items():
                files.read_into(path, self.values[name])

    def store(self, blocks: GradientSpecs, overlaps: bool, bfloat16: bool) -> LocalStore:
        kind = OverlappedStore if overlaps else ShardedStore
        return kind(self.shards, blocks, self._group, bfloat16)

    def device_store(self, plan: "DevicePlan") -> "DeviceStore":
        from kgtrain.storage.staged import ShardedDeviceStore

        return ShardedDeviceStore(self.shards, plan, self._group)

    def pull(self, needs: Needs) -> dict[str, Rows]:
        """Exact rows, for ranking, which last until the next call. Every rank makes that call."""
        return self._ranking.exchange(None, needs, RANKING_BUFFER) if self.shards else {}

    def order(self, order: list[str], ids: Ids = NO_IDS, rows: Floats | None = None) -> Any:
        """Of the first rank. The others must await a `broadcast_object`, and `obey` it."""
        return self.obey(broadcast_object(self._group, order), ids, rows)

    def obey(self, order: list[str], ids: Ids = NO_IDS, rows: Floats | None = None) -> Any:
        """This rank's part in one of the first rank's orders."""
        group = self._group
        match order:
            case ["randomise"]:
                for number, shard in enumerate(self.shards.values()):
                    randomise(shard.trained, shard.spec, self._seed, number, group.rank)
            case ["read" | "write" as verb, name, part]:
                shard, ids = self.shards[name], broadcast_rows(group, ids)
                array = getattr(shard.table, part).array
                places, owners = shard.places(shard.own_among(ids)), shard.placement.owners(ids)
                if verb == "read":
                    by_rank = all_to_all(group, array[places], np.zeros(len(places), np.int16))
                    return by_rank[owners[: len(by_rank)].argsort(kind="stable").argsort()]
                rows, owners = (array[:0], owners[:0]) if rows is None else (rows, owners)
                array[places] = all_to_all(group, rows, owners)
        return None


class WholeTable:
    """A table's values or state, by slices or ids. Rows travel from or to their owners."""

    dtype = np.dtype(np.float32)

    def __init__(self, tables: ShardedTables, name: str, part: str) -> None:
        self._order, self._name, self._part = tables.order, name, part
        own = getattr(tables.shards[name].table, part).array
        self.shape: tuple[int, ...] = tables.specs[name].rows, *own.shape[1:]
        self.nbytes = self.dtype.itemsize * math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Ids) -> Floats:
        ids = self._ids(rows)
        found = self._order(["read", self._name, self._part], ids.ravel())
        return found.reshape(ids.shape + self.shape[1:])

    def __setitem__(self, rows: slice, values: Floats) -> None:
        self._order(["write", self._name, self._part], self._ids(rows), values)

    def _ids(self, rows: slice | Ids) -> Ids:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self)))
        ids = np.asarray(rows).astype(np.int64, casting="same_kind")
        if ((ids < 0) | (ids >= len(self))).any():  # before any other rank hears of them
            raise IndexError(f"{self._name} has only the rows 0 to {len(self) - 1}")
        return ids
