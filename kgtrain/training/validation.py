"""Validation while training: the scores, the best model so far, and early stopping."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from kgtrain.arrays import Ids
from kgtrain.distributed.group import Group
from kgtrain.evaluation.evaluator import Evaluator
from kgtrain.evaluation.report import batch_means, is_significantly_worse, metrics_of
from kgtrain.options import ValidationSettings
from kgtrain.training.events import Evaluated, Event, Improved, Kept, Report, Stalled
from kgtrain.training.pace import Pace
from kgtrain.training.position import Position


def evaluate(evaluator: Evaluator, split: str, step: int) -> tuple[Evaluated, Ids]:
    """With the ranks that it comes from."""
    start = perf_counter()
    ranks = evaluator.ranks()
    return Evaluated(split, step, perf_counter() - start, metrics_of(ranks)), ranks


class Validation:
    """A task. Every worker gets the same scores, and so comes to the same decisions."""

    def __init__(
        self,
        settings: ValidationSettings,
        evaluator: Evaluator,
        start: Position,
        pace: Pace,
        group: Group,
        report: Report,
        publish: Callable[[], object],
    ) -> None:
        self._settings, self._evaluator, self._publish = settings, evaluator, publish
        self._pace, self._group, self._report = pace, group, report
        self._validated, self._stalls = start.validated, start.stalls
        self._best_step, self._best, self._batches = start.best_step, start.best, start.best_batches
        self.seconds = 0.0  # that the last one took

    @property
    def position(self) -> Position:
        scores = self._validated, self._stalls, self._best_step, self._best, self._batches
        now = self._pace.position
        return Position(now.steps, now.end, now.lr, *scores)

    @property
    def has_kept(self) -> bool:
        return self._settings.keep_best and bool(self._best)

    def time(self) -> None:
        """Learn what a validation takes, before there is anything to validate."""
        self.seconds = evaluate(self._evaluator, "valid", 0)[0].seconds

    def is_due(self, step: int) -> bool:
        is_last = self._settings.keep_best and step == self._pace.rounds
        is_on_time = is_last or step % self._settings.eval_interval == 0
        return is_on_time and self._pace.position.steps > self._validated

    def run(self, step: int) -> None:
        self._publish()
        self._group.barrier()  # the tables must stand still
        result, ranks = evaluate(self._evaluator, "valid", step)
        cancelled = np.array([self._evaluator.is_cancelled()], np.int64)
        self._group.sum(cancelled)
        if cancelled[0]:  # a resumed run finds this validation still due
            self._pace.stop()
            return
        self._say(result)
        self.seconds, self._validated = result.seconds, self._pace.position.steps
        is_best = result.metrics["MRR"] > self._best.get("MRR", 0)
        batches = batch_means(ranks, self._evaluator.triples)
        self._stalls = 0 if is_best else self._stalls + 1
        if not is_best and self._stalls == self._settings.patience:
            self._stop(step)
        if not is_best and step == self._pace.rounds:
            # The last model has learned the most, and a peak of a noisy curve is mostly luck.
            is_best = not is_significantly_worse(batches, self._batches)
        if is_best:
            self._best, self._best_step, self._batches = result.metrics, self._validated, batches
            if self._settings.keep_best:
                self._say(Improved(self._best_step))
                self._group.barrier()

    def _stop(self, step: int) -> None:
        # Much of a decay's gain comes at its end, so it is finished in one more interval.
        end = step if self._pace.is_cooled else step + self._settings.eval_interval
        if end < self._pace.rounds:
            self._pace.end_by(end)
            self._say(Stalled(step, end))

    def finish(self) -> None:
        """Have the best model put back in the tables, once no worker writes them any more."""
        if self.has_kept:
            self._say(Kept(self._best_step, self._best))

    def _say(self, event: Event) -> None:
        if self._group.rank == 0:
            self._report(event)
