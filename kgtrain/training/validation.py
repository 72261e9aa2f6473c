"""The periodic tasks that measure a run: validation with early stopping, and diagnostics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from kgtrain.core.arrays import Ids
from kgtrain.diagnostics.measurement import measure
from kgtrain.distributed.events import Diagnosed, Evaluated, Improved, Report, Stalled
from kgtrain.heads.steps import Steps
from kgtrain.inference.evaluator import Evaluator
from kgtrain.inference.metrics import batch_means, is_significantly_worse, metrics_of
from kgtrain.kernels.cpu.jit import working_time
from kgtrain.training.schedule import Schedule, Stop, TrainerState
from kgtrain.training.state import TrainingState


def evaluate(
    state: TrainingState, evaluator: Evaluator, split: str, step: int
) -> tuple[Evaluated, Ids]:
    """With the ranks that it comes from."""
    start = working_time()
    ranks = state.ranks(evaluator)
    return Evaluated(split, step, working_time() - start, metrics_of(ranks)), ranks


@dataclass
class Validation:
    """A task. Every worker gets the same scores, and so comes to the same decisions."""

    state: TrainingState
    evaluator: Evaluator
    schedule: Schedule
    history: TrainerState  # of the validations so far
    refresh: Callable[[], object]
    report: Report
    seconds: float  # that the last one took

    @property
    def position(self) -> TrainerState:
        now = self.schedule.position
        return replace(self.history, steps=now.steps, end=now.end, lr=now.lr)

    def is_due(self, step: int) -> bool:
        settings = self.state.settings.validation
        is_last = settings.keep_best and step == self.schedule.rounds
        is_on_time = is_last or step % settings.eval_interval == 0
        return is_on_time and self.schedule.position.steps > self.history.validated

    def run(self, step: int) -> None:
        settings, schedule, before = self.state.settings.validation, self.schedule, self.history
        self.refresh()
        schedule.group.barrier()  # the tables must stand still
        result, ranks = evaluate(self.state, self.evaluator, "valid", step)
        schedule.group.sum(cancelled := np.array([self.evaluator.is_cancelled()], np.int64))
        if cancelled[0]:  # a resumed run finds this validation still due
            schedule.stop()
            return
        self.report(result)
        self.seconds, taken = result.seconds, schedule.position.steps
        is_best = result.metrics["MRR"] > before.best.get("MRR", 0)
        batches = batch_means(ranks, self.evaluator.triples)
        self.history = now = replace(
            before, validated=taken, stalls=0 if is_best else before.stalls + 1
        )
        if not is_best and now.stalls == settings.patience:
            # Much of a decay's gain comes at its end, so it is finished in one more interval.
            end = step if schedule.is_cooled else step + settings.eval_interval
            if end < schedule.rounds:
                schedule.end_by(end)
                self.report(Stalled(step, end))
        if not is_best and step == schedule.rounds:
            # The last model has learned the most, and a peak of a noisy curve is mostly luck.
            is_best = not is_significantly_worse(batches, before.best_batches)
        if is_best:
            self.history = replace(now, best_step=taken, best=result.metrics, best_batches=batches)
            if settings.keep_best:
                self.report(Improved(taken))
                schedule.group.barrier()


class Diagnosis:
    """A task, due halfway through an epoch: at the end of the last one the rate may be zero."""

    def __init__(
        self, state: TrainingState, steps: Steps, schedule: Schedule, stop: Stop, report: Report
    ) -> None:
        self._state, self._steps, self._schedule = state, steps, schedule
        self._epoch = state.settings.epoch_steps(len(state.graph.train)) / schedule.group.size
        self._stop, self._report, self._has_begun = stop, report, schedule.step >= self._first

    @property
    def _first(self) -> int:
        return max(1, min(math.ceil(self._epoch / 2), self._schedule.rounds // 2))

    def _number(self, step: int) -> int:
        """Of the last epoch whose middle has come."""
        return int(step / self._epoch + 0.5)

    def is_due(self, step: int) -> bool:
        interval = self._state.settings.watching.diagnostics_interval
        before, now = (self._number(each) // interval for each in (step - 1, step))
        is_on_time = now > before or (step >= self._first and not self._has_begun)
        return is_on_time and step < self._schedule.rounds

    def run(self, step: int) -> None:
        self._has_begun, position, group = True, self._schedule.position, self._schedule.group
        self._steps.publish()
        group.barrier()
        for probe in self._state.probes():
            start = perf_counter()
            if found := measure(probe, step, position.lr, group, self._stop.is_asked):
                epoch, seconds = max(1, self._number(step)), perf_counter() - start
                self._report(Diagnosed(position.steps, epoch, seconds, found))
