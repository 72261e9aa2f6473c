"""When a run ends, and its learning rate on the way there."""

import time
from collections.abc import Callable

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.options import TrainSettings
from kgtrain.training.position import Position

_SECONDS_BETWEEN_LOOKS = 2.0


class Pace:
    """Every worker has one, and changes it at the same steps.

    The run's steps are dealt out in rounds, one to each worker. The first and the last round may
    have none for some.
    """

    def __init__(
        self, group: Group, settings: TrainSettings, start: Position, stride: int = 1
    ) -> None:
        self._stride = stride
        self._rank, self._size = group.rank, group.size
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
    def position(self) -> Position:
        end = self._most_rounds if self.step < self.rounds else self.step
        return Position(self._total(self.step), self._total(end), self._lr)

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

    def __init__(
        self, pace: Pace, group: Group, deadline: float, reserve: Callable[[], float]
    ) -> None:
        self._pace, self._group, self._deadline, self._reserve = pace, group, deadline, reserve
        self._start, self._first, self._next = time.monotonic(), pace.step, 1

    def is_due(self, step: int) -> bool:
        return step >= self._next and step == self._pace.aligned(step)

    def run(self, step: int) -> None:
        agreed = np.zeros(2, np.int64)
        if self._group.rank == 0:
            now = time.monotonic()
            reserve = min(self._reserve(), (self._deadline - self._start) / 2)
            taken = step - self._first
            rate = taken / (now - self._start)
            left = max(0.0, self._deadline - reserve - now) * rate
            # Early rates are rough, and near the end an error has no time left to be mended.
            agreed[:] = min(left, 2**50), min(taken, left / 4, _SECONDS_BETWEEN_LOOKS * rate)
        self._group.sum(agreed)
        self._pace.expect(step + int(agreed[0]))
        self._next = step + int(agreed[1])
