"""The workers of `kgtrain tune`. Each trains one model after another, as its parent directs.

A worker waits while the parent hears it, and then finds the answer in its own folder.
"""

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.custom import CustomScore
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError
from kgtrain.data.files import table_file
from kgtrain.distributed import events
from kgtrain.distributed.events import Event, Report, TrialEnded, TrialValidated
from kgtrain.distributed.group import Group
from kgtrain.training.jobs import TrainJob
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.state import TrainingState


class _Pruned(Exception):
    pass


@dataclass(frozen=True)
class TuningJob:
    graph: SharedGraph
    custom: CustomScore | None
    scratch: Path
    deadline: float  # by which every trial ends, however few steps it has taken

    def folder(self, worker: int) -> Path:
        """With the answer, and the tables of the worker's last model."""
        return self.scratch / str(worker)

    def answer(self, worker: int, value: Any) -> None:
        self.folder(worker).mkdir(exist_ok=True)
        (self.folder(worker) / "answer.json").write_text(json.dumps(value))

    def run(self, group: Group, report: Report) -> None:
        def ask(event: Event) -> Any:
            report(event)
            return json.loads((self.folder(group.rank) / "answer.json").read_text())

        ended = TrialEnded(group.rank)
        while values := ask(ended):
            start = time.monotonic()
            try:
                outcome = self._train(Settings.pick(values | {"custom": self.custom}), group, ask)
            except _Pruned:
                outcome = {}
            except KgtrainError as error:
                outcome = {"fault": str(error)}
            ended = TrialEnded(group.rank, time.monotonic() - start, **outcome)

    def _train(self, settings: Settings, group: Group, ask: Any) -> dict[str, Any]:
        state, outcome = TrainingState(settings, self.graph, {}, None), dict[str, Any]()
        interval = settings.validation.eval_interval

        def hear(event: Event) -> None:
            match event:
                case events.Evaluated():
                    number = math.ceil(event.step / interval)
                    is_last = event.step >= settings.rounds
                    if (
                        ask(TrialValidated(group.rank, number, event.metrics["MRR"]))
                        and not is_last
                    ):
                        raise _Pruned
                case events.Improved():
                    best.update({name: table.copy() for name, table in state.values.items()})
                case events.Kept():
                    outcome["metrics"] = event.metrics
                case events.Trained():
                    outcome["steps"] = event.steps

        best: dict[str, np.ndarray] = {}
        job = TrainJob.from_noise(state)
        job.deadline = self.deadline
        job.fit(Group(group.heartbeat), hear)
        for name, table in best.items():
            np.save(table_file(self.folder(group.rank), name), table)
        return outcome
