"""Where a worker's time goes."""

import threading
from time import perf_counter
from typing import Literal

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
