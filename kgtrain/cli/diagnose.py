"""`kgtrain diagnose`."""

import argparse
import json

from kgtrain.api.diagnose import FLAGS, FROM_THE_RUN, diagnosed
from kgtrain.cli.flags import add_data_flags, add_flags, add_model, add_model_flags, given, opened
from kgtrain.config.reading import Reading
from kgtrain.config.settings import SECTIONS

SUMMARY = "measure the noise of a model's gradients, and advise on batches and negatives"
USAGE = "%(prog)s MODEL [DATA] [flags]"
EXAMPLES = "kgtrain diagnose runs/sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help="as for train [the triples kept with the model]")
    add("--json", action="store_true", help="print it all as JSON")
    add(
        "--lr", metavar="X", type=float, default=argparse.SUPPRESS, help="the rate [the run's mean]"
    )
    add_flags(
        parser, SECTIONS, only={*FLAGS} - {"lr"}, overridden=FROM_THE_RUN, chooser="the run's"
    )
    add_data_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.training.progress import lines

    typed = {name: value for name, value in given(arguments, SECTIONS).items() if name in FLAGS}
    model, reading = opened(arguments.model, arguments), Reading.pick(vars(arguments))
    found = diagnosed(model, arguments.data, reading, typed)
    tables = ("\n".join(lines(each)) for each in found)
    print(json.dumps(found) if arguments.json else "\n\n".join(tables))
