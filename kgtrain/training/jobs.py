"""What a worker does: train and test, or run trials."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np

from kgtrain.config import cost
from kgtrain.config.recipes import WEIGHTS, Search
from kgtrain.config.settings import Settings
from kgtrain.core.numerics import denormals_flushed, torch_threads
from kgtrain.core.timers import Timers
from kgtrain.distributed.events import (
    Chosen,
    Event,
    Exchanged,
    Finished,
    Kept,
    Paused,
    Report,
    Revalidated,
    Started,
    Trained,
    Tried,
)
from kgtrain.distributed.group import Group
from kgtrain.heads.steps import Probe, Steps
from kgtrain.inference.evaluator import Evaluator
from kgtrain.inference.ranking import on_gpu
from kgtrain.training.loop import Every, Meter, Task, run_loop
from kgtrain.training.schedule import CheckpointTrigger, Clock, Schedule, Stop, TrainerState
from kgtrain.training.state import RankedSplit, TrainingState
from kgtrain.training.validation import Diagnosis, Validation, evaluate

_TRIPLES_TIMED = 500
_STEP_SIZES = "lower --batch_size, --neg_sample_size or --hidden_dim"
_UNIT = 10**9  # workers sum whole numbers


class TrainJob:
    """Every worker calls `fit`, and then `evaluate`. `deadline` is on the first one's clock."""

    def __init__(self, state: TrainingState, start: TrainerState, deadline: float, stop: Stop):
        self._settings, self.state = state.settings, state
        self.start, self.deadline, self._stop = start, deadline, stop

    @classmethod
    def from_noise(cls, state: TrainingState) -> Self:
        """With no deadline, and deaf to signals."""
        state.initialise()
        return cls(state, TrainerState.first(state.settings.train), math.inf, Stop())

    @contextmanager
    def _computing(self) -> Iterator[None]:
        compute = self._settings.compute
        self.state.synchronise()
        with torch_threads(compute.num_thread), on_gpu(compute, _STEP_SIZES):
            yield

    def fit(self, group: Group, report: Report) -> None:
        with self._computing():
            self._last = {
                split: self._evaluator(split, group, True) for split in self._final_splits
            }
            self._rounds = self._train(group, report, self._seconds_for([*self._last.values()]))

    def evaluate(self, group: Group, report: Report) -> None:
        with self._computing():
            for split, evaluator in self._last.items():
                result, _ = evaluate(self.state, evaluator, split, self._rounds)
                if group.rank == 0:
                    final = Revalidated(result.seconds, result.metrics)
                    report(result if split == "test" else final)

    @property
    def _final_splits(self) -> list[str]:
        """Beside the test stands a validation, unless the running ones were ranked like it."""
        settings = self._settings
        differs = RankedSplit.of(settings, "valid") != RankedSplit.of(settings, "valid", True)
        splits = ["valid", "test"] if settings.validation.valid and differs else ["test"]
        return splits if settings.train.test else []

    def _seconds_for(self, last: list[Evaluator]) -> float:
        """What a deadline must leave for these, going by a few of the test's triples."""
        if math.isinf(self.deadline) or not last:
            return 0.0
        few = self._evaluator("test", Group(), most=_TRIPLES_TIMED)
        seconds = evaluate(self.state, few, "test", 0)[0].seconds
        return seconds * sum(each.share for each in last) / few.share

    def _train(self, group: Group, report: Report, test_seconds: float) -> int:
        settings, train, timers = self._settings, self._settings.train, Timers()
        steps = self.state.steps(group, timers)
        schedule = Schedule(group, train, self.start, settings.variance.stride)
        steps.begin(schedule.step)
        validation = self._validation(
            schedule, group, report, partial(steps.refresh, self._stop.is_asked)
        )
        if validation and math.isfinite(self.deadline):
            validation.time()

        def pause() -> None:
            steps.publish()
            group.barrier()
            if group.rank == 0:
                report(Paused(asdict((validation or schedule).position)))
            group.barrier()

        group.barrier()
        if group.rank == 0:
            first, end = self.start.steps, self.start.end
            report(Started(group.size, end, settings.triples, steps.precision, first))
        start = perf_counter()
        if validation and validation.is_due(schedule.step):  # a stop cut it short
            validation.run(schedule.step)
        tasks = self._tasks(
            schedule, group, validation, pause, test_seconds + steps.refresh_seconds
        )
        if settings.watching.diagnostics:
            tasks.insert(0, self._diagnosis(steps, schedule, group, report))
        meter = Meter(steps, group, schedule, train.log_interval, timers, report)
        with denormals_flushed():
            run_loop(steps, schedule, tasks, meter, timers)
        report(Finished(group.rank, seconds := perf_counter() - start))
        if steps.traffic:
            report(Exchanged(group.rank, seconds, *steps.traffic))
        if settings.saving.checkpoints:
            pause()
        if not (validation and validation.has_kept):
            steps.refresh()
        group.barrier()
        if validation:
            validation.finish()
        if group.rank == 0:
            report(Trained(perf_counter() - start, schedule.position.steps))
        group.barrier()
        return schedule.rounds

    def _tasks(
        self,
        schedule: Schedule,
        group: Group,
        validation: Validation | None,
        pause: Callable[[], None],
        test_seconds: float,
    ) -> list[Task]:
        _, size = cost.table_bytes(self._settings, *self.state.sizes)
        trigger = CheckpointTrigger(self._settings.saving, schedule, group, self._stop, pause, size)

        def reserve() -> float:
            return test_seconds + trigger.seconds + (validation.seconds if validation else 0.0)

        tasks: list[Task] = []
        # Ranks move in step anyway. They meet to hand their reports to the first.
        train, is_sharded = self._settings.train, self._settings.shards.sharded
        if (interval := train.log_interval if is_sharded else train.force_sync_interval) > 0:
            tasks.append(Every(interval, lambda _: group.barrier()))
        if math.isfinite(self.deadline):  # before validation, which must know a last step
            tasks.append(Clock(schedule, group, self.deadline, reserve))
        # A checkpoint comes last, so that it holds what the others did at its step.
        return [*tasks, validation, trigger] if validation else [*tasks, trigger]

    def _diagnosis(self, steps: Steps, schedule: Schedule, group: Group, report: Report) -> Task:
        settings, state = self._settings, self.state

        def probes() -> Iterator[Probe]:
            steps.publish()
            group.barrier()
            yield from state.probes()

        epoch = settings.epoch_steps(len(state.graph.train)) / group.size
        interval = settings.watching.diagnostics_interval
        return Diagnosis(interval, epoch, probes, schedule, group, report, self._stop.is_asked)

    def _validation(
        self, schedule: Schedule, group: Group, report: Report, publish: Callable[[], object]
    ) -> Validation | None:
        if not self._settings.validation.valid:
            return None
        # A stop need not wait for a validation. The parent cuts a test short.
        evaluator = self._evaluator("valid", group, is_cancelled=self._stop.is_asked)
        return Validation(self.state, evaluator, self.start, schedule, group, report, publish)

    def _evaluator(
        self, split: str, group: Group, is_final: bool = False, **changes: Any
    ) -> Evaluator:
        ranked = RankedSplit.of(self._settings, split, is_final)
        return self.state.evaluator(ranked, group, **changes)


@dataclass(frozen=True)
class TrialJob:
    search: Search
    train: Callable[[Settings, Group, Report], None]  # from noise
    deadline: float  # no trial starts that would end after it

    def run(self, group: Group, report: Report) -> None:
        scores, seconds = np.zeros(len(WEIGHTS), np.int64), 0.0
        for number in range(group.rank, len(WEIGHTS), group.size):
            if (start := time.monotonic()) + seconds < self.deadline:
                values = {"regularization_coef": WEIGHTS[number]}
                mrr = self._train(self.search.trial.changed(**values), Group(group.heartbeat))
                scores[number], seconds = math.ceil(mrr * _UNIT), time.monotonic() - start
                report(Tried(values, seconds, {"MRR": mrr}))
        group.sum(scores)
        if group.rank == 0:
            report(Chosen(self.search.choose(scores.tolist())))

    def _train(self, settings: Settings, alone: Group) -> float:
        events: list[Event] = []
        self.train(settings, alone, events.append)
        return next(event.metrics["MRR"] for event in events if isinstance(event, Kept))
