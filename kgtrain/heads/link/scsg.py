"""Steps on the CPU whose gradients are corrected by a snapshot's: SCSG, and SVRG."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kgtrain.config.cost import keeps_gradients
from kgtrain.config.options import VarianceSettings
from kgtrain.core.arrays import Floats, Ids, Rows
from kgtrain.heads.link.sampler import Batch
from kgtrain.heads.steps import BatchLoss, HostSteps
from kgtrain.kernels.cpu.variance import correct
from kgtrain.storage.tables import (
    GradientBlock,
    Gradients,
    GradientSpec,
    GradientSpecs,
    allocate,
    cleared,
    folded,
)

ByTable = dict[str, GradientBlock]
# Adds the gradients of the megabatch's batch of that number.
GradientOf = Callable[[int, Gradients], object]
_BATCHES_KEPT = 32


def _last_blocks(blocks: GradientSpecs) -> dict[str, GradientSpec]:
    return {spec.table: spec for spec in blocks.values()}


def gradient_bytes(blocks: GradientSpecs) -> int:
    return sum(4 * spec.capacity * spec.width for spec in _last_blocks(blocks).values())


class Total:
    """The sum of up to `count` gradients, for tables of so many `rows`."""

    def __init__(self, blocks: GradientSpecs, rows: Mapping[str, int], count: int) -> None:
        self.sums: ByTable = {
            table: GradientBlock(replace(spec, capacity=min(rows[table], count * spec.capacity)))
            for table, spec in _last_blocks(blocks).items()
        }
        # Of the gradients that touch each row of the sums.
        self.counts = {t: np.zeros(b.spec.capacity, np.float32) for t, b in self.sums.items()}

    def clear(self) -> None:
        for table, block in self.sums.items():
            block.clear()
            self.counts[table].fill(0)

    def add(self, gradient: ByTable) -> None:
        for table, block in gradient.items():
            self.counts[table][self.sums[table].absorb(block)] += 1

    def slots(self, table: str, ids: Ids) -> Ids:
        return self.sums[table].claim(ids)[0]


class Snapshot:
    """v = g(x) - g(snapshot) + the mean of g(snapshot) over the batches that touch the row.

    Unless it `keeps` each batch's gradient, it computes that again when it is needed.
    """

    def __init__(
        self, blocks: GradientSpecs, rows: Mapping[str, int], count: int, keeps: bool
    ) -> None:
        self.total, self._count, self._keeps = Total(blocks, rows, count), count, keeps
        spare, last = allocate(blocks), {spec.table: name for name, spec in blocks.items()}
        self._buffers = [
            spare | {name: GradientBlock(blocks[name]) for name in last.values()}
            for _ in range(count if keeps else 1)
        ]

    def take(self, gradient_of: GradientOf) -> None:
        """Unless it keeps them, `gradient_of` must give the same gradients until the next call."""
        self._gradient_of, self._kept = gradient_of, []
        self.total.clear()
        for number in range(self._count):
            self._kept.append(self._computed(number))
            self.total.add(self._kept[-1])

    def _computed(self, number: int) -> ByTable:
        self._gradient_of(number, buffer := cleared(self._buffers[number * self._keeps]))
        return folded(buffer)

    def correct(self, number: int, gradients: Gradients) -> None:
        """Those of the batch of that number, in place."""
        if self._count == 1:  # nothing would change, but that a row's updates became one
            return
        then = self._kept[number] if self._keeps else self._computed(number)
        for table, block in folded(gradients).items():
            assert np.array_equal(block.ids, then[table].ids), "a batch meets its rows in one order"
            sums, slots = self.total.sums[table].sums, self.total.slots(table, block.ids)
            counts = self.total.counts[table]
            correct(block.sums, block.squares, then[table].sums, sums, slots, counts)


class Scsg:
    """One worker's snapshots, of its own batches, of which an `epoch` has so many."""

    def __init__(
        self,
        settings: VarianceSettings,
        tables: Mapping[str, Floats],
        blocks: GradientSpecs,
        epoch: int,
        beat: Callable[[], None],
    ) -> None:
        self._tables, self._beat = tables, beat
        self.count, self._interval = settings.sizes(epoch)
        unit = 1 if settings.is_svrg else self._interval
        self.first = -(-(settings.vr_from_epoch - 1) * epoch // unit) * unit
        model_bytes = sum(table.nbytes for table in tables.values())
        self._keeps = keeps_gradients(self.count * gradient_bytes(blocks), model_bytes)
        rows = {name: len(table) for name, table in tables.items()}
        self.snapshot = Snapshot(blocks, rows, self.count, self._keeps)
        self._copies: dict[str, Floats] = {}

    def place(self, step: int) -> tuple[int, range, int]:
        """The step's snapshot, the sampler's steps that make its megabatch, and its own place.

        Places go on across snapshots, or a short interval would only ever take the same side.
        """
        number = (taken := step - self.first) // self._interval
        start = self.first + number * self.count
        return number, range(start, start + self.count), taken % self.count

    def take(self, loss: BatchLoss, batch_of: Callable[[int], Batch]) -> None:
        if not self._keeps:
            self._copies.clear()
            self._copies |= {name: table.copy() for name, table in self._tables.items()}
        tables = self._copies or self._tables

        def gradient_of(number: int, out: Gradients) -> None:
            needs = loss.needs(batch := batch_of(number))
            loss.step(batch, {name: Rows(tables[name], ids) for name, ids in needs.items()}, out)
            self._beat()

        self.snapshot.take(gradient_of)


@dataclass(eq=False)
class ScsgSteps(HostSteps):
    """A batch follows from its number, so its negatives are the same at both points."""

    scsg: Scsg

    def __post_init__(self) -> None:
        # Each is asked for twice, and a megabatch may span two of the sampler's draws.
        self.batches = lru_cache(min(self.scsg.count, _BATCHES_KEPT))(self.batches)
        self._taken = -1

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        if step is None or step < self.scsg.first:
            return super().take(step, upcoming, lr)
        store, loss = self.store, self.loss
        number, megabatch, place = self.scsg.place(step)
        if number != self._taken:
            store.flush()
            self.scsg.take(loss, lambda k: self._batch(megabatch[k]))
            self._taken = number
        batch, gradients = self._batch(megabatch[place]), store.blank()
        self._losses = loss.step(batch, store.pull(loss.needs(batch)), gradients)
        self.timers.enter("update")
        self.scsg.snapshot.correct(place, gradients)
        self.timers.enter("update")  # again, if that has computed a gradient
        store.push(gradients, lr)

    def _batch(self, step: int) -> Batch:
        self.timers.enter("sample")
        return self.batches(step)
