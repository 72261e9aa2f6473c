"""Stores for a device whose rows lie elsewhere. Copies come, and gradients go, on its side stream.

A table on the device is the rows that it keeps, and then a buffer of copies for each slot.
Only the main stream touches the first, and a buffer is filled while the other slot computes.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.core.arrays import Ids, find
from kgtrain.distributed.group import Group, all_to_all_counts
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu.rows import gather
from kgtrain.kernels.cuda import runs
from kgtrain.kernels.cuda.updates import Merged, Runs, Update, damped
from kgtrain.storage.device import (
    Batches,
    DeviceBatch,
    DevicePlan,
    DeviceStore,
    Homes,
    to_device,
    to_host,
)
from kgtrain.storage.shards import Shards
from kgtrain.storage.tables import Needs

_KEYS_AT_ONCE, _MOST_ROUNDS = 1 << 17, 32  # that are planned together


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
    """What travels for one round."""

    batch: DeviceBatch
    words: Ids  # of the batch, in terms of places on the device
    copies: dict[str, _Copies]
    pushes: list[_Push]
    lr: float = 0.0
    # On shards, for each of those: the rows that are this rank's to ask for, and to serve, by rank.
    counts: Sequence[tuple[Ids, Ids]] = ()
    # The places of the rows that it serves, and then the `Runs` of each push that it gets.
    served: Sequence[Any] = ()


class StagedStore(DeviceStore, ABC):
    is_resident = False
    _next: _Transfer | None = None  # whose copies are on their way
    _last: _Transfer | None = None  # whose gradients are yet to go

    def __init__(self, homes: Homes, plan: DevicePlan) -> None:
        super().__init__(homes, plan)
        self._ahead: deque[_Transfer] = deque()  # of the rounds after `_next`
        self.window = min(max(_KEYS_AT_ONCE // sum(self.layout.reads.values()), 1), _MOST_ROUNDS)

    def pull(self, number: int, batches: Batches) -> None:
        self._round = number
        if self._next is None:
            self.device.join()
            self._next = self._fetched(number, batches)
        self._now, self._next = self._next, None
        self.device.join()

    def push(self, lr: float, batches: Batches) -> None:
        self._now.lr = lr
        self._settle()
        self._last = self._now
        if self._plan.overlaps:
            self._next = self._fetched(self._round + 1, batches)
        else:
            self._push_at_once(batches)

    def flush(self) -> None:
        self.device.join()
        self._settle()
        self.device.join()  # another head's collectives must not run beside these

    def _push_at_once(self, batches: Batches) -> None:
        self.flush()

    def _settle(self) -> None:
        last, self._last = self._last, None
        if last:
            with self.device.aside():
                self._send(last)

    def _fetched(self, number: int, batches: Batches) -> _Transfer:
        if not self._ahead:
            self._ahead += self.planned([*map(batches, range(number, number + self.window))])
        with self.device.aside():
            self._load((due := self._ahead.popleft()).batch, due.words)
            self._fetch(due)
        return due

    def planned(self, batches: list[DeviceBatch]) -> list[_Transfer]:
        """Give each row of these batches a place on the device."""
        keys, orders = {}, {}
        for name, kept in self._kept.items():
            keys[name] = self._keys(name, ids := np.stack([each.ids[name] for each in batches]))
            if len(kept):
                at, is_kept = find(kept, ids)
                keys[name] = np.where(is_kept, at - len(kept), keys[name])
            orders[name] = runs.stable_order(keys[name])
        return [
            self._placed(batch, *({n: each[n][k] for n in each} for each in (keys, orders)))
            for k, batch in enumerate(batches)
        ]

    def _placed(self, batch: DeviceBatch, keys: Needs, orders: Needs) -> _Transfer:
        places, copies, firsts, pushes = {}, {}, {}, []
        for name, own in keys.items():
            kept, values = len(self._kept[name]), self.tables[name].values
            firsts[name] = first = kept + batch.turn * (values.shape[0] - kept) // 2
            places[name], copied = np.empty_like(own), np.empty_like(own)
            count = runs.place_copies(own, orders[name], kept, first, places[name], copied)
            copies[name] = _Copies(copied[:count], values[first : first + count])
        words, distinct = runs.pack(self.layout, places, orders)
        for update, at, out in zip(
            self.layout.updates, distinct, self._merged[batch.turn], strict=True
        ):
            first = firsts[update.table]
            part = slice(int(at.searchsorted(first)), len(at))  # the kept rows come first
            own = copies[update.table].keys.take(at[part] - first)
            pushes.append(_Push(update, own, out.sums[part], out.squares[part]))
        return _Transfer(batch, words, copies, pushes)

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

    def _push_at_once(self, batches: Batches) -> None:
        """The next copies still travel while this step computes. Those it changes travel again."""
        self._next, device = self._fetched(self._round + 1, batches), self.device
        self.flush()
        with device.aside():
            for name, (ids, rows) in self._next.copies.items():
                stale = np.flatnonzero(find(self._now.copies[name].keys, ids)[1])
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

    Ids go between the hosts, for many rounds at once, and rows and gradients between the devices.
    Each host so knows the size of every exchange without asking its device.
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

    def planned(self, batches: list[DeviceBatch]) -> list[_Transfer]:
        transfers = super().planned(batches)
        parts = [
            [c.keys for c in t.copies.values()] + [p.keys for p in t.pushes] for t in transfers
        ]
        routes = iter(self._routes([keys for own in parts for keys in own]))
        for transfer, own in zip(transfers, parts, strict=True):
            asked, served, places = zip(*islice(routes, len(own)), strict=True)
            transfer.counts, pulls = [*zip(asked, served, strict=True)], len(transfer.copies)
            transfer.served = [*places[:pulls], *(p for of in places[pulls:] for p in _runs(of))]
        return transfers

    def _routes(self, parts: list[Ids]) -> Iterator[tuple[Ids, Ids, Ids]]:
        """Tell the owners of these keys. For each part: the counts both ways, and what came."""
        group, bounds = self._group, np.arange(self._group.size + 1) << 32
        starts = np.array([keys.searchsorted(bounds) for keys in parts], np.int64)
        asked = starts[:, 1:] - starts[:, :-1]
        outgoing, start = _transposed(np.concatenate(parts), asked), perf_counter()
        served = all_to_all_counts(group, np.ascontiguousarray(asked.T))
        incoming = np.empty(served.sum(), np.uint32)  # the lower half of a key is its place
        group.exchange(outgoing.astype(np.uint32), asked.sum(0), incoming, served.sum(1))
        self._waited += perf_counter() - start
        places, ends = _transposed(incoming.astype(np.int64), served), served.sum(0).cumsum()
        by_part = (places[first:last] for first, last in pairwise([0, *ends.tolist()]))
        return zip(asked, served.T, by_part, strict=True)

    def _fetch(self, due: _Transfer) -> None:
        due.served = self.device.send(np.concatenate(due.served)).split([*map(len, due.served)])
        pulls = zip(due.copies.items(), due.counts, due.served, strict=False)
        for (name, copies), (asked, served), places in pulls:
            rows = self._own[name].values.index_select(0, places)
            self._exchange(rows, served, copies.rows, asked)

    def _send(self, done: _Transfer) -> None:
        lr, pulls = self.device.zeros().fill_(done.lr), len(done.copies)
        parts = iter(done.served[pulls:])
        for push, (asked, served) in zip(done.pushes, done.counts[pulls:], strict=True):
            own = Runs(*islice(parts, len(Runs._fields)))
            outgoing = torch.cat([push.sums, push.squares[:, None]], 1)
            incoming = outgoing.new_empty((len(own.order), outgoing.shape[1]))
            self._exchange(outgoing, asked, incoming, served)
            if len(incoming):
                self._update(push.update, own, incoming, lr)

    def _update(self, update: Update, own: Runs, incoming: Tensor, lr: Tensor) -> None:
        """Adagrad takes the sum over the ranks as one update."""
        table = self._own[update.table]
        whole = Update(update.table, slice(0, len(incoming)), update.once)

        def merged(values: Tensor) -> Merged:
            count, values = len(own.ids), values.contiguous()
            out = Merged(values.new_empty((count, values.shape[1])), *values.new_empty((2, count)))
            self.kernels.merge(whole, values, table.values, own, out)
            return out

        total = merged(incoming[:, :-1])
        if not update.once and table.state.ndim == 1:
            total = total._replace(squares=merged(incoming[:, -1:]).sums[:, 0])
            total = damped(total, table.state[own.ids], update.damping)
        self.kernels.adagrad(table, own.ids, total, lr)

    def _exchange(self, outgoing: Tensor, sent: Ids, incoming: Tensor, due: Ids) -> None:
        self._group.exchange_on_device(outgoing, sent, incoming, due)
        self._sent += 4 * outgoing.shape[1] * int(sent.sum() - sent[self._group.rank])


def _transposed(values: Ids, sizes: Ids) -> Ids:
    runs.transpose_blocks(values, sizes, out := np.empty_like(values), np.empty_like(sizes[0]))
    return out


def _runs(places: Ids) -> tuple[Ids, Ids, Ids]:
    """The parts of their `Runs`, with no slot to spare."""
    size, out = len(places), np.empty(3 * len(places) + 1, np.int64)
    count = runs.list_runs(places, runs.stable_order(places), 0, size, out)
    return out[:size], out[size:][: count + 1], out[2 * size + 1 :][:count]
