"""When a run ends or pauses for a checkpoint, and its learning rate on the way there."""

import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Self

import numpy as np

from kgtrain.config.options import CheckpointSettings, TrainSettings
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import Interrupted, log
from kgtrain.core.system import signals_handled
from kgtrain.distributed.group import Group
from kgtrain.kernels.cpu.jit import loading_seconds

_CLOCK_SECONDS = 2.0
# A wrapper such as `timeout` passes one signal to its child, and again to the whole group.
_ECHO_SECONDS = 0.1
_SECONDS_BETWEEN_LOOKS = 0.5
_LEAST_SECONDS = 120  # between checkpoints, if the user leaves that open
_TRAINING_PER_PAUSE = 60  # the next checkpoint waits for this many times as long as one takes
_BYTES_A_SECOND = 3e8  # of a disk, until a checkpoint has been timed


@dataclass(frozen=True)
class TrainerState:
    """Steps are those of all workers together, whose number may change.

    Samplers have no state to keep: a batch follows from the seed and the step.
    """

    steps: int
    end: int
    lr: float  # of the next step
    validated: int = 0  # the step of the last validation
    stalls: int = 0
    best_step: int = 0
    best: dict[str, float] = field(default_factory=dict)
    best_batches: list[float] = field(default_factory=list)  # its MRR on each part of the triples

    @classmethod
    def first(cls, settings: TrainSettings) -> Self:
        return cls(0, settings.steps, float(settings.lr))

    def replanned(self, settings: TrainSettings) -> Self:
        """With a new end, and the rate that a run planned so from the start would have here."""
        lr = settings.lr * (1 - settings.lr_decay * self.steps / max(1, settings.steps))
        return replace(self, end=settings.steps, lr=lr, stalls=0)


class Schedule:
    """Every worker has one, and changes it at the same steps.

    The run's steps are taken in rounds, one by each worker. The first and the last round may have
    none for some.
    """

    def __init__(
        self, group: Group, settings: TrainSettings, start: TrainerState, stride: int = 1
    ) -> None:
        self.group, self._rank, self._size, self._stride = group, group.rank, group.size, stride
        self._first, self._end = start.steps, start.end
        self.rounds = self._most_rounds = -(-start.end // group.size)
        self.step = start.steps // group.size if start.steps < start.end else self.rounds  # done
        self._lr, self._last_lr = start.lr, settings.lr * (1 - settings.lr_decay)
        self._is_stopped = False

    @property
    def is_on(self) -> bool:
        return self.step < self.rounds and not self._is_stopped

    @property
    def next_step(self) -> int | None:
        """This worker's in the next round, if that has one for it."""
        return self.step if self._first <= self.step * self._size + self._rank < self._end else None

    @property
    def steps(self) -> int:
        """This worker's, by the end."""
        return min(len(range(self._rank, self._end, self._size)), self.rounds)

    @property
    def is_cooled(self) -> bool:
        return self._lr <= self._last_lr

    @property
    def position(self) -> TrainerState:
        end = self._most_rounds if self.step < self.rounds else self.step
        return TrainerState(self._total(self.step), self._total(end), self._lr)

    def _total(self, rounds: int) -> int:
        return min(max(rounds * self._size, self._first), self._end)

    def aligned(self, step: int) -> int:
        """The first round from this one on that ends a stride, such as a snapshot's steps."""
        return -(-step // self._stride) * self._stride

    def advance(self) -> float:
        """Take a round. Its rate falls in a line to wherever the end now stands, with no jump."""
        lr = self._lr
        self._lr -= (lr - self._last_lr) / (self.rounds - self.step)
        self.step += 1
        return lr

    def expect(self, rounds: int) -> None:
        """Move the end, in either direction."""
        self.rounds = min(rounds, self._most_rounds)

    def end_by(self, rounds: int) -> None:
        self.rounds = self._most_rounds = min(rounds, self.rounds)

    def stop(self) -> None:
        """Leave off here, with the end where it is."""
        self._is_stopped = True


class Clock:
    """A task that keeps the end of the run before a deadline, going by the first worker's watch.

    `reserve` gives the seconds that the work after the last step will take.
    """

    def __init__(self, schedule: Schedule, deadline: float, reserve: Callable[[], float]) -> None:
        self._schedule, self._deadline, self._reserve = schedule, deadline, reserve
        self._start, self._first, self._next = time.monotonic(), schedule.step, 1
        self._loading = loading_seconds()

    def is_due(self, step: int) -> bool:
        return step >= self._next and step == self._schedule.aligned(step)

    def run(self, step: int) -> None:
        agreed, group = np.zeros(2, np.int64), self._schedule.group
        if group.rank == 0:
            now = time.monotonic()
            reserve = min(self._reserve(), (self._deadline - self._start) / 2)
            taken = step - self._first
            rate = taken / max(now - self._start - (loading_seconds() - self._loading), 1e-3)
            left = max(0.0, self._deadline - reserve - now) * rate
            # Early rates are rough, and near the end an error has no time left to be mended.
            agreed[:] = min(left, 2**50), min(taken, left / 4, _CLOCK_SECONDS * rate)
        group.sum(agreed)
        self._schedule.expect(step + int(agreed[0]))
        self._next = step + int(agreed[1])


class Stop:
    """The parent hears the signals. Workers get a copy of this, and see what it heard."""

    def __init__(self) -> None:
        self._heard = SharedArray.zeros((1,), np.int64)
        self._is_held, self._since = False, 0.0

    def is_asked(self) -> bool:
        return bool(self._heard.array[0])

    def listening(self) -> AbstractContextManager[None]:
        """In here a signal raises `Interrupted`, at once unless it is held."""
        return signals_handled(self._hear)

    def hold(self) -> None:
        """From now on there is work to lose."""
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        if self.is_asked():
            raise Interrupted(int(self._heard.array[0]))

    def _hear(self, number: int, _: object) -> None:
        if not self.is_asked():
            self._heard.array[0], self._since = number, time.monotonic()
            if not self._is_held:
                raise Interrupted(number)
            with suppress(OSError, RuntimeError):  # the stream is gone, or in the middle of a line
                log.info("Saving, and then stopping. Ctrl-C again exits at once.")
        elif number == signal.SIGINT and time.monotonic() > self._since + _ECHO_SECONDS:
            raise Interrupted(number)


class CheckpointTrigger:
    """A task. At each look the first worker says what is due, and at the next all of them act.

    That thus travels while they train, and none waits for another unless it is a look ahead.
    """

    def __init__(
        self,
        settings: CheckpointSettings,
        schedule: Schedule,
        stop: Stop,
        pause: Callable[[], None],
        size: int,
    ) -> None:
        self._settings, self._schedule, self._group = settings, schedule, schedule.group
        self._stop, self._pause = stop, pause
        self.seconds = size / _BYTES_A_SECOND * settings.checkpoints  # that a checkpoint takes
        self._saved = self._looked = perf_counter()
        self._next = schedule.aligned(schedule.step + 1)
        self._gap = self._next - schedule.step
        self._decision = np.array([1, False, False])  # (steps to the next look, checkpoint, stop)
        self._arrival: Callable[[], None] = lambda: None

    def is_due(self, step: int) -> bool:
        return step == self._next or self._is_counted(step)

    def _is_counted(self, step: int) -> bool:
        interval = self._settings.checkpoint_interval
        return interval > 0 and step % interval == 0

    def run(self, step: int) -> None:
        gap, is_late = 0, False
        if step == self._next:
            self._arrival()
            gap, is_late, is_stopped = self._decision.tolist()
            if is_stopped:
                self._schedule.stop()
        rate = self._gap / (perf_counter() - self._looked)
        is_wanted = self._settings.checkpoints and (is_late or self._is_counted(step))
        if is_wanted and self._schedule.is_on:  # the end of the loop has a checkpoint of its own
            start = perf_counter()
            self._pause()
            self._saved = perf_counter()
            # One alone misleads: it is quick when it shares its tables with the best model.
            self.seconds = (self.seconds + self._saved - start) / 2
        if gap:
            self._look(step, gap, rate)

    def _look(self, step: int, gap: int, rate: float) -> None:
        gap = self._schedule.aligned(step + gap) - step
        self._gap, self._next, self._looked = gap, step + gap, perf_counter()
        wait = max(_LEAST_SECONDS, _TRAINING_PER_PAUSE * self.seconds)
        is_late = self._looked - self._saved >= (self._settings.checkpoint_seconds or wait)
        later_gap = max(1, min(2 * gap, int(rate * _SECONDS_BETWEEN_LOOKS)))
        own = np.array([later_gap, is_late, self._stop.is_asked()])
        self._decision = own * (self._group.rank == 0)
        self._arrival = self._group.start_sum(self._decision)
