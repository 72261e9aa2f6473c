"""`kgtrain memory build`."""

import argparse
from pathlib import Path

from kgtrain.cli.flags import add_data_flags, add_model, add_model_flags, opened
from kgtrain.config.reading import Reading

SUMMARY = "store the answers of a model's training queries, for similar queries to borrow"
USAGE = "%(prog)s MODEL [DATA] --output DIR [flags]"
EXAMPLES = "kgtrain memory build runs/sample sample --output memories/sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help="as for train [the triples kept with the model]")
    add("--output", metavar="DIR", type=Path, required=True, help="the memory's folder")
    add("--overwrite", action="store_true", help="replace a memory that is there")
    add = parser.add_argument_group("The targets, which only a decoder reads").add_argument
    add("--neighbours", metavar="N", type=int, help="similar queries that vote [64]")
    add("--temperature", metavar="X", type=float, help="as a share of their median distance [0.1]")
    add("--exact", action="store_true", help="do not use faiss, however many queries there are")
    add_data_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.api.memory import build

    model, reading = opened(arguments.model, arguments), Reading.pick(vars(arguments))
    more = arguments.neighbours, arguments.temperature, arguments.exact, arguments.overwrite
    build(model, arguments.output, arguments.data, reading, *more)
