"""Tables in host memory, which the workers of all GPUs share and update without locks."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core.arrays import Ids, Triples, blocks_of
from kgtrain.distributed.group import Group
from kgtrain.heads.link.device_layout import StepLayout
from kgtrain.heads.link.loss import damping
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu.rows import gather
from kgtrain.storage.staged import Push, Round, StagedSteps


def owned_rows(
    settings: Settings, layout: StepLayout, edges: Triples, group: Group
) -> dict[str, Ids]:
    """Under --rel_part, the rows of the relations that no other worker reads."""
    if not settings.train.rel_part or (settings.loss.relation_prediction and group.size > 1):
        return {}
    directions = 1 + settings.model.inverse_relations
    mine = np.zeros(layout.specs[RELATIONS].rows // directions, np.int64)
    for block in blocks_of(edges):
        mine[block[:, 1]] = 1
    group.sum(readers := mine.copy())
    ids = np.flatnonzero(np.tile(mine & (readers == 1), directions))
    return {name: ids for name in layout.specs if name != ENTITIES}


class MixedSteps(StagedSteps):
    """Even a step that is not overlapped has most of its copies sent while the last computes."""

    _mends = True

    @cached_property
    def _threads(self) -> Threads:
        return Threads(self._settings.compute.num_thread)

    def _pull(self, due: Round) -> None:
        for name, (ids, rows) in due.copies.items():
            rows.copy_(self._gathered(name, ids), non_blocking=True)

    def _mend(self, due: Round, done: Round) -> None:
        for name, (ids, rows) in due.copies.items():
            stale = np.flatnonzero(np.isin(ids, done.copies[name].keys, assume_unique=True))
            fresh = self._gathered(name, ids[stale]).to(self._device.place, non_blocking=True)
            rows.index_copy_(0, self._device.send(stale), fresh)

    def _push(self, done: Round) -> None:
        def fetched(values: Tensor) -> Tensor:
            return self._device.pinned(values.shape).copy_(values, non_blocking=True)

        pushes = [p._replace(sums=fetched(p.sums), squares=fetched(p.squares)) for p in done.pushes]
        self._device.wait()
        for push in pushes:
            self._update(push, done.lr)

    def _update(self, push: Push, lr: float) -> None:
        table, ids = self._homes[push.update.table], push.keys
        sums, squares = push.sums.numpy(), push.squares.numpy()
        factor = damping(push.update.table, self._settings)
        self._shared(
            len(ids), lambda at: table.update(ids[at], sums[at], squares[at], False, factor, lr)
        )

    def _gathered(self, name: str, ids: Ids) -> Tensor:
        values = self._homes[name].values.array
        staged = self._device.pinned((len(ids), values.shape[1]))
        out = staged.numpy()
        self._shared(len(ids), lambda at: gather(values, ids[at], out[at]))
        return staged

    def _shared(self, rows: int, work: Callable[[slice], None]) -> None:
        count = self._threads.count
        self._threads.map(
            work, [slice(k * rows // count, (k + 1) * rows // count) for k in range(count)]
        )
