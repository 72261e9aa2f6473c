"""What a worker does: train and test, or run trials."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Self

import numpy as np

from kgtrain.config import cost
from kgtrain.config.recipes import WEIGHTS, Search
from kgtrain.config.settings import Settings
from kgtrain.core.numerics import denormals_flushed, torch_threads
from kgtrain.core.timers import Timers
from kgtrain.distributed import events
from kgtrain.distributed.events import Event, Report
from kgtrain.distributed.group import Group
from kgtrain.heads.steps import Steps
from kgtrain.inference.ranking import on_gpu
from kgtrain.kernels.cpu.jit import working_time
from kgtrain.training.loop import Every, Meter, Task, run_loop
from kgtrain.training.schedule import CheckpointTrigger, Clock, Schedule, Stop, TrainerState
from kgtrain.training.state import RankedSplit, TrainingState
from kgtrain.training.validation import Diagnosis, Validation, evaluate

_TRIPLES_TIMED = 500
_STEP_SIZES = "lower --batch_size, --neg_sample_size or --hidden_dim"
_UNIT = 10**9  # workers sum whole numbers


@dataclass
class TrainJob:
    """Every worker calls `fit`, and then `evaluate`."""

    state: TrainingState
    start: TrainerState
    deadline: float = math.inf  # on the first worker's clock
    stop: Stop = field(default_factory=Stop)  # which by default hears no signal

    @classmethod
    def from_noise(cls, state: TrainingState) -> Self:
        state.initialise()
        return cls(state, TrainerState.first(state.settings.train))

    @contextmanager
    def _computing(self, group: Group, report: Report) -> Iterator[Report]:
        """Yields a report for what all workers know, which only the first passes on."""
        compute = self.state.settings.compute
        with torch_threads(compute.num_thread), on_gpu(compute, _STEP_SIZES):
            yield report if group.rank == 0 else lambda _: None

    def fit(self, group: Group, report: Report) -> None:
        self.state.synchronise(with_states=True)
        with self._computing(group, report) as announce:
            splits = final_splits(self.state.settings)
            self._final = {each.split: self.state.evaluator(each, group) for each in splits}
            self._train(group, report, announce)

    def evaluate(self, group: Group, report: Report) -> None:
        self.state.synchronise(with_states=False)  # the best model may have been read back
        with self._computing(group, report) as announce:
            for split, evaluator in self._final.items():
                result, _ = evaluate(self.state, evaluator, split, self._schedule.rounds)
                is_test = split == "test"
                announce(result if is_test else events.Revalidated(result.seconds, result.metrics))

    def _seconds_to_evaluate(self) -> float:
        """What a deadline must leave for that, going by a few of the test's triples."""
        if math.isinf(self.deadline) or not self._final:
            return 0.0
        test = RankedSplit.of(self.state.settings, "test")
        few = self.state.evaluator(replace(test, most=_TRIPLES_TIMED), Group())
        seconds = evaluate(self.state, few, "test", 0)[0].seconds
        return seconds * sum(each.work for each in self._final.values()) / few.work

    def _train(self, group: Group, report: Report, announce: Report) -> None:
        settings, start, timers = self.state.settings, self.start, Timers()
        steps = self.state.steps(group, timers)
        self._schedule = schedule = Schedule(group, settings.train, start, settings.variance.stride)
        steps.begin(schedule.step)
        validation = self._validation(steps, announce) if settings.validation.valid else None
        test_seconds = self._seconds_to_evaluate()  # now that a validation has warmed the caches

        def pause() -> None:
            steps.publish()
            group.barrier()
            announce(events.Paused(asdict((validation or schedule).position)))
            group.barrier()

        group.barrier()
        announce(
            events.Started(group.size, start.end, settings.triples, steps.precision, start.steps)
        )
        began = perf_counter()
        if validation and validation.is_due(schedule.step):  # a stop cut it short
            validation.run(schedule.step)
        tasks = self._tasks(validation, pause, test_seconds + steps.refresh_seconds)
        if settings.watching.diagnostics:
            tasks.insert(0, Diagnosis(self.state, steps, schedule, self.stop, announce))
        meter = Meter(steps, group, schedule, settings.train.log_interval, timers, report)
        with denormals_flushed():
            run_loop(steps, schedule, tasks, meter, timers)
        report(events.Finished(group.rank, seconds := perf_counter() - began))
        if steps.traffic:
            report(events.Exchanged(group.rank, seconds, *steps.traffic))
        if settings.saving.checkpoints:
            pause()
        end = (validation or schedule).position
        if not (keeps_best := settings.validation.keep_best and end.best):
            steps.refresh()
        group.barrier()
        if keeps_best:
            announce(events.Kept(end.best_step, end.best))
        announce(events.Trained(perf_counter() - began, end.steps))
        group.barrier()

    def _validation(self, steps: Steps, report: Report) -> Validation:
        state, is_stopped = self.state, self.stop.is_asked
        # A stop need not wait for a validation. The parent cuts a test short.
        split = RankedSplit.of(state.settings, "valid")
        evaluator = state.evaluator(split, self._schedule.group, is_stopped)
        refresh = partial(steps.refresh, is_stopped)
        # A deadline must know what one takes, before there is anything to validate.
        is_timed = math.isfinite(self.deadline)
        seconds = evaluate(state, evaluator, "valid", 0)[0].seconds if is_timed else 0.0
        return Validation(state, evaluator, self._schedule, self.start, refresh, report, seconds)

    def _tasks(
        self, validation: Validation | None, pause: Callable[[], None], test_seconds: float
    ) -> list[Task]:
        settings, schedule = self.state.settings, self._schedule
        _, size = cost.table_bytes(settings, *self.state.sizes)
        trigger = CheckpointTrigger(settings.saving, schedule, self.stop, pause, size)

        def reserve() -> float:
            return test_seconds + trigger.seconds + (validation.seconds if validation else 0.0)

        tasks: list[Task] = []
        # Ranks move in step anyway. They meet to hand their reports to the first.
        train, is_sharded = settings.train, settings.shards.sharded
        if (interval := train.log_interval if is_sharded else train.force_sync_interval) > 0:
            tasks.append(Every(interval, lambda _: schedule.group.barrier()))
        if math.isfinite(self.deadline):  # before validation, which must know a last step
            tasks.append(Clock(schedule, self.deadline, reserve))
        # A checkpoint comes last, so that it holds what the others did at its step.
        return [*tasks, validation, trigger] if validation else [*tasks, trigger]


def final_splits(settings: Settings) -> list[RankedSplit]:
    """Beside the test stands a validation, unless the running ones were ranked like it."""
    valid, test = (RankedSplit.of(settings, split, is_final=True) for split in ("valid", "test"))
    differs = settings.validation.valid and valid != RankedSplit.of(settings, "valid")
    return ([valid, test] if differs else [test]) if settings.train.test else []


@dataclass(frozen=True)
class TrialJob:
    search: Search
    train: Callable[[Settings, Group, Report], None]  # from noise
    deadline: float  # no trial starts that would end after it

    def run(self, group: Group, report: Report) -> None:
        scores, seconds = np.zeros(len(WEIGHTS), np.int64), 0.0
        for number in range(group.rank, len(WEIGHTS), group.size):
            if time.monotonic() + seconds < self.deadline:
                start, values = working_time(), {"regularization_coef": WEIGHTS[number]}
                mrr = self._train(self.search.trial.changed(**values), Group(group.heartbeat))
                scores[number], seconds = math.ceil(mrr * _UNIT), working_time() - start
                report(events.Tried(values, seconds, {"MRR": mrr}))
        group.sum(scores)
        if group.rank == 0:
            report(events.Chosen(self.search.choose(scores.tolist())))

    def _train(self, settings: Settings, alone: Group) -> float:
        seen: list[Event] = []
        self.train(settings, alone, seen.append)
        return next(event.metrics["MRR"] for event in seen if isinstance(event, events.Kept))
