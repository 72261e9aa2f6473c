"""`kgtrain memory add`."""

import argparse
from pathlib import Path

from kgtrain.cli.flags import add_data_flags
from kgtrain.config.reading import Reading

SUMMARY = "add facts among known entities to a memory, with no training"
USAGE = "%(prog)s MEMORY DATA [flags]"
EXAMPLES = "kgtrain memory add memories/sample new_facts.tsv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("memory", metavar="MEMORY", type=Path, help="a folder of `kgtrain memory build`")
    add("data", metavar="DATA", help="a file of triples, or a folder with a train file")
    add_data_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.api.memory import add_facts

    add_facts(arguments.memory, arguments.data, Reading.pick(vars(arguments)))
