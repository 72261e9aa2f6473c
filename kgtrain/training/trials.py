"""Runs the trials of a search. Each worker trains whole ones, alone, on tables of its own."""

import math
import time
from dataclasses import dataclass

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.distributed.shared import SharedArray
from kgtrain.recipes.search import WEIGHTS, Search
from kgtrain.training.events import Chosen, Event, Kept, Report, Tried
from kgtrain.training.jobs import SharedGraph, TrainJob

_UNIT = 10**9  # workers sum whole numbers


@dataclass(frozen=True)
class TrialJob:
    search: Search
    graph: SharedGraph
    deadline: float  # no trial starts that would end after it

    def run(self, group: Group, report: Report) -> None:
        owners = SharedArray.zeros((len(self.graph.splits["train"].array),), np.int16)
        scores, seconds = np.zeros(len(WEIGHTS), np.int64), 0.0
        for number in range(group.rank, len(WEIGHTS), group.size):
            if (start := time.monotonic()) + seconds < self.deadline:
                values = {"regularization_coef": WEIGHTS[number]}
                mrr = _train(
                    TrainJob(self.search.trial.changed(**values), self.graph, owners, math.inf)
                )
                scores[number], seconds = math.ceil(mrr * _UNIT), time.monotonic() - start
                report(Tried(values, seconds, mrr))
        group.sum(scores)
        if group.rank == 0:
            report(Chosen(self.search.choose(scores.tolist())))


def _train(job: TrainJob) -> float:
    events: list[Event] = []
    job.run(Group(), events.append)
    return next(event.metrics["MRR"] for event in events if isinstance(event, Kept))
