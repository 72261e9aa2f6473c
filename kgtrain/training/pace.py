"""When a run ends, and its learning rate on the way there."""

import time
from collections.abc import Callable

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.settings import TrainSettings

_SECONDS_BETWEEN_LOOKS = 2.0


class Pace:
    """Every worker has one, and changes it at the same steps."""

    def __init__(self, group: Group, settings: TrainSettings) -> None:
        self._own_steps = len(range(group.rank, settings.steps, group.size))
        self.rounds = self._most_rounds = len(range(0, settings.steps, group.size))
        self._lr, self._last_lr = settings.lr, settings.lr * (1 - settings.lr_decay)

    @property
    def steps(self) -> int:
        """This worker's. It may have none in the last round."""
        return min(self._own_steps, self.rounds)

    @property
    def is_cooled(self) -> bool:
        return self._lr <= self._last_lr

    def take_lr(self, step: int) -> float:
        """The rate falls in a line to wherever the end now stands, so it never jumps."""
        lr = self._lr
        self._lr -= (lr - self._last_lr) / (self.rounds - step)
        return lr

    def expect(self, rounds: int) -> None:
        """Move the end, in either direction."""
        self.rounds = min(rounds, self._most_rounds)

    def end_by(self, rounds: int) -> None:
        self.rounds = self._most_rounds = min(rounds, self.rounds)


class Clock:
    """A task that keeps the end of the run before a deadline, going by the first worker's watch.

    `reserve` gives the seconds that the work after the last step will take.
    """

    def __init__(
        self, pace: Pace, group: Group, deadline: float, reserve: Callable[[], float]
    ) -> None:
        self._pace, self._group, self._deadline, self._reserve = pace, group, deadline, reserve
        self._start, self._next = time.monotonic(), 1

    def is_due(self, step: int) -> bool:
        return step >= self._next

    def run(self, step: int) -> None:
        agreed = np.zeros(2, np.int64)
        if self._group.rank == 0:
            now = time.monotonic()
            reserve = min(self._reserve(), (self._deadline - self._start) / 2)
            rate = step / (now - self._start)
            left = max(0.0, self._deadline - reserve - now) * rate
            # Early rates are rough, and near the end an error has no time left to be mended.
            agreed[:] = min(left, 2**50), min(step, left / 4, _SECONDS_BETWEEN_LOOKS * rate)
        self._group.sum(agreed)
        self._pace.expect(step + int(agreed[0]))
        self._next = step + int(agreed[1])
