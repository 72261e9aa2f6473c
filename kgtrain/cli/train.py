"""`kgtrain train`."""

import argparse
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.as_rank import Job, as_rank
from kgtrain.cli.flags import add_flags, given
from kgtrain.errors import log
from kgtrain.launcher import is_rank
from kgtrain.recipes import auto
from kgtrain.recipes.resolve import RECIPES, overlay
from kgtrain.sections import require
from kgtrain.settings import SECTIONS
from kgtrain.settings_file import read_settings

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.training.checkpoints import RunState
    from kgtrain.training.run_folder import RunFolder

SUMMARY = "train a model"
USAGE = "%(prog)s DATA --output DIR [flags]\n       %(prog)s --resume DIR [flags]"
EXAMPLE = "kgtrain train sample --output runs/sample"
# Between ranks, whose paths may differ.
_COMPARED_BY_PRESENCE = ("resume", "overwrite", "init_from", "dry_run")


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
        "--init_from",
        metavar="MODEL",
        type=Path,
        help="start from this model, ours or DGL-KE's, and add rows for new names",
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        type=Path,
        help="settings in TOML, such as a run's settings.toml; flags win over it, and any "
        "switch --NAME is turned off by --no_NAME",
    )
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        help="where the settings that you leave alone come from [auto]",
    )
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="print the settings, the memory of a rank and the bytes that it sends, and stop",
    )
    add_flags(parser, SECTIONS, overridden=auto.CHOSEN)


def run(arguments: argparse.Namespace) -> None:
    began, flags = time.monotonic(), given(arguments, SECTIONS)
    file = read_settings(arguments.config) if arguments.config else {}
    typed, path = overlay(file, flags), _run_path(arguments)
    lead = partial(_lead, arguments, typed, flags, path, began)
    if not is_rank():
        lead(None)
        return

    from kgtrain.cli.data import data_files
    from kgtrain.training.run_folder import RunFolder

    present = {name: bool(vars(arguments)[name]) for name in _COMPARED_BY_PRESENCE}
    common = {"recipe": arguments.recipe or "auto", **present, **typed}
    progress, launchers = RunFolder(path).checkpoints.glance() if path else ([], [])
    checkpoint = progress, None if arguments.resume else launchers
    as_rank("kgtrain", common, data_files(arguments.data) or arguments.data, checkpoint, lead)


def _lead(
    arguments: argparse.Namespace,
    typed: Mapping[str, Any],
    flags: Mapping[str, Any],
    path: Path | None,
    began: float,
    job: Job | None,
) -> None:
    from kgtrain.cli.dry_run import describe
    from kgtrain.cli.planning import planned
    from kgtrain.cli.resume import resumed
    from kgtrain.training.run_folder import RunFolder

    with ExitStack() as stack:
        folder = RunFolder(path, arguments.overwrite) if path else None
        if folder:
            stack.callback(folder.close)
        if folder and (job.resumes if job else arguments.resume and folder.has_checkpoint):
            if job and not job.has_data:  # it was another host's, and the checkpoint has a copy
                arguments.data = None
            graph, state = resumed(folder, arguments, typed, job.settings(flags) if job else {})
        else:
            if folder and arguments.resume:
                _require_startable(folder, arguments.data)
            graph, state = planned(folder, arguments, typed, flags, job)
        if job:
            state = replace(state, origin=state.origin | {"launchers": job.launchers})
        if arguments.dry_run:
            print(describe(state.plan, graph), end="")
        elif folder:
            _train(graph, state, folder, began, job)


def _run_path(arguments: argparse.Namespace) -> Path | None:
    output, resume = arguments.output, arguments.resume
    if not resume:
        is_whole = arguments.data and (output or arguments.dry_run)
        require(bool(is_whole), "give DATA and --output DIR, or --resume DIR")
        return output
    require(not arguments.overwrite, "--overwrite would replace the run to --resume: drop one")
    require(
        not output or output.resolve() == resume.resolve(),
        "a resumed run stays in its folder: drop --output, or resume a copy of the folder",
    )
    return resume


def _require_startable(folder: "RunFolder", data: str | None) -> None:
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
    graph: "Graph", state: "RunState", folder: "RunFolder", began: float, job: Job | None
) -> None:
    from kgtrain.cli.dglke_train import write_outputs
    from kgtrain.cli.progress import Bar, Lines, print_metrics
    from kgtrain.training.events import Evaluated, Event, Saved
    from kgtrain.training.launch import train

    with closing(Bar()) as bar:
        lines = Lines(bar)

        def report(event: Event) -> None:
            if isinstance(event, Saved) and "dglke" in state.origin:
                write_outputs(state, graph, folder.path)
            lines(event)
            if isinstance(event, Evaluated) and event.split == "test":
                log.info(f"Ranked the test split in {event.seconds:.1f} s:")
                print_metrics(event.metrics)

        train(graph, state, lambda: folder, report, began, job.ranks if job else None)
