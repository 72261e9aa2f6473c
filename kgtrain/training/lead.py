"""Starting or resuming a run."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from kgtrain.core.errors import require
from kgtrain.core.files import CHECKPOINTS, MODEL_FOLDER, SETTINGS
from kgtrain.data.graph import Graph
from kgtrain.dglke.outputs import write_outputs
from kgtrain.distributed.events import Event, Report, Saved
from kgtrain.training.checkpoints import RunState
from kgtrain.training.dry_run import dry_run
from kgtrain.training.planning import planned
from kgtrain.training.progress import Bar, ProgressLines
from kgtrain.training.request import LaunchedJob, Request
from kgtrain.training.resume import resumed
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.tracking import Callback, Tracker, to_tensorboard
from kgtrain.training.trainer import train

# Tells the user of an event. It is also given what writes the usual line, and moves the bar.
Show = Callable[[Event, Report], None]


def lead(
    request: Request, typed: Mapping[str, Any], began: float, show: Show, job: LaunchedJob | None
) -> None:
    """Start or resume a run, alone or as the lead of a launcher's `job`."""
    with ExitStack() as stack:
        folder = RunFolder(request.path, request.overwrite) if request.path else None
        if folder:
            stack.callback(folder.close)
        if folder and (job.resumes if job else request.resume and folder.has_checkpoint):
            if job and not job.has_data:  # it was another host's, and the checkpoint has a copy
                request = replace(request, data=None)
            launched = job.settings(request.flags) if job else {}
            graph, state = resumed(folder, request, typed, launched)
        else:
            if folder and request.resume:
                _require_startable(folder, request.data)
            graph, state = planned(folder, request, typed, job)
        if job:
            state = replace(state, origin=state.origin | {"launchers": job.launchers})
        if request.dry_run:
            dry_run(graph, state, folder, job.ranks if job else None)
        elif folder:
            _train(graph, state, folder, began, show, job, request.callback)


def _require_startable(folder: RunFolder, data: Any) -> None:
    """--resume has found no checkpoint."""
    path = folder.path
    require(
        not (path.name in (MODEL_FOLDER, CHECKPOINTS) and (path.parent / SETTINGS).exists()),
        f"--resume takes the run folder, which is {path.parent}",
    )
    require(
        not folder.has_run,
        f"{path} holds a run, but no checkpoint: replace it with --output {path} --overwrite"
        + f", or build on its model with --init_from {path}" * (path / MODEL_FOLDER).exists(),
    )
    require(data is not None, f"{path} holds no checkpoint: give DATA too, to start a run there")


def _train(
    graph: Graph,
    state: RunState,
    folder: RunFolder,
    began: float,
    show: Show,
    job: LaunchedJob | None,
    callback: Callback | None,
) -> None:

    with closing(Bar()) as bar, ExitStack() as exits:
        lines, callbacks = ProgressLines(bar), [callback] if callback else []
        if state.plan.settings.watching.tensorboard:
            callbacks.append(to_tensorboard(folder.tensorboard, exits))
        track = Tracker(callbacks, state.is_refitting)

        def report(event: Event) -> None:
            if isinstance(event, Saved) and "dglke" in state.origin:
                write_outputs(state, graph, folder.path)
            show(event, lines)
            track(event)

        train(graph, state, lambda: folder, report, began, job.ranks if job else None)
