"""The training loop."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from kgtrain.core.errors import KgtrainError
from kgtrain.core.timers import Timers
from kgtrain.distributed.events import Interval, Progress, Report
from kgtrain.distributed.group import Group
from kgtrain.heads.steps import Steps
from kgtrain.training.schedule import Schedule

_PROGRESS_SECONDS = 0.2


class Task(Protocol):
    """Something that every worker does after the same rounds, which are counted from 1."""

    def is_due(self, step: int) -> bool: ...

    def run(self, step: int, /) -> None: ...


@dataclass
class Every:
    interval: int
    run: Callable[[int], None]

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0


class Meter:
    """Reports one worker's losses and times."""

    def __init__(
        self,
        steps: Steps,
        group: Group,
        schedule: Schedule,
        interval: int,
        timers: Timers,
        report: Report,
    ) -> None:
        self._steps, self._rank, self._heartbeat = steps, group.rank, group.heartbeat
        self._schedule, self._interval, self._count, self._unread = schedule, interval, 0, 0
        self._timers, self._report = timers, report
        self._losses: Counter[str] = Counter()
        self._since = self._shown = self._read_at = perf_counter()
        self._most_unread = 1

    def record(self, step: int) -> None:
        """After a step, counted from 1. A device is given a moment's work, and then waited for."""
        self._heartbeat.beat()
        self._count, self._unread = self._count + 1, self._unread + 1
        steps = self._schedule.steps
        is_shown = perf_counter() - self._shown > _PROGRESS_SECONDS or step == steps
        is_logged = step % self._interval == 0
        if self._unread < self._most_unread and not (is_shown or is_logged):
            return
        loss = self._read(step)
        if is_shown:
            self._shown = perf_counter()
            self._report(Progress(self._rank, step, steps, loss))
        if is_logged:
            means = {name: total / self._count for name, total in self._losses.items()}
            seconds, phases = perf_counter() - self._since, self._timers.take()
            self._report(Interval(self._rank, step, steps, self._count, seconds, means, phases))
            self._losses.clear()
            self._since, self._count = perf_counter(), 0

    def _read(self, step: int) -> float:
        """The mean loss since the last call."""
        losses, count, self._unread = self._steps.losses(), self._unread, 0
        self._timers.enter(None)
        before, self._read_at = self._read_at, perf_counter()
        if self._steps.is_queued:  # far faster than it is done, so the clock is no guide to that
            fitting = int(count * _PROGRESS_SECONDS / (self._read_at - before))
            self._most_unread = max(1, min(2 * self._most_unread, fitting))
        if not math.isfinite(sum(losses.values())):
            raise KgtrainError(
                f"training diverged: the loss is not finite at step {step} of worker {self._rank}; "
                "lower --lr or --gamma"
            )
        self._losses.update(losses)
        return losses["loss"] / count


def run_loop(
    steps: Steps, schedule: Schedule, tasks: Sequence[Task], meter: Meter, timers: Timers
) -> None:
    """A worker with no step in a round still takes it, and joins the tasks."""
    while schedule.is_on:
        step, lr = schedule.next_step, schedule.advance()
        steps.take(step, schedule.next_step, lr)
        timers.enter(None)
        if step is not None:
            meter.record(schedule.step)
        for task in tasks:
            if task.is_due(schedule.step):
                steps.flush()
                timers.enter(None)
                task.run(schedule.step)
    steps.flush()
