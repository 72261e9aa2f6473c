"""Shards on devices. Ids go between the hosts, and rows and gradients between the devices.

Each host so knows the size of every exchange without asking its device.
"""

from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Ids
from kgtrain.core.timers import Timers
from kgtrain.distributed.group import Group, all_to_all
from kgtrain.heads.link.device_layout import StepLayout
from kgtrain.heads.link.loss import damping
from kgtrain.heads.link.sampler import Sampler
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.updates import DeviceTable, Merged, Runs, Update
from kgtrain.storage.shards import Shard
from kgtrain.storage.staged import Push, Round, StagedSteps


class _Route(NamedTuple):
    """Of one table's copies, or of one update's gradients."""

    mine: Ids  # how many of this rank's rows each rank owns
    theirs: Ids  # how many of each rank's rows this one owns
    places: Ids  # of those, here


class ShardedSteps(StagedSteps):
    """Only the side stream touches the shards. The host's stand still until they are published."""

    def __init__(
        self,
        settings: Settings,
        layout: StepLayout,
        shards: Mapping[str, Shard],
        group: Group,
        sampler: Sampler,
        device: Device,
        timers: Timers,
    ) -> None:
        homes = {name: shard.table for name, shard in shards.items()}
        super().__init__(settings, layout, homes, {}, sampler, device, timers)
        self._shards, self._group = shards, group
        self._own = {name: DeviceTable.of(table, device) for name, table in homes.items()}
        self._sent, self._waited = 0, 0.0

    @property
    def traffic(self) -> tuple[int, float]:
        return self._sent, self._waited

    def publish(self) -> None:
        self._device.join()
        for name, table in self._own.items():
            table.write_back(self._homes[name])

    def _keys(self, table: str, ids: Ids) -> Ids:
        shard = self._shards[table]
        return shard.placement.owners(ids) << 32 | shard.places(ids)

    def _pull(self, due: Round) -> None:
        pulled = [copies.keys for copies in due.copies.values()]
        due.routes = self._routes(pulled + [push.keys for push in due.pushes])
        for (name, copies), route in zip(due.copies.items(), due.routes, strict=False):
            rows = self._own[name].values.index_select(0, self._device.send(route.places))
            self._exchange(rows, route.theirs, copies.rows, route.mine)

    def _push(self, done: Round) -> None:
        lr = self._device.zeros().fill_(done.lr)
        for push, route in zip(done.pushes, done.routes[len(done.copies) :], strict=True):
            outgoing = torch.cat([push.sums, push.squares[:, None]], 1)
            incoming = outgoing.new_empty((len(route.places), outgoing.shape[1]))
            self._exchange(outgoing, route.mine, incoming, route.theirs)
            if len(incoming):
                self._update(push, route.places, incoming, lr)

    def _update(self, push: Push, places: Ids, incoming: Tensor, lr: Tensor) -> None:
        """Adagrad takes the sum over the ranks as one update."""
        name, once, kernels = push.update.table, push.update.once, self._step.kernels.rows
        planned = Runs.of(torch.from_numpy(places), len(np.unique(places)))
        runs = Runs(*self._device.send(torch.cat(planned).numpy()).split([*map(len, planned)]))

        def merged(values: Tensor) -> Merged:
            count, values = len(runs.ids), values.contiguous()
            out = Merged(values.new_empty((count, values.shape[1])), *values.new_empty((2, count)))
            kernels.merge(Update(name, slice(0, len(values)), once), values, values, runs, out)
            return out

        total = merged(incoming[:, :-1])
        if not once and self._own[name].state.ndim == 1:
            squares = merged(incoming[:, -1:]).sums[:, 0]
            # The kernel's step is shortened to that of `row_adagrad`.
            common = (total.sums.square().mean(1) - squares).clamp(min=0)
            state = self._own[name].state[runs.ids] + squares
            shares = state / (state + damping(name, self._settings) * common).clamp(min=1e-30)
            total = total._replace(sums=total.sums * shares.sqrt()[:, None], squares=squares)
        kernels.adagrad(self._own[name], runs.ids, total, lr)

    def _routes(self, sections: list[Ids]) -> list[_Route]:
        """Tell the owners of each section's keys."""
        keys, size, start = np.concatenate(sections), self._group.size, perf_counter()
        labels = (
            np.repeat(np.arange(len(sections)), [*map(len, sections)]) * size + self._group.rank
        )
        came = all_to_all(self._group, labels << 32 | keys & 0xFFFFFFFF, keys >> 32)
        self._waited += perf_counter() - start
        numbers, senders = np.divmod(came >> 32, size)
        return [
            _Route(
                np.bincount(section >> 32, minlength=size),
                np.bincount(senders[numbers == number], minlength=size),
                came[numbers == number] & 0xFFFFFFFF,
            )
            for number, section in enumerate(sections)
        ]

    def _exchange(self, outgoing: Tensor, sent: Ids, incoming: Tensor, due: Ids) -> None:
        self._group.exchange_on_device(outgoing, sent, incoming, due)
        self._sent += 4 * outgoing.shape[1] * int(sent.sum() - sent[self._group.rank])
