"""A run folder as it stands, while its run may still be writing to it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgtrain.data.holdout import without_validation
from kgtrain.errors import KgtrainError
from kgtrain.model.file_names import MODEL_FOLDER
from kgtrain.model.folder import StoredModel, find_model, load_model, open_tables
from kgtrain.model.graph_files import table_file
from kgtrain.reporting.history import Training, read_history
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.sections import require
from kgtrain.settings import Settings
from kgtrain.settings_file import read_settings
from kgtrain.training.checkpoints import BEST, VALUES, Checkpoints
from kgtrain.training.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    trainings: list[Training]  # none, for a model folder that stands alone
    model: StoredModel | None
    state: str  # in words


def open_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    wholes = [path.resolve() for path in paths]
    wholes = [p.parent if p.name == MODEL_FOLDER and _has_records(p.parent) else p for p in wholes]
    shared = os.path.commonpath([path.parent for path in wholes])
    own = dict(zip(wholes, paths, strict=True))
    return [_opened(path, given, str(path.relative_to(shared))) for path, given in own.items()]


def _has_records(path: Path) -> bool:
    return all(map(Path.is_file, RunFolder(path).records))


def _opened(path: Path, given: Path, name: str) -> Run:
    if not _has_records(path):
        require(bool(find_model(path)), f"{given} is not a run of kgtrain's, nor its model folder")
        model = load_model(path)
        return Run(name, dict(model.trained_with), [], model, "a model, without its run's records")
    folder = RunFolder(path)
    settings, metrics = folder.records
    values = read_settings(settings)
    last = (trainings := read_history(metrics, bool(values.get("refit"))))[-1]
    if last.end is not None and not folder.is_replacing and find_model(path):
        model = load_model(path)
        end = "ended" if model.is_finished else "stopped"
        state = f"{end} at step {last.steps:,} of {last.planned:,}"
        return Run(name, values, trainings, model, state)
    try:
        found = _checkpointed(folder.checkpoints) if folder.has_checkpoint else None
    except KgtrainError:  # the run may have replaced that checkpoint meanwhile
        found = _checkpointed(folder.checkpoints)
    shown = f"the model of step {found[1]:,} is shown" if found else "it has no model to show yet"
    steps = max(last.steps, found[1] if found else 0)
    progress = f"past step {steps:,} of {last.planned:,}" if last.planned else "not yet training"
    state = f"in progress, or killed, {progress}; {shown}"
    return Run(name, values, trainings, found[0] if found else None, state)


def _checkpointed(checkpoints: Checkpoints) -> tuple[StoredModel, int] | None:
    """A retrieval head's vectors are not up to date there."""
    state = checkpoints.load()
    settings: Settings = state.plan.settings
    if not (position := state.position) or settings.retrieves:
        return None
    is_best = bool(position.best and settings.validation.keep_best and not state.is_refitting)
    checkpoints.verify(kind := BEST if is_best else VALUES)
    folder, graph = checkpoints.path(kind), checkpoints.read_graph()
    if state.is_refitting:
        graph = without_validation(graph)
    names = ScoreSpec.of(settings.model).tables(0, 0)
    tables = open_tables({name: table_file(folder, name) for name in names}, settings.model, graph)
    model = StoredModel(settings.model, graph, tables, settings.flat(), is_finished=False)
    return model, position.best_step if is_best else position.steps
