"""What a head gives the loop: its steps, alone or with another's, and a probe for diagnostics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, Ids, Rows
from kgtrain.core.timers import Timers
from kgtrain.data.edges import EdgeSampler
from kgtrain.storage.tables import Gradients, GradientSpec, LocalStore, Needs, Store

Random = np.random.Generator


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
        """Their sums since the last call, "loss" among them. Every step calls, unless queued."""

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
        store.allow_early_updates(gradients, lr)
        timers.enter("forward")
        self._losses = {} if batch is None else loss.step(batch, rows, gradients)
        timers.enter("update")
        store.push(gradients, lr)

    def losses(self) -> dict[str, float]:
        return self._losses


class JointSteps(Steps):
    """The second head, whose steps may cost far more, joins only some rounds.

    Adagrad and Adam both cancel the scale of a loss, so a head's weight scales its rate.
    """

    def __init__(self, settings: Settings, heads: Mapping[str, Steps], mix: Callable[[], None]):
        self._settings, self._is_sharded, self._mix = settings.joint, settings.shards.sharded, mix
        self._names, (self._first, self._second) = [*heads], heads.values()
        self.precision, self.is_queued = self._first.precision, self._first.is_queued
        self.store, self._rounds, self._unread = self._first.store, 0, 0
        self._is_mixed = False

    def begin(self, rounds: int) -> None:
        self._rounds = rounds
        self._first.begin(rounds)
        self._second.begin(rounds)
        self.refresh_seconds = self._first.refresh_seconds + self._second.refresh_seconds

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        self._first.take(step, upcoming, lr * self._settings.link_weight)
        number, turn = divmod(self._rounds, self._settings.retrieval_interval)
        if turn == 0:
            if self._is_sharded:  # whose exchanges must not run beside the other head's
                self._first.flush()
            rate = lr * self._settings.retrieval_weight
            self._second.take(None if step is None else number, None, rate)
            self._second.flush()
        self._rounds, self._unread = self._rounds + 1, self._unread + (step is not None)
        self._is_mixed = False

    def losses(self) -> dict[str, float]:
        """The second head's latest stands for each step."""
        losses, settings = self._first.losses(), self._settings
        both, self._unread = (losses["loss"], self._second.losses()["loss"] * self._unread), 0
        total = settings.link_weight * both[0] + settings.retrieval_weight * both[1]
        return losses | dict(zip(self._names, both, strict=True)) | {"loss": total}

    def flush(self) -> None:
        self._first.flush()

    def publish(self) -> None:
        self._first.publish()
        self._second.publish()

    def refresh(self, is_cancelled: Callable[[], bool] = bool) -> bool:
        is_fresh = self._first.refresh(is_cancelled) and self._second.refresh(is_cancelled)
        if is_fresh and not self._is_mixed:
            self._mix()
            self._is_mixed = True
        return self._is_mixed


class Point(Protocol):
    """Parameters and their optimiser's state, which nothing else sees."""

    @property
    def values(self) -> Mapping[str, Floats]: ...

    def add_gradients(self, batch: Any, out: Gradients) -> None:
        """Add the batch's gradients. A batch gives the same ones each time."""

    def update(self, gradients: Gradients, lr: float) -> None:
        """`lr` is the run's."""


class Probe(ABC):
    head: str
    has_chunks = True  # its batches are those of the batch settings
    settings: Settings
    edges: EdgeSampler  # all of training's
    entities: int
    triples: int  # in a batch
    turns: int  # the kinds of batch, which take turns
    blocks: dict[str, GradientSpec]
    rows: dict[str, int]  # of each table
    parts: dict[str, str]  # under which a table's figures are summed, unless it is all frozen

    @cached_property
    def is_sampled(self) -> bool:
        """Whether no entity comes twice among its negatives."""
        return self.settings.loss.softmax

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of a worker's batch, and of its negatives, by their flags."""
        batch = self.settings.batch
        return {"batch_size": batch.triples, "neg_sample_size": batch.neg_sample_size}

    @staticmethod
    def step_seconds(settings: Settings, facts: RunFacts) -> float:
        return cost.step_seconds(settings, facts)

    @abstractmethod
    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> Any:
        """Of triples (3, B). `rest` decides what is random beside the negatives."""

    @abstractmethod
    def point(self) -> Point:
        """A new one, where training stands."""
