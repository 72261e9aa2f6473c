"""`kgtrain train` and `kgtrain tune`."""

import argparse
import os
import re
import shlex
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

from kgtrain.api import PARTS
from kgtrain.cli.entry import as_rank
from kgtrain.cli.flags import given
from kgtrain.config.reading import FILES, TEXTS
from kgtrain.config.sections import picked
from kgtrain.config.settings import all_sections
from kgtrain.config.space import read_space
from kgtrain.core.errors import log, require
from kgtrain.core.launcher import is_rank
from kgtrain.core.terminal import for_terminal, is_watched, leave_out_details
from kgtrain.distributed.events import Ended, Evaluated, Event, Report
from kgtrain.training.request import Request

SAMPLE_FACT = "person_5", "lives_in", "city_5"  # of its test split
_COLUMNS = 80
# Between ranks, whose paths may differ.
_COMPARED_BY_PRESENCE = (
    "resume", "overwrite", "init_from", "dry_run", "mappings", "memory", *FILES, *TEXTS,
)  # fmt: skip


def run(arguments: argparse.Namespace) -> None:
    began, values = time.monotonic(), vars(arguments)
    if arguments.data and not (arguments.output or arguments.resume or arguments.dry_run):
        require(not is_rank(), "under a launcher, give --output DIR or --resume DIR")
        require(not arguments.overwrite, "--overwrite needs --output, to name the run to replace")
        arguments.output = _new_folder(arguments.data)
    leave_out_details(arguments.verbose, values)
    show = partial(_show, arguments.data == "sample" and not os.path.exists("sample"))
    request = picked(Request, values, flags=given(arguments, all_sections()))
    typed = request.typed()
    from kgtrain.training.trainer import train

    if arguments.repeats is not None:
        from kgtrain.training.repeats import repeated

        for own, start in repeated(request, arguments.repeats):
            train(own, own.typed(), start, show, None)
        if not request.dry_run:
            command = shlex.join(["kgtrain", "compare", str(request.path)])
            log.info(f"For their mean and standard deviation: {command}")
        return
    if not is_rank():
        train(request, typed, began, show, None)
        return

    from kgtrain.cli.data import data_files
    from kgtrain.data.partition_folder import PARTITION
    from kgtrain.training.run_folder import RunFolder

    present = {name: bool(values[name]) for name in _COMPARED_BY_PRESENCE}
    common = {"recipe": request.recipe or "auto", **request.reading.given(), **present, **typed}
    path = request.path
    progress, launchers = RunFolder(path).checkpoints.glance() if path else ([], [])
    checkpoint = progress, None if request.resume else launchers
    found = data_files(request.data)
    # A partition's index has the checksums of its other files, so no rank need read them all.
    data = [each for each in found if each.name == PARTITION.index] or found or request.data
    as_rank("kgtrain", common, data, checkpoint, partial(train, request, typed, began, show))


def tune(arguments: argparse.Namespace) -> None:
    from kgtrain.api.tune import TuneRequest, search

    began, flags = time.monotonic(), given(arguments, all_sections())
    flags.pop("time_limit")  # which is the whole search's
    space = read_space(arguments.space) if arguments.space else None
    search(picked(TuneRequest, vars(arguments), flags=flags, space=space), began)


def _new_folder(data: str) -> Path:
    """One under runs/ that is named after the data."""
    name = re.sub(r"[^\w-]+", "", Path(os.path.abspath(data)).name.split(".")[0]) or "run"
    paths = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _show(is_sample: bool, event: Event, lines: Report) -> None:
    from kgtrain.inference.scope import in_words

    lines(event)
    has_summary = sys.stdout.isatty() and is_watched()
    if isinstance(event, Evaluated) and event.split == "test" and not has_summary:
        for name, value in event.metrics.items():
            print(f"{name:<8} {value:.4f}  {in_words(event.protocol)}".rstrip())
    elif isinstance(event, Ended):
        _suggest(event, is_sample)


def _suggest(run: Ended, is_sample: bool) -> None:
    took = f"{run.seconds:.0f} s" if run.seconds < 120 else f"{run.seconds / 60:,.0f} minutes"
    head, relation = run.question
    asked, aim = {"head": head, "relation": relation}, "predict missing links"
    if is_sample:  # which has none
        asked, aim = dict(zip(PARTS, SAMPLE_FACT, strict=True)), "explain a fact that was held out"
    words = [f"--{k}{'=' if v.startswith('-') else ' '}{shlex.quote(v)}" for k, v in asked.items()]
    lines = [f"  kgtrain predict {shlex.quote(run.folder)}"]
    for word in map(for_terminal, [*words, *["--top 3"] * (not is_sample), "--explain"]):
        if len(lines[-1]) + len(word) > _COLUMNS - 3:
            lines[-1:] = f"{lines[-1]} \\", "   "
        lines[-1] += f" {word}"
    log.info(f"\nThe run took {took}, and its model is in {run.folder}.")
    log.info("\n".join([f"To {aim}:", *lines]))
