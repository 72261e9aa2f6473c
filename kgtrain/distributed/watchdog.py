"""How a worker, a rank or a host is known to be alive, and how its end is put into words."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kgtrain.config.options import ComputeSettings, ShardSettings
from kgtrain.core.system import SIGNALS

HEARTBEAT_SECONDS = 0.25
# What a silence means, for a `Watchdog`.
HUNG = "hangs: it has made no progress for {:g} s (--hang_timeout)"
LOST = "is lost, or the link to it: it has been silent for {:g} s (--peer_timeout)"
STOPPED = tuple(128 + number for number in SIGNALS)  # statuses of a job that saved and stopped

_LONGEST_GAP = 1.0  # seconds; beyond that the watcher itself was busy, asleep or cut off
_EXPLAIN_SECONDS = 6


def timeouts(flags: Mapping[str, Any]) -> tuple[float, float]:
    """--peer_timeout and --hang_timeout."""
    return ShardSettings.pick(flags).peer_timeout, ComputeSettings.pick(flags).hang_timeout


class Heartbeat:
    """Counts beats in `cell` (1,), which another process may share."""

    def __init__(self, cell: Any = None) -> None:
        self.cell = [0] if cell is None else cell
        self._is_waiting = False

    def beat(self) -> None:
        """Some work has been done."""
        self.cell[0] += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for another process."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def beat_if_waiting(self) -> None:
        """For a second thread to call now and then, which it cannot in a frozen process."""
        if self._is_waiting:
            self.beat()


class Watchdog:
    """Finds the heartbeat that has stood still for `timeout` seconds, which means `fault`."""

    def __init__(self, timeout: float, fault: str) -> None:
        self._timeout, self._fault = timeout, fault.format(timeout)
        self._counts: Mapping[str, int] = {}
        self._silences: dict[str, float] = {}
        self._checked = time.monotonic()

    def check(self, counts: Mapping[str, int]) -> str | None:
        """Takes the count of each name that is still watched. Returns the fault, if any."""
        before, self._checked = self._checked, time.monotonic()
        gap = min(self._checked - before, _LONGEST_GAP)
        silences = {
            name: self._silences[name] + gap if count == self._counts.get(name) else 0.0
            for name, count in counts.items()
        }
        self._counts, self._silences = counts, silences
        overdue = [name for name, seconds in silences.items() if seconds > self._timeout]
        return f"{max(overdue, key=silences.__getitem__)} {self._fault}" if overdue else None


class Alarm:
    """Whoever watches a group leaves here what has gone wrong, and every collective raises it."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self.is_broken = False  # a connection is, so a process must have gone
        self.on_ring: Callable[[], None] = lambda: None

    def ring(self, cause: BaseException) -> None:
        """The first cause stands."""
        self.cause = self.cause or cause
        self.on_ring()

    def check(self) -> None:
        if self.cause:
            raise self.cause from None

    def explain(self) -> None:
        """A closed connection says little, so give the watcher time to find the cause."""
        self.is_broken, deadline = True, time.monotonic() + _EXPLAIN_SECONDS
        while not self.cause and time.monotonic() < deadline:
            time.sleep(0.02)
        self.check()


def exit_status(returncode: int) -> int:
    """As a shell gives it: 128 + the number of a signal."""
    return 128 - returncode if returncode < 0 else returncode


def describe(status: int) -> str:
    if (number := status - 128) not in signal.valid_signals():
        return f"ended with status {status}"
    cause = ", which often means that memory ran out" if number == 9 else ""  # SIGKILL
    return f"died of signal {number} ({signal.strsignal(number)}){cause}"


def root_causes(statuses: Mapping[str, int]) -> dict[str, int]:
    """The failures that the others follow from: a rank that loses a peer ends with 1."""
    faults = {name: status for name, status in statuses.items() if status not in (0, *STOPPED)}
    return {name: status for name, status in faults.items() if status != 1} or faults
