"""Stores for a device whose rows lie elsewhere. Copies come, and gradients go, on its side stream.

A table on the device is the rows that it keeps, and then a buffer of copies for each slot.
Only the main stream touches the first, and a buffer is filled while the other slot computes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.core.arrays import NO_IDS, Ids
from kgtrain.distributed.group import Group, all_to_all
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu.rows import gather
from kgtrain.kernels.cuda.updates import Merged, Runs, Update, damped
from kgtrain.storage.device import (
    DeviceBatch,
    DevicePlan,
    DeviceStore,
    NextBatch,
    to_device,
    to_host,
)
from kgtrain.storage.shards import Route, Shards


class _Copies(NamedTuple):
    keys: Ids  # distinct and rising
    rows: Tensor  # on the device, to be filled


class _Push(NamedTuple):
    update: Update
    keys: Ids  # distinct and rising
    sums: Tensor
    squares: Tensor


@dataclass
class _Transfer:
    """What travels for one round: nothing of this worker's own, if it has no step there."""

    copies: dict[str, _Copies]
    pushes: list[_Push]
    lr: float = 0.0
    routes: Sequence[tuple[Route, Route]] = ()  # on shards: of this rank's rows, and the others'


class StagedStore(DeviceStore, ABC):
    is_resident = False
    _next: _Transfer | None = None  # whose copies are on their way
    _last: _Transfer | None = None  # whose gradients are yet to go

    def pull(self, batch: NextBatch) -> None:
        if self._next is None:
            self.device.join()
            self._next = self._fetched(batch)
        self._now, self._next = self._next, None
        self.device.join()

    def push(self, lr: float, upcoming: NextBatch) -> None:
        self._now.lr = lr
        self._settle()
        self._last = self._now
        if self._plan.overlaps:
            self._next = self._fetched(upcoming)
        else:
            self._push_at_once(upcoming)

    def flush(self) -> None:
        self.device.join()
        self._settle()

    def _push_at_once(self, upcoming: NextBatch) -> None:
        self.flush()

    def _settle(self) -> None:
        last, self._last = self._last, None
        if last:
            with self.device.aside():
                self._send(last)

    def _fetched(self, batch: NextBatch) -> _Transfer:
        with self.device.aside():
            planned = self._planned(due) if (due := batch()) else self._empty()
            self._fetch(planned)
        return planned

    def _empty(self) -> _Transfer:
        copies = {name: _Copies(NO_IDS, table.values[:0]) for name, table in self.tables.items()}
        merged = zip(self.layout.updates, self._merged[0], strict=True)
        return _Transfer(copies, [_Push(u, NO_IDS, m.sums[:0], m.squares[:0]) for u, m in merged])

    def _planned(self, batch: DeviceBatch) -> _Transfer:
        """Give each row of the batch a place on the device, and send the batch in those terms."""
        places, copies, firsts, pushes, layout = {}, {}, {}, [], self.layout
        for name, ids in batch.ids.items():
            kept, wanted, values = self._kept[name], ids.numpy(), self.tables[name].values
            at, is_copied = np.searchsorted(kept, wanted), ~np.isin(wanted, kept)
            keys, copy = np.unique(self._keys(name, wanted[is_copied]), return_inverse=True)
            firsts[name] = first = len(kept) + batch.turn * (len(values) - len(kept)) // 2
            at[is_copied] = first + copy
            places[name] = torch.from_numpy(at)
            copies[name] = _Copies(keys, values[first : first + len(keys)])
        self._load(batch, (words := layout.pack(places)).numpy())
        _, runs = layout.unpack(words)
        for update, run, out in zip(layout.updates, runs, self._merged[batch.turn], strict=True):
            at = run.ids.numpy()[run.ids.numpy() >= 0] - firsts[update.table]
            part = slice(int(np.sum(at < 0)), len(at))  # the kept rows come first
            keys = copies[update.table].keys[at[part]]
            pushes.append(_Push(update, keys, out.sums[part], out.squares[part]))
        return _Transfer(copies, pushes)

    def _keys(self, table: str, ids: Ids) -> Ids:
        """One for each id, in whose order the copies are to lie."""
        return ids

    @abstractmethod
    def _fetch(self, due: _Transfer) -> None:
        """Fill its copies."""

    @abstractmethod
    def _send(self, done: _Transfer) -> None:
        """Apply its gradients."""


class HostStagedStore(StagedStore):
    """Tables in host memory, which the workers of all GPUs share and update without locks."""

    @cached_property
    def _threads(self) -> Threads:
        return Threads(self._plan.compute.num_thread)

    def _push_at_once(self, upcoming: NextBatch) -> None:
        """The next copies still travel while this step computes. Those it changes travel again."""
        self._next, device = self._fetched(upcoming), self.device
        self.flush()
        with device.aside():
            for name, (ids, rows) in self._next.copies.items():
                changed = self._now.copies[name].keys
                stale = np.flatnonzero(np.isin(ids, changed, assume_unique=True))
                fresh = self._gathered(name, ids[stale]).to(device.place, non_blocking=True)
                rows.index_copy_(0, device.send(stale), fresh)

    def _fetch(self, due: _Transfer) -> None:
        for name, (ids, rows) in due.copies.items():
            rows.copy_(self._gathered(name, ids), non_blocking=True)

    def _send(self, done: _Transfer) -> None:
        def fetched(values: Tensor) -> Tensor:
            return self.device.pinned(values.shape).copy_(values, non_blocking=True)

        pushes = [p._replace(sums=fetched(p.sums), squares=fetched(p.squares)) for p in done.pushes]
        self.device.wait()
        for push in pushes:
            self._update(push, done.lr)

    def _update(self, push: _Push, lr: float) -> None:
        table, ids, damping = self._homes[push.update.table], push.keys, push.update.damping
        sums, squares = push.sums.numpy(), push.squares.numpy()
        self._in_parts(
            len(ids), lambda at: table.update(ids[at], sums[at], squares[at], False, damping, lr)
        )

    def _gathered(self, name: str, ids: Ids) -> Tensor:
        values = self._homes[name].values.array
        staged = self.device.pinned((len(ids), values.shape[1]))
        self._in_parts(len(ids), lambda at: gather(values, ids[at], staged.numpy()[at]))
        return staged

    def _in_parts(self, rows: int, work: Callable[[slice], None]) -> None:
        count = self._threads.count
        parts = [slice(k * rows // count, (k + 1) * rows // count) for k in range(count)]
        self._threads.map(work, parts)


class ShardedDeviceStore(StagedStore):
    """Shards on devices, which only the side stream touches.

    Ids go between the hosts, and rows and gradients between the devices. Each host so knows the
    size of every exchange without asking its device.
    """

    def __init__(self, shards: Shards, plan: DevicePlan, group: Group) -> None:
        group.link_devices(plan.device.place, plan.compute.hang_timeout)
        homes = {name: shard.table for name, shard in shards.items()}
        super().__init__(homes, plan._replace(kept={}))
        self._own = {name: to_device(table, self.device) for name, table in homes.items()}
        self._shards, self._group, self._sent, self._waited = shards, group, 0, 0.0

    @property
    def traffic(self) -> tuple[int, float]:
        return self._sent, self._waited

    def publish(self) -> None:
        self.device.join()
        for name, table in self._own.items():
            to_host(table, self._homes[name])

    def _keys(self, table: str, ids: Ids) -> Ids:
        return self._shards[table].keys(ids)

    def _fetch(self, due: _Transfer) -> None:
        pulled = [copies.keys for copies in due.copies.values()]
        due.routes = self._routes(pulled + [push.keys for push in due.pushes])
        for (name, copies), (mine, theirs) in zip(due.copies.items(), due.routes, strict=False):
            rows = self._own[name].values.index_select(0, self.device.send(theirs.places))
            self._exchange(rows, theirs.counts, copies.rows, mine.counts)

    def _send(self, done: _Transfer) -> None:
        lr = self.device.zeros().fill_(done.lr)
        for push, (mine, theirs) in zip(done.pushes, done.routes[len(done.copies) :], strict=True):
            outgoing = torch.cat([push.sums, push.squares[:, None]], 1)
            incoming = outgoing.new_empty((len(theirs.places), outgoing.shape[1]))
            self._exchange(outgoing, mine.counts, incoming, theirs.counts)
            if len(incoming):
                self._update(push.update, theirs.places, incoming, lr)

    def _update(self, update: Update, places: Ids, incoming: Tensor, lr: Tensor) -> None:
        """Adagrad takes the sum over the ranks as one update."""
        table, whole = self._own[update.table], Update("", slice(0, len(places)), update.once)
        planned = Runs.of(torch.from_numpy(places), len(np.unique(places)))
        runs = Runs(*self.device.send(torch.cat(planned).numpy()).split([*map(len, planned)]))

        def merged(values: Tensor) -> Merged:
            count, values = len(runs.ids), values.contiguous()
            out = Merged(values.new_empty((count, values.shape[1])), *values.new_empty((2, count)))
            self.kernels.merge(whole, values, values, runs, out)
            return out

        total = merged(incoming[:, :-1])
        if not update.once and table.state.ndim == 1:
            total = total._replace(squares=merged(incoming[:, -1:]).sums[:, 0])
            total = damped(total, table.state[runs.ids], update.damping)
        self.kernels.adagrad(table, runs.ids, total, lr)

    def _routes(self, sections: list[Ids]) -> list[tuple[Route, Route]]:
        """Tell the owners of each section's keys. Each goes with its section and its sender."""
        keys, group, start = np.concatenate(sections), self._group, perf_counter()
        numbers = np.repeat(np.arange(len(sections)), [*map(len, sections)])
        came = all_to_all(group, numbers << 48 | group.rank << 32 | keys & 0xFFFFFFFF, keys >> 32)
        self._waited += perf_counter() - start
        numbers, came = np.divmod(came, 1 << 48)
        return [
            (Route.of(section, group.size), Route.of(came[numbers == number], group.size))
            for number, section in enumerate(sections)
        ]

    def _exchange(self, outgoing: Tensor, sent: Ids, incoming: Tensor, due: Ids) -> None:
        self._group.exchange_on_device(outgoing, sent, incoming, due)
        self._sent += 4 * outgoing.shape[1] * int(sent.sum() - sent[self._group.rank])
