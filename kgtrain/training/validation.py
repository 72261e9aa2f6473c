"""The periodic tasks that measure a run: validation with early stopping, and diagnostics."""

import math
from collections.abc import Callable, Iterable
from time import perf_counter

import numpy as np

from kgtrain.core.arrays import Ids
from kgtrain.diagnostics.measurement import measure
from kgtrain.distributed.events import Diagnosed, Evaluated, Event, Improved, Kept, Report, Stalled
from kgtrain.distributed.group import Group
from kgtrain.heads.steps import Probe
from kgtrain.inference.evaluator import Evaluator
from kgtrain.inference.metrics import batch_means, is_significantly_worse, metrics_of
from kgtrain.training.schedule import Schedule, TrainerState
from kgtrain.training.state import TrainingState


def evaluate(
    state: TrainingState, evaluator: Evaluator, split: str, step: int
) -> tuple[Evaluated, Ids]:
    """With the ranks that it comes from."""
    start = perf_counter()
    ranks = state.ranks(evaluator)
    return Evaluated(split, step, perf_counter() - start, metrics_of(ranks)), ranks


class Validation:
    """A task. Every worker gets the same scores, and so comes to the same decisions."""

    def __init__(
        self,
        state: TrainingState,
        evaluator: Evaluator,
        start: TrainerState,
        schedule: Schedule,
        group: Group,
        report: Report,
        publish: Callable[[], object],
    ) -> None:
        self._state, self._evaluator, self._publish = state, evaluator, publish
        self._settings = state.settings.validation
        self._schedule, self._group, self._report = schedule, group, report
        self._validated, self._stalls = start.validated, start.stalls
        self._best_step, self._best, self._batches = start.best_step, start.best, start.best_batches
        self.seconds = 0.0  # that the last one took

    @property
    def position(self) -> TrainerState:
        scores = self._validated, self._stalls, self._best_step, self._best, self._batches
        now = self._schedule.position
        return TrainerState(now.steps, now.end, now.lr, *scores)

    @property
    def has_kept(self) -> bool:
        return self._settings.keep_best and bool(self._best)

    def time(self) -> None:
        """Learn what a validation takes, before there is anything to validate."""
        self.seconds = evaluate(self._state, self._evaluator, "valid", 0)[0].seconds

    def is_due(self, step: int) -> bool:
        is_last = self._settings.keep_best and step == self._schedule.rounds
        is_on_time = is_last or step % self._settings.eval_interval == 0
        return is_on_time and self._schedule.position.steps > self._validated

    def run(self, step: int) -> None:
        self._publish()
        self._group.barrier()  # the tables must stand still
        result, ranks = evaluate(self._state, self._evaluator, "valid", step)
        cancelled = np.array([self._evaluator.is_cancelled()], np.int64)
        self._group.sum(cancelled)
        if cancelled[0]:  # a resumed run finds this validation still due
            self._schedule.stop()
            return
        self._say(result)
        self.seconds, self._validated = result.seconds, self._schedule.position.steps
        is_best = result.metrics["MRR"] > self._best.get("MRR", 0)
        batches = batch_means(ranks, self._evaluator.triples)
        self._stalls = 0 if is_best else self._stalls + 1
        if not is_best and self._stalls == self._settings.patience:
            self._stop(step)
        if not is_best and step == self._schedule.rounds:
            # The last model has learned the most, and a peak of a noisy curve is mostly luck.
            is_best = not is_significantly_worse(batches, self._batches)
        if is_best:
            self._best, self._best_step, self._batches = result.metrics, self._validated, batches
            if self._settings.keep_best:
                self._say(Improved(self._best_step))
                self._group.barrier()

    def _stop(self, step: int) -> None:
        # Much of a decay's gain comes at its end, so it is finished in one more interval.
        end = step if self._schedule.is_cooled else step + self._settings.eval_interval
        if end < self._schedule.rounds:
            self._schedule.end_by(end)
            self._say(Stalled(step, end))

    def finish(self) -> None:
        """Say which model is the one to keep."""
        if self.has_kept:
            self._say(Kept(self._best_step, self._best))

    def _say(self, event: Event) -> None:
        if self._group.rank == 0:
            self._report(event)


class Diagnosis:
    """A task, due halfway through an epoch: at the end of the last one the rate may be zero.

    An `epoch` has so many rounds. `probes` first brings the host's tables up to date.
    """

    def __init__(
        self,
        interval: int,
        epoch: float,
        probes: Callable[[], Iterable[Probe]],
        schedule: Schedule,
        group: Group,
        report: Report,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._interval, self._epoch, self._probes = interval, epoch, probes
        self._schedule, self._group, self._report = schedule, group, report
        self._is_cancelled, self._has_begun = is_cancelled, schedule.step >= self._first

    @property
    def _first(self) -> int:
        return max(1, min(math.ceil(self._epoch / 2), self._schedule.rounds // 2))

    def _number(self, step: int) -> int:
        """Of the last epoch whose middle has come."""
        return int(step / self._epoch + 0.5)

    def is_due(self, step: int) -> bool:
        before, now = (self._number(each) // self._interval for each in (step - 1, step))
        is_on_time = now > before or (step >= self._first and not self._has_begun)
        return is_on_time and step < self._schedule.rounds

    def run(self, step: int) -> None:
        self._has_begun, position = True, self._schedule.position
        for probe in self._probes():
            start = perf_counter()
            found = measure(probe, step, position.lr, self._group, self._is_cancelled)
            if found and self._group.rank == 0:
                epoch, seconds = max(1, self._number(step)), perf_counter() - start
                self._report(Diagnosed(position.steps, epoch, seconds, found))
