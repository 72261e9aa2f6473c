"""What the loop asks of a worker's steps, and how they are taken on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from kgtrain.core.timers import Timers
from kgtrain.heads.link.loss import BatchLoss
from kgtrain.heads.link.sampler import Batch
from kgtrain.storage.tables import Needs, Store


class Steps(ABC):
    """A sampler, a store and a head at work together."""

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

    def flush(self) -> None:  # noqa: B027
        """Leave no update waiting for the next round."""

    def publish(self) -> None:  # noqa: B027
        """After a flush, bring the host's tables up to date with any on a device."""

    def refresh(self, is_cancelled: Callable[[], bool] = bool) -> bool:
        """Publish, and work out what else scoring needs. All workers call it, and get one result.

        That is False if they left off, because one of them was cancelled.
        """
        self.publish()
        return True

    @property
    def traffic(self) -> tuple[int, float] | None:
        """Of a rank: the bytes sent so far, and the seconds spent waiting for the others."""
        return None


class HostSteps(Steps):
    def __init__(
        self,
        batches: Callable[[int], Batch],
        store: Store,
        head: BatchLoss,
        timers: Timers,
        precision: str,
    ) -> None:
        self._batches, self._store, self._head, self._timers = batches, store, head, timers
        self.precision = precision

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        batches, store, head, timers = self._batches, self._store, self._head, self._timers

        def later() -> Needs:
            return {} if upcoming is None else head.needs(batches(upcoming))

        timers.enter("sample")
        batch = None if step is None else batches(step)
        needs = {} if batch is None else head.needs(batch)
        timers.enter("update")
        rows, gradients = store.pull(needs, later), store.blank()
        timers.enter("forward")
        self._losses = {} if batch is None else head.step(batch, rows, gradients)
        timers.enter("update")
        store.push(gradients, lr)

    def losses(self) -> dict[str, float]:
        return self._losses

    def flush(self) -> None:
        self._store.flush()

    @property
    def traffic(self) -> tuple[int, float] | None:
        return getattr(self._store, "traffic", None)
