"""`kgtrain train`."""

import argparse
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.as_rank import Job, as_rank
from kgtrain.cli.data import add_data_flags, add_mappings_flag, data_files
from kgtrain.cli.flags import add_flags, given
from kgtrain.cli.request import Request
from kgtrain.data.reading import FILES, TEXTS, Reading
from kgtrain.errors import log
from kgtrain.launcher import is_rank
from kgtrain.recipes import auto, retrieval
from kgtrain.recipes.resolve import RECIPES
from kgtrain.sections import require
from kgtrain.settings import SECTIONS

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.training.checkpoints import RunState
    from kgtrain.training.events import Event, Report
    from kgtrain.training.run_folder import RunFolder
    from kgtrain.training.tracking import Callback

SUMMARY = "train a model"
USAGE = "%(prog)s DATA --output DIR [flags]\n       %(prog)s --resume DIR [flags]"
EXAMPLES = """kgtrain train sample --output runs/sample
kgtrain train edges.csv --output runs/mine --time_limit 600
kgtrain train --resume runs/mine"""
_MOST_USED = "model_name", "hidden_dim", "epochs", "time_limit", "seed", "gpu"
# Between ranks, whose paths may differ.
_COMPARED_BY_PRESENCE = (
    "resume", "overwrite", "init_from", "dry_run", "mappings", "memory", *FILES, *TEXTS,
)  # fmt: skip

# Tells the user of an event. It is also given what writes the usual line, and moves the bar.
Show = Callable[["Event", "Report"], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="a folder of train, valid and test files, one file of triples, a built-in name "
        "such as FB15k, or sample",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, help="the run folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is there")
    parser.add_argument(
        "--resume",
        metavar="DIR",
        type=Path,
        help="go on with this run from its checkpoint; with DATA, start it if it is not there",
    )
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="print the settings, the memory of a rank and the bytes that it sends, and stop",
    )
    more = parser.add_argument_group("What else a run may start from")
    more.add_argument(
        "--init_from",
        metavar="MODEL",
        type=Path,
        help="start from this model, ours or DGL-KE's, and add rows for new names",
    )
    add_mappings_flag(more)
    more.add_argument(
        "--config",
        metavar="FILE",
        type=Path,
        help="settings in TOML, such as a run's settings.toml; flags win over it, and any "
        "switch --NAME is turned off by --no_NAME",
    )
    more.add_argument(
        "--recipe",
        choices=RECIPES,
        help="where the settings that you leave alone come from [auto]",
    )
    for name in TEXTS:
        more.add_argument(
            f"--{name}",
            metavar="FILE",
            type=Path,
            help=f"names and their texts, for the retrieval head [DATA's {name} file]",
        )
    more.add_argument(
        "--memory", metavar="DIR", type=Path, help="for --objective memory: the one to learn from"
    )
    add_data_flags(parser)
    add_flags(parser, SECTIONS, overridden=auto.CHOSEN | retrieval.CHOSEN, leading=_MOST_USED)


def run(arguments: argparse.Namespace) -> None:
    began, values = time.monotonic(), vars(arguments)
    values |= {"reading": Reading.pick(values), "flags": given(arguments, SECTIONS)}
    request = Request(**{f.name: values[f.name] for f in fields(Request) if f.name in values})
    typed = request.typed()
    if not is_rank():
        lead(request, typed, began, _show, None)
        return

    from kgtrain.training.run_folder import RunFolder

    present = {name: bool(values[name]) for name in _COMPARED_BY_PRESENCE}
    common = {"recipe": request.recipe or "auto", **request.reading.given(), **present, **typed}
    path = request.path
    progress, launchers = RunFolder(path).checkpoints.glance() if path else ([], [])
    checkpoint = progress, None if request.resume else launchers
    data = data_files(request.data) or request.data
    as_rank("kgtrain", common, data, checkpoint, partial(lead, request, typed, began, _show))


def _show(event: "Event", lines: "Report") -> None:
    from kgtrain.cli.progress import print_metrics
    from kgtrain.training.events import Evaluated

    lines(event)
    if isinstance(event, Evaluated) and event.split == "test":
        log.info(f"Ranked the test split in {event.seconds:.1f} s:")
        print_metrics(event.metrics)


def lead(
    request: Request, typed: Mapping[str, Any], began: float, show: Show, job: Job | None
) -> None:
    """Start or resume a run, alone or as the lead of a launcher's `job`."""
    from kgtrain.cli.dry_run import describe
    from kgtrain.cli.planning import planned
    from kgtrain.cli.resume import resumed
    from kgtrain.training.run_folder import RunFolder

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
            print(describe(state.plan, graph, state.corpus), end="")
        elif folder:
            _train(graph, state, folder, began, show, job, request.callback)


def _require_startable(folder: "RunFolder", data: Any) -> None:
    """--resume has found no checkpoint."""
    path = folder.path
    require(
        not (path.name in ("model", "checkpoints") and (path.parent / "settings.toml").exists()),
        f"--resume takes the run folder, which is {path.parent}",
    )
    require(
        not folder.has_run,
        f"{path} holds a run, but no checkpoint: replace it with --output {path} --overwrite"
        + f", or build on its model with --init_from {path}" * (path / "model").exists(),
    )
    require(data is not None, f"{path} holds no checkpoint: give DATA too, to start a run there")


def _train(
    graph: "Graph",
    state: "RunState",
    folder: "RunFolder",
    began: float,
    show: Show,
    job: Job | None,
    callback: "Callback | None",
) -> None:
    from kgtrain.cli.dglke_train import write_outputs
    from kgtrain.cli.progress import Bar, Lines
    from kgtrain.training.events import Saved
    from kgtrain.training.launch import train
    from kgtrain.training.tracking import Tracker, to_tensorboard

    with closing(Bar()) as bar, ExitStack() as exits:
        lines, callbacks = Lines(bar), [callback] if callback else []
        if state.plan.settings.watching.tensorboard:
            callbacks.append(to_tensorboard(folder.tensorboard, exits))
        track = Tracker(callbacks, state.is_refitting)

        def report(event: "Event") -> None:
            if isinstance(event, Saved) and "dglke" in state.origin:
                write_outputs(state, graph, folder.path)
            show(event, lines)
            track(event)

        train(graph, state, lambda: folder, report, began, job.ranks if job else None)
