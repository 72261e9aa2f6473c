"""The training loop."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from kgtrain.distributed.group import Group
from kgtrain.errors import KgtrainError
from kgtrain.heads.link import Head
from kgtrain.sampling.batches import Sampler
from kgtrain.store.stores import Needs, Store
from kgtrain.timers import Timers
from kgtrain.training.events import Interval, Progress, Report
from kgtrain.training.pace import Pace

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
        self, group: Group, pace: Pace, interval: int, timers: Timers, report: Report
    ) -> None:
        self._rank, self._pulse = group.rank, group.pulse
        self._pace, self._interval, self._count = pace, interval, 0
        self._timers, self._report = timers, report
        self._losses: Counter[str] = Counter()
        self._since = self._shown = perf_counter()

    def record(self, step: int, losses: dict[str, float]) -> None:
        """Take the losses of a step, counted from 1."""
        if not math.isfinite(sum(losses.values())):
            raise KgtrainError(
                f"training diverged: the loss is not finite at step {step} of worker {self._rank}; "
                "lower --lr or --gamma"
            )
        self._pulse.beat()
        self._losses.update(losses)
        self._count += 1
        now, steps = perf_counter(), self._pace.steps
        if now - self._shown > _PROGRESS_SECONDS or step == steps:
            self._shown = now
            self._report(Progress(self._rank, step, steps, losses["loss"]))
        if step % self._interval == 0:
            means = {name: total / self._count for name, total in self._losses.items()}
            seconds, phases = now - self._since, self._timers.take()
            self._report(Interval(self._rank, step, steps, self._count, seconds, means, phases))
            self._losses.clear()
            self._since, self._count = perf_counter(), 0


def run_loop(
    sampler: Sampler,
    store: Store,
    head: Head,
    pace: Pace,
    tasks: Sequence[Task],
    meter: Meter,
    timers: Timers,
) -> None:
    """A worker with no step in a round still serves its rows and joins the tasks."""

    def upcoming() -> Needs:
        return head.needs(sampler.batch(pace.step)) if pace.has_step else {}

    while pace.is_on:
        timers.enter("sample")
        batch = sampler.batch(pace.step) if pace.has_step else None
        needs, lr = {} if batch is None else head.needs(batch), pace.advance()
        timers.enter("update")
        rows, gradients = store.open(needs, upcoming), store.blank()
        timers.enter("forward")
        losses = {} if batch is None else head.step(batch, rows, gradients)
        timers.enter("update")
        store.apply(gradients, lr)
        timers.enter(None)
        if losses:
            meter.record(pace.step, losses)
        for task in tasks:
            if task.is_due(pace.step):
                store.flush()
                task.run(pace.step)
    store.flush()
