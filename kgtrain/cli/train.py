"""`kgtrain train`."""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kgtrain.cli.entry import as_rank
from kgtrain.cli.flags import add_data_flags, add_flags, add_mappings_flag, data_files, given
from kgtrain.config.reading import FILES, TEXTS, Reading
from kgtrain.config.recipes import RECIPES
from kgtrain.config.sections import picked
from kgtrain.config.settings import all_sections
from kgtrain.core.errors import log
from kgtrain.core.launcher import is_rank
from kgtrain.core.registry import HEADS
from kgtrain.training.request import Request

if TYPE_CHECKING:
    from kgtrain.distributed.events import Event, Report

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
    chosen = {name for head in HEADS.values() for name in head.chosen()}
    add_flags(parser, all_sections(), overridden=chosen, leading=_MOST_USED)


def run(arguments: argparse.Namespace) -> None:
    began, values = time.monotonic(), vars(arguments)
    reading, flags = Reading.pick(values), given(arguments, all_sections())
    request = picked(Request, values, reading=reading, flags=flags)
    typed = request.typed()
    from kgtrain.training.trainer import train

    if not is_rank():
        train(request, typed, began, _show, None)
        return

    from kgtrain.training.run_folder import RunFolder

    present = {name: bool(values[name]) for name in _COMPARED_BY_PRESENCE}
    common = {"recipe": request.recipe or "auto", **request.reading.given(), **present, **typed}
    path = request.path
    progress, launchers = RunFolder(path).checkpoints.glance() if path else ([], [])
    checkpoint = progress, None if request.resume else launchers
    data = data_files(request.data) or request.data
    as_rank("kgtrain", common, data, checkpoint, partial(train, request, typed, began, _show))


def _show(event: "Event", lines: "Report") -> None:
    from kgtrain.distributed.events import Evaluated
    from kgtrain.training.progress import print_metrics

    lines(event)
    if isinstance(event, Evaluated) and event.split == "test":
        log.info(f"Ranked the test split in {event.seconds:.1f} s:")
        print_metrics(event.metrics, event.protocol)
