"""What the loop asks of a worker's steps, and how they are taken on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kgtrain.core.arrays import Ids, Rows
from kgtrain.core.timers import Timers
from kgtrain.storage.gradients import Gradients
from kgtrain.storage.tables import LocalStore, Needs, Store


class Steps(ABC):
    """A sampler, a store and a loss at work together."""

    store: Store = Store()  # this one has no rows
    precision: str  # of products
    is_queued = False  # a device takes them later, so to ask for their losses is to wait
    refresh_seconds = 0.0  # that `refresh` may take

    def begin(self, rounds: int) -> None:  # noqa: B027
        """Get ready, together with the other workers, to go on after so many rounds."""

    @abstractmethod
    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        """Take a round. A worker with no step in it, or in the next, still serves its rows."""

    @abstractmethod
    def losses(self) -> dict[str, float]:
        """Their sums since the last call, which is at every step unless they are queued."""

    def flush(self) -> None:
        self.store.flush()

    def publish(self) -> None:
        self.store.publish()

    def refresh(self, is_cancelled: Callable[[], bool] = bool) -> bool:
        """Publish, and work out what else scoring needs. All workers call it, and get one result.

        That is False if they left off, because one of them was cancelled.
        """
        self.publish()
        return True

    @property
    def traffic(self) -> tuple[int, float] | None:
        return self.store.traffic


class BatchLoss(Protocol):
    def needs(self, batch: Any) -> dict[str, Ids]:
        """The ids that the batch reads in each table."""

    def step(self, batch: Any, rows: Mapping[str, Rows], out: Gradients) -> dict[str, float]:
        """Add the batch's gradients into `out`. Returns named losses, "loss" among them."""


@dataclass(eq=False)
class HostSteps(Steps):
    batches: Callable[[int], Any]  # by step
    store: LocalStore = field()  # with no default
    loss: BatchLoss
    timers: Timers
    precision: str

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        batches, store, loss, timers = self.batches, self.store, self.loss, self.timers

        def later() -> Needs:
            return {} if upcoming is None else loss.needs(batches(upcoming))

        timers.enter("sample")
        batch = None if step is None else batches(step)
        needs = {} if batch is None else loss.needs(batch)
        timers.enter("update")
        rows, gradients = store.pull(needs, later), store.blank()
        timers.enter("forward")
        self._losses = {} if batch is None else loss.step(batch, rows, gradients)
        timers.enter("update")
        store.push(gradients, lr)

    def losses(self) -> dict[str, float]:
        return self._losses
