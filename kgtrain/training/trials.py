"""Runs the trials of a search. Each worker trains whole ones, alone, on tables of its own."""

import math
import time
from dataclasses import dataclass

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.recipes.search import WEIGHTS, Search
from kgtrain.settings import Settings
from kgtrain.training.events import Chosen, Event, Kept, Report, Tried
from kgtrain.training.jobs import TrainJob, random_tables
from kgtrain.training.position import Position
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.stopping import Stop

_UNIT = 10**9  # workers sum whole numbers


@dataclass(frozen=True)
class TrialJob:
    search: Search
    graph: SharedGraph
    deadline: float  # no trial starts that would end after it

    def run(self, group: Group, report: Report) -> None:
        scores, seconds = np.zeros(len(WEIGHTS), np.int64), 0.0
        for number in range(group.rank, len(WEIGHTS), group.size):
            if (start := time.monotonic()) + seconds < self.deadline:
                values = {"regularization_coef": WEIGHTS[number]}
                mrr = self._train(self.search.trial.changed(**values), Group(group.pulse))
                scores[number], seconds = math.ceil(mrr * _UNIT), time.monotonic() - start
                report(Tried(values, seconds, mrr))
        group.sum(scores)
        if group.rank == 0:
            report(Chosen(self.search.choose(scores.tolist())))

    def _train(self, settings: Settings, alone: Group) -> float:
        tables = random_tables(settings, self.graph.entities, self.graph.relations)
        start = Position.first(settings.train)
        events: list[Event] = []
        TrainJob(settings, self.graph, tables, start, math.inf, Stop()).run(alone, events.append)
        return next(event.metrics["MRR"] for event in events if isinstance(event, Kept))
