"""Diagnostics while training."""

import math
from collections.abc import Callable, Iterable
from time import perf_counter

from kgtrain.distributed.group import Group
from kgtrain.training.events import Diagnosed, Report
from kgtrain.training.pace import Pace
from kgtrain.variance.findings import measure
from kgtrain.variance.probes import Probe


class Diagnosis:
    """A task, due halfway through an epoch: at the end of the last one the rate may be zero.

    An `epoch` has so many rounds. `probes` first brings the host's tables up to date.
    """

    def __init__(
        self,
        interval: int,
        epoch: float,
        probes: Callable[[], Iterable[Probe]],
        pace: Pace,
        group: Group,
        report: Report,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._interval, self._epoch, self._probes = interval, epoch, probes
        self._pace, self._group, self._report = pace, group, report
        self._is_cancelled, self._has_begun = is_cancelled, pace.step >= self._first

    @property
    def _first(self) -> int:
        return max(1, min(math.ceil(self._epoch / 2), self._pace.rounds // 2))

    def _number(self, step: int) -> int:
        """Of the last epoch whose middle has come."""
        return int(step / self._epoch + 0.5)

    def is_due(self, step: int) -> bool:
        before, now = (self._number(each) // self._interval for each in (step - 1, step))
        is_on_time = now > before or (step >= self._first and not self._has_begun)
        return is_on_time and step < self._pace.rounds

    def run(self, step: int) -> None:
        self._has_begun, position = True, self._pace.position
        for probe in self._probes():
            start = perf_counter()
            found = measure(probe, step, position.lr, self._group, self._is_cancelled)
            if found and self._group.rank == 0:
                epoch, seconds = max(1, self._number(step)), perf_counter() - start
                self._report(Diagnosed(position.steps, epoch, seconds, found))
