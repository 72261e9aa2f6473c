"""`kgtrain eval`."""

import argparse
import json
from pathlib import Path

from kgtrain.cli.flags import (
    add_data_flags,
    add_flags,
    add_memory_flags,
    add_model,
    add_model_flags,
    given,
    opened,
)
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.reading import Reading

SUMMARY = "rank held-out triples with a trained model"
USAGE = "%(prog)s MODEL [DATA] [flags]"
EXAMPLES = """kgtrain eval runs/sample --by_relation
kgtrain eval runs/sample new_triples.tsv --json"""
_SECTIONS = (EvalSettings, ComputeSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        nargs="?",
        help="as for train; a lone file is ranked whole [the splits kept with the model]",
    )
    add("--split", choices=("train", "valid", "test"), default="test", help="what to rank [test]")
    add("--json", action="store_true", help="print it all as a JSON object")
    add("--by_relation", action="store_true", help="show each relation's figures too")
    add("--no_baselines", action="store_true", help="leave the untrained baselines out")
    add(
        "--false_triples",
        metavar="FILE",
        help="also tell the split from these [DATA's test_negatives file]",
    )
    add(
        "--valid_false_triples",
        metavar="FILE",
        help="to fit the thresholds on [DATA's valid_negatives file]",
    )
    more = "other models of the graph: rank by all of them, as predict does"
    add("--together_with", metavar="MODEL", nargs="+", type=Path, default=[], help=more)
    add_memory_flags(parser)
    add_flags(parser, _SECTIONS)
    add_data_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.api.evaluate import Evaluation
    from kgtrain.cli.eval_table import lines

    evaluation = Evaluation(
        opened(arguments.model, arguments),
        arguments.data,
        Reading.pick(vars(arguments)),
        arguments.split,
        not arguments.no_baselines,
        arguments.false_triples,
        arguments.valid_false_triples,
        arguments.memory,
        arguments.memory_weight,
        [opened(path, arguments) for path in arguments.together_with],
    )
    found = evaluation.report(given(arguments, _SECTIONS))
    print(json.dumps(found) if arguments.json else "\n".join(lines(found, arguments.by_relation)))
