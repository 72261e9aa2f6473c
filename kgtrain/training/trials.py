"""Runs the trials of a search. Each worker of the job trains whole ones."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.recipes.search import WEIGHTS, Search
from kgtrain.settings import Settings
from kgtrain.training.events import Chosen, Event, Kept, Report, Tried

_UNIT = 10**9  # workers sum whole numbers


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
                mrr = self._train(self.search.trial.changed(**values), Group(group.pulse))
                scores[number], seconds = math.ceil(mrr * _UNIT), time.monotonic() - start
                report(Tried(values, seconds, {"MRR": mrr}))
        group.sum(scores)
        if group.rank == 0:
            report(Chosen(self.search.choose(scores.tolist())))

    def _train(self, settings: Settings, alone: Group) -> float:
        events: list[Event] = []
        self.train(settings, alone, events.append)
        return next(event.metrics["MRR"] for event in events if isinstance(event, Kept))
