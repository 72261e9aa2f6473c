"""Steps on the CPU whose gradients are corrected by a snapshot's: SCSG, and SVRG."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from kgtrain.arrays import Floats, Rows
from kgtrain.heads.link import Head
from kgtrain.heads.steps import HostSteps
from kgtrain.options import VarianceSettings
from kgtrain.recipes.cost import keeps_gradients
from kgtrain.sampling.batches import Batch
from kgtrain.store.gradients import BlockSpec, Gradients
from kgtrain.store.stores import Store
from kgtrain.timers import Timers
from kgtrain.variance.snapshot import Snapshot, gradient_bytes

_BATCHES_KEPT = 32


class Scsg:
    """One worker's snapshots, of its own batches, of which an `epoch` has so many."""

    def __init__(
        self,
        settings: VarianceSettings,
        tables: Mapping[str, Floats],
        blocks: dict[str, BlockSpec],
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

    def take(self, head: Head, batch_of: Callable[[int], Batch]) -> None:
        if not self._keeps:
            self._copies.clear()
            self._copies |= {name: table.copy() for name, table in self._tables.items()}
        tables = self._copies or self._tables

        def slope(number: int, out: Gradients) -> None:
            needs = head.needs(batch := batch_of(number))
            head.step(batch, {name: Rows(tables[name], ids) for name, ids in needs.items()}, out)
            self._beat()

        self.snapshot.take(slope)


class ScsgSteps(HostSteps):
    """A batch follows from its number, so its negatives are the same at both points."""

    def __init__(
        self,
        batches: Callable[[int], Batch],
        store: Store,
        head: Head,
        timers: Timers,
        precision: str,
        scsg: Scsg,
    ) -> None:
        # Each is asked for twice, and a megabatch may span two of the sampler's draws.
        super().__init__(
            lru_cache(min(scsg.count, _BATCHES_KEPT))(batches), store, head, timers, precision
        )
        self._scsg, self._taken = scsg, -1

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        if step is None or step < self._scsg.first:
            return super().take(step, upcoming, lr)
        store, head = self._store, self._head
        number, megabatch, place = self._scsg.place(step)
        if number != self._taken:
            store.flush()
            self._scsg.take(head, lambda k: self._batch(megabatch[k]))
            self._taken = number
        batch, gradients = self._batch(megabatch[place]), store.blank()
        self._losses = head.step(batch, store.open(head.needs(batch)), gradients)
        self._timers.enter("update")
        self._scsg.snapshot.correct(place, gradients)
        self._timers.enter("update")  # again, if that has computed a gradient
        store.apply(gradients, lr)

    def _batch(self, step: int) -> Batch:
        self._timers.enter("sample")
        return self._batches(step)
