"""`kgtrain train` and `kgtrain tune`."""

import argparse
import shlex
import time
from functools import partial

from kgtrain.cli.entry import as_rank
from kgtrain.cli.flags import given
from kgtrain.config.reading import FILES, TEXTS
from kgtrain.config.sections import picked
from kgtrain.config.settings import all_sections
from kgtrain.config.space import read_space
from kgtrain.core.errors import log
from kgtrain.core.launcher import is_rank
from kgtrain.distributed.events import Evaluated, Event, Report
from kgtrain.training.request import Request

# Between ranks, whose paths may differ.
_COMPARED_BY_PRESENCE = (
    "resume", "overwrite", "init_from", "dry_run", "mappings", "memory", *FILES, *TEXTS,
)  # fmt: skip


def run(arguments: argparse.Namespace) -> None:
    began, values = time.monotonic(), vars(arguments)
    request = picked(Request, values, flags=given(arguments, all_sections()))
    typed = request.typed()
    from kgtrain.training.trainer import train

    if arguments.repeats is not None:
        from kgtrain.training.repeats import repeated

        for own, start in repeated(request, arguments.repeats):
            train(own, own.typed(), start, _show, None)
        if not request.dry_run:
            command = shlex.join(["kgtrain", "compare", str(request.path)])
            log.info(f"For their mean and standard deviation: {command}")
        return
    if not is_rank():
        train(request, typed, began, _show, None)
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
    as_rank("kgtrain", common, data, checkpoint, partial(train, request, typed, began, _show))


def tune(arguments: argparse.Namespace) -> None:
    from kgtrain.api.tune import TuneRequest, search

    began, flags = time.monotonic(), given(arguments, all_sections())
    flags.pop("time_limit")  # which is the whole search's
    space = read_space(arguments.space) if arguments.space else None
    search(picked(TuneRequest, vars(arguments), flags=flags, space=space), began)


def _show(event: Event, lines: Report) -> None:
    from kgtrain.training.progress import in_a_line, print_metrics

    lines(event)
    if isinstance(event, Evaluated) and event.split == "test":
        log.info(f"Ranked the test split in {event.seconds:.1f} s:")
        print_metrics(event.metrics, event.protocol)
        if event.embeddings:
            log.info(f"The embeddings alone:  {in_a_line(event.embeddings)}")
