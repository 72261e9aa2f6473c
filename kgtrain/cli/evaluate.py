"""`kgtrain eval`."""

import argparse
import json
from pathlib import Path

from kgtrain.cli.entry import warn
from kgtrain.cli.flags import add_flags, given
from kgtrain.errors import log
from kgtrain.recipes.devices import workers_for
from kgtrain.settings import ComputeSettings, EvalSettings

SUMMARY = "rank held-out triples with a trained model"
USAGE = "%(prog)s MODEL [DATA] [flags]"
EXAMPLE = "kgtrain eval runs/sample sample --json"
_SECTIONS = (EvalSettings, ComputeSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a run or model folder")
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="as for train; a lone file is ranked whole [the splits kept with the model]",
    )
    parser.add_argument(
        "--split", choices=("train", "valid", "test"), default="test", help="what to rank [test]"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as a JSON object")
    add_flags(parser, _SECTIONS)


def run(arguments: argparse.Namespace) -> None:
    typed = workers_for(given(arguments, _SECTIONS))
    settings, compute = EvalSettings.pick(typed), ComputeSettings.pick(typed)
    warn(settings.idle_notes(typed) + compute.idle_in_ranking(typed))

    from kgtrain.cli.data import load_data
    from kgtrain.data.triples import Weights
    from kgtrain.model.folder import load_model

    model, split = load_model(arguments.model), arguments.split
    data = None if arguments.data is None else load_data(arguments.data, Weights.IGNORED, split)
    triples, known = model.questions(split, data)

    from kgtrain.cli.progress import print_metrics
    from kgtrain.training.launch import rank

    result = rank(model, split, triples, known, settings, compute)
    log.info(f"Ranked the {split} split in {result.seconds:.1f} s:")
    if arguments.json:
        print(json.dumps(result.metrics))
    else:
        print_metrics(result.metrics)
