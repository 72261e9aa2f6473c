"""A run folder as it stands, while its run may still be writing to it, and its curves."""

import json
import math
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.file import read_settings
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import MODEL_FOLDER, reading
from kgtrain.data.holdout import without_validation
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import find_model, load_model, open_arrays
from kgtrain.training.checkpoints import BEST, VALUES, Checkpoints
from kgtrain.training.run_folder import RunFolder

Record = dict[str, Any]
_AT_STEPS = "interval", "evaluated", "diagnosed"


@dataclass
class Training:
    """One from noise, however often it was resumed. `at` is in the steps of all workers."""

    planned: int = 0
    triples: int = 0  # in a step
    end: int | None = None  # unless it is going on, or was killed
    events: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))
    _workers: int = 1
    _clock: list[tuple[int, float]] = field(default_factory=lambda: [(0, 0.0)])
    _began: float = 0.0
    _kept: Record | None = None  # the validation of the model that was saved

    def start(self, started: Record) -> None:
        """What came after the checkpoint was lost, and is done again."""
        first, self._workers = int(started["first"]), int(started["workers"])
        self.planned, self.triples = int(started["steps"]), int(started["triples_per_step"])
        self._began, self.end, self._kept = self.seconds(first), None, None
        self._clock = [*(each for each in self._clock if each[0] < first), (first, self._began)]
        for own in self.events.values():
            own[:] = [each for each in own if each["at"] <= first and each.get("split") != "test"]

    def add(self, event: Record) -> None:
        if (kind := event["event"]) == "trained":
            self.end = int(event["steps"])
            self._clock.append((self.end, max(self._began + event["seconds"], self._clock[-1][1])))
        elif kind in ("kept", "revalidated"):
            self._kept = (self.last_ranking("valid") or {}) | event
        elif kind in _AT_STEPS:
            at = event["steps"] if kind == "diagnosed" else event["step"] * self._workers
            self.events[kind].append(event | {"at": (at := min(int(at), self.planned))})
            if kind == "interval" and event["worker"] == 0:
                self._clock.append((at, self._clock[-1][1] + float(event["seconds"])))

    @property
    def steps(self) -> int:
        return self._clock[-1][0]

    def seconds(self, steps: int) -> float:
        """Of training until then, with its pauses. Past the last record, at the mean pace."""
        known, seconds = self._clock[-1]
        if steps > known:
            return seconds * steps / known if known else math.nan
        return float(np.interp(steps, *np.transpose(self._clock)))

    @property
    def losses(self) -> list[tuple[int, float]]:
        """The mean of the workers."""
        by_step = defaultdict(list)
        for event in self.events["interval"]:
            by_step[event["at"]].append(float(event["losses"]["loss"]))
        return [(at, float(np.mean(own))) for at, own in sorted(by_step.items())]

    def last_ranking(self, split: str) -> Record | None:
        """That of the saved model, if it has one of its own."""
        own = [event for event in self.events["evaluated"] if event["split"] == split]
        return self._kept if split == "valid" and self._kept else next(reversed(own), None)

    def mrrs(self, split: str) -> list[tuple[int, float]]:
        own = (event for event in self.events["evaluated"] if event["split"] == split)
        return [(event["at"], float(event["metrics"]["MRR"])) for event in own]

    @property
    def times(self) -> dict[int, Counter[str]]:
        """Each worker's seconds by phase."""
        found: dict[int, Counter[str]] = defaultdict(Counter)
        for event in self.events["interval"]:
            rest = max(0, event["seconds"] - sum(event["phases"].values()))
            found[event["worker"]].update(event["phases"] | {"other": rest})
        return dict(sorted(found.items()))


@dataclass(frozen=True)
class RunRecord:
    name: str
    settings: dict[str, Any]
    trainings: list[Training]  # none, for a model folder that stands alone
    model: StoredModel | None
    state: str  # in words


def open_runs(paths: Sequence[Path]) -> list[RunRecord]:
    """Each is named by as much of its path as tells it from the others."""
    wholes = [path.resolve() for path in paths]
    wholes = [p.parent if p.name == MODEL_FOLDER and _has_records(p.parent) else p for p in wholes]
    shared = os.path.commonpath([path.parent for path in wholes])
    own = dict(zip(wholes, paths, strict=True))
    return [_opened(path, given, str(path.relative_to(shared))) for path, given in own.items()]


def _opened(path: Path, given: Path, name: str) -> RunRecord:
    if not _has_records(path):
        require(bool(find_model(path)), f"{given} is not a run of kgtrain's, nor its model folder")
        model = load_model(path)
        state = "a model, without its run's records"
        return RunRecord(name, dict(model.trained_with), [], model, state)
    folder = RunFolder(path)
    settings, metrics = folder.records
    values = read_settings(settings)
    last = (trainings := read_history(metrics, bool(values.get("refit"))))[-1]
    if last.end is not None and not folder.is_replacing and find_model(path):
        model = load_model(path)
        end = "ended" if model.is_finished else "stopped"
        state = f"{end} at step {last.steps:,} of {last.planned:,}"
        return RunRecord(name, values, trainings, model, state)
    try:
        found = _checkpointed(folder.checkpoints) if folder.has_checkpoint else None
    except KgtrainError:  # the run may have replaced that checkpoint meanwhile
        found = _checkpointed(folder.checkpoints)
    shown = f"the model of step {found[1]:,} is shown" if found else "it has no model to show yet"
    steps = max(last.steps, found[1] if found else 0)
    progress = f"past step {steps:,} of {last.planned:,}" if last.planned else "not yet training"
    state = f"in progress, or killed, {progress}; {shown}"
    return RunRecord(name, values, trainings, found[0] if found else None, state)


def _has_records(path: Path) -> bool:
    return all(map(Path.is_file, RunFolder(path).records))


def read_history(path: Path, refits: bool) -> list[Training]:
    """The run's training, and then any refit. A last line may be half written."""
    trainings = [Training()]
    with reading(path), open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not (line.endswith(b"\n") and line.strip()):
                continue
            with reading(f"line {number:,}"):
                event = dict(json.loads(line))
                if event["event"] != "started":
                    trainings[-1].add(event)
                    continue
                if refits and not event["first"] and len(trainings) == 1 and trainings[0].end:
                    trainings.append(Training())
                trainings[-1].start(event)
    return trainings


def _checkpointed(checkpoints: Checkpoints) -> tuple[StoredModel, int] | None:
    state = checkpoints.load()
    settings = state.plan.settings
    if not (position := state.position) or not settings.model.is_whole_in_checkpoints:
        return None
    is_best = bool(position.best and settings.validation.keep_best and not state.is_refitting)
    checkpoints.verify(kind := BEST if is_best else VALUES)
    graph = checkpoints.read_graph()
    graph = without_validation(graph) if state.is_refitting else graph
    with checkpoints.whole(kind, Path(tempfile.gettempdir())) as paths:
        tables = open_arrays(min(paths).parent, settings.model, graph, {})
    model = StoredModel(settings.model, graph, tables, settings.flat(), is_finished=False)
    return model, position.best_step if is_best else position.steps
