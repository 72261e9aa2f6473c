"""The training loop."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from kgtrain.distributed.group import Group
from kgtrain.errors import KgtrainError
from kgtrain.heads.link import Head
from kgtrain.sampling.batches import Sampler
from kgtrain.store.stores import Store
from kgtrain.timers import Timers
from kgtrain.training.events import Interval, Progress, Report

_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class Task:
    """Something that every worker does after each `interval` rounds."""

    interval: int
    run: Callable[[int], None]


class Meter:
    """Reports one worker's losses and times."""

    def __init__(
        self, rank: int, steps: int, interval: int, timers: Timers, report: Report
    ) -> None:
        self._rank, self._steps, self._interval = rank, steps, interval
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
        self._losses.update(losses)
        now = perf_counter()
        if now - self._shown > _PROGRESS_SECONDS or step == self._steps:
            self._shown = now
            self._report(Progress(self._rank, step, losses["loss"]))
        if step % self._interval == 0:
            means = {name: total / self._interval for name, total in self._losses.items()}
            seconds, phases = now - self._since, self._timers.take()
            self._report(
                Interval(self._rank, step, self._steps, self._interval, seconds, means, phases)
            )
            self._losses.clear()
            self._since = perf_counter()


def steps_of(group: Group, total: int) -> tuple[int, int]:
    """(this worker's steps, the rounds that all of them go through)."""
    return len(range(group.rank, total, group.size)), len(range(0, total, group.size))


def run_loop(
    sampler: Sampler,
    store: Store,
    head: Head,
    steps: int,
    rounds: int,
    tasks: Sequence[Task],
    meter: Meter,
    timers: Timers,
) -> None:
    """A worker with no step in the last round still joins its tasks, which may be collective."""
    for step in range(rounds):
        if step < steps:
            timers.enter("sample")
            batch = sampler.batch(step)
            timers.enter("forward")
            gradients = store.blank()
            losses = head.step(batch, store.open(head.needs(batch)), gradients)
            timers.enter("update")
            store.apply(gradients)
            timers.enter(None)
            meter.record(step + 1, losses)
        for task in tasks:
            if (step + 1) % task.interval == 0:
                store.flush()
                task.run(step + 1)
    store.flush()
