"""Where a worker's time goes, and the time that a job is given."""

import math
import threading
from time import monotonic, perf_counter
from typing import Literal, Self

Phase = Literal["sample", "forward", "backward", "update"]
PHASES: tuple[Phase, ...] = ("sample", "forward", "backward", "update")


class Timers:
    """A stopwatch of the thread that made it. Calls from helper threads are passed over."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase: Phase | None = None
        self._since = 0.0

    def enter(self, phase: Phase | None) -> None:
        """Charge the time from now on to `phase`, or to nothing."""
        if threading.get_ident() == self._owner:
            now = perf_counter()
            if self._phase:
                self._seconds[self._phase] += now - self._since
            self._phase, self._since = phase, now

    def take(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return {str(phase): value for phase, value in seconds.items()}


class Period:
    """Until `end`, on the monotonic clock. Without one no clock bears on the job, so it repeats.

    Leaving its `with` block cancels it, so that threads stop when their starter is interrupted.
    """

    def __init__(self, end: float = math.inf, cancelled: threading.Event | None = None) -> None:
        self._start, self._end, self._cancelled = monotonic(), end, cancelled or threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancelled.set()

    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def elapsed(self) -> float:
        """As a share."""
        length = max(self._end - self._start, 1e-9)
        return 1 if self.is_cancelled() else (monotonic() - self._start) / length

    def is_over(self) -> bool:
        return self.elapsed() >= 1

    def share(self, share: float) -> "Period":
        """Of what is left."""
        return Period((1 - share) * monotonic() + share * self._end, self._cancelled)
