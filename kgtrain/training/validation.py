"""Validation while training: the scores, the best model so far, and early stopping."""

from collections.abc import Mapping
from time import perf_counter

import numpy as np

from kgtrain.arrays import Floats
from kgtrain.distributed.group import Group
from kgtrain.evaluation.evaluator import Evaluator, Metrics
from kgtrain.settings import ValidationSettings
from kgtrain.training.events import Evaluated, Kept, Report, Stalled
from kgtrain.training.pace import Pace


def evaluate(
    evaluator: Evaluator, split: str, step: int, group: Group, report: Report
) -> Evaluated:
    start = perf_counter()
    metrics = evaluator.metrics()
    result = Evaluated(split, step, perf_counter() - start, metrics)
    if group.rank == 0:
        report(result)
    return result


class Validation:
    """A task. Every worker gets the same scores, and so comes to the same decisions."""

    def __init__(
        self,
        settings: ValidationSettings,
        evaluator: Evaluator,
        tables: Mapping[str, Floats],
        pace: Pace,
        group: Group,
        report: Report,
    ) -> None:
        self._settings, self._evaluator, self._tables = settings, evaluator, tables
        self._pace, self._group, self._report = pace, group, report
        self._best_step, self._stalls = 0, 0
        self._best: Metrics = {}
        keeps = settings.keep_best and group.rank == 0
        self._copies = {name: np.empty_like(table) for name, table in tables.items() if keeps}
        self.seconds = 0.0  # that the last one took

    def time(self) -> None:
        """Learn what a validation takes, before there is anything to validate."""
        self.seconds = evaluate(self._evaluator, "valid", 0, self._group, lambda _: None).seconds

    def is_due(self, step: int) -> bool:
        is_last = self._settings.keep_best and step == self._pace.rounds
        return is_last or step % self._settings.eval_interval == 0

    def run(self, step: int) -> None:
        self._group.barrier()  # the tables must stand still
        result = evaluate(self._evaluator, "valid", step, self._group, self._report)
        self.seconds = result.seconds
        self._stalls += 1
        if result.metrics["MRR"] > self._best.get("MRR", 0):
            self._best, self._best_step, self._stalls = result.metrics, step, 0
            for name, copy in self._copies.items():
                copy[...] = self._tables[name]
            self._group.barrier()
        elif self._stalls == self._settings.patience:
            self._stop(step)

    def _stop(self, step: int) -> None:
        # Much of a decay's gain comes at its end, so it is finished in one more interval.
        end = step if self._pace.is_cooled else step + self._settings.eval_interval
        if end < self._pace.rounds:
            self._pace.end_by(end)
            if self._group.rank == 0:
                self._report(Stalled(step, end))

    def finish(self) -> None:
        """Put the best model back in the tables, once every worker has stopped writing them."""
        if self._copies and self._best:
            for name, copy in self._copies.items():
                self._tables[name][...] = copy
            self._report(Kept(self._best_step, self._best))
