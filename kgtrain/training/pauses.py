"""When the workers pause for a checkpoint, and when they stop on request."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.options import CheckpointSettings
from kgtrain.training.pace import Pace
from kgtrain.training.stopping import Stop

_SECONDS_BETWEEN_LOOKS = 0.5
_LEAST_SECONDS = 120  # between checkpoints, if the user leaves that open
_TRAINING_PER_PAUSE = 60  # the next checkpoint waits for this many times as long as one takes
_BYTES_A_SECOND = 3e8  # of a disk, until a checkpoint has been timed


class Pauses:
    """A task. At each look the first worker says what is due, and at the next all of them act.

    The word thus travels while they train, and none waits for another unless it is a look ahead.
    """

    def __init__(
        self,
        settings: CheckpointSettings,
        pace: Pace,
        group: Group,
        stop: Stop,
        pause: Callable[[], None],
        size: int,
    ) -> None:
        self._settings, self._pace, self._group = settings, pace, group
        self._stop, self._pause = stop, pause
        self.seconds = size / _BYTES_A_SECOND * settings.checkpoints  # that a checkpoint takes
        self._saved = self._looked = perf_counter()
        self._next = pace.aligned(pace.step + 1)
        self._gap = self._next - pace.step
        self._word = np.array([1, False, False])  # (steps to the next look, checkpoint, stop)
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
            gap, is_late, is_stopped = self._word.tolist()
            if is_stopped:
                self._pace.stop()
        rate = self._gap / (perf_counter() - self._looked)
        # The end of the loop has a checkpoint of its own.
        if (is_late or self._is_counted(step)) and self._settings.checkpoints and self._pace.is_on:
            start = perf_counter()
            self._pause()
            self._saved = perf_counter()
            # One alone misleads: it is quick when it shares its tables with the best model.
            self.seconds = (self.seconds + self._saved - start) / 2
        if gap:
            self._look(step, gap, rate)

    def _look(self, step: int, gap: int, rate: float) -> None:
        gap = self._pace.aligned(step + gap) - step
        self._gap, self._next, self._looked = gap, step + gap, perf_counter()
        wait = max(_LEAST_SECONDS, _TRAINING_PER_PAUSE * self.seconds)
        is_late = self._looked - self._saved >= (self._settings.checkpoint_seconds or wait)
        later_gap = max(1, min(2 * gap, int(rate * _SECONDS_BETWEEN_LOOKS)))
        self._word = np.array([later_gap, is_late, self._stop.is_asked()]) * (self._group.rank == 0)
        self._arrival = self._group.start_sum(self._word)
