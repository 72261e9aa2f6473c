"""`kgtrain`."""

import argparse
import sys
from collections.abc import Sequence

from kgtrain import __version__
from kgtrain.cli import (
    add,
    diagnose,
    evaluate,
    export,
    index,
    memory_add,
    memory_build,
    partition,
    predict,
    report,
    similar,
    split,
    stats,
    train,
)
from kgtrain.cli.entry import command
from kgtrain.cli.flags import introduction

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "similar": similar,
    "add": add,
    "diagnose": diagnose,
    "report": report,
    "index": index,
    "export": export,
    "stats": stats,
    "split": split,
    "partition": partition,
    "memory build": memory_build,
    "memory add": memory_add,
}
_GROUPS = {"memory": "improve a trained model from the answers of similar queries"}
_EXAMPLES = """kgtrain train sample --output runs/sample
kgtrain predict runs/sample --head person_7 --relation lives_with"""


def main(argv: Sequence[str] | None = None) -> None:
    about = introduction("Train knowledge-graph embeddings, and use them.", _EXAMPLES)
    parser = argparse.ArgumentParser("kgtrain", allow_abbrev=False, **about)
    parser.add_argument("--version", action="version", version=f"kgtrain {__version__}")
    groups = {"": parser.add_subparsers(dest="command", metavar="COMMAND", required=True)}
    parsers = {}
    for words_of_name, module in _COMMANDS.items():
        group, _, name = words_of_name.rpartition(" ")
        if group not in groups:
            own = groups[""].add_parser(group, help=_GROUPS[group], allow_abbrev=False)
            groups[group] = own.add_subparsers(dest="command", required=True)
        parsers[tuple(words_of_name.split())] = subparser = groups[group].add_parser(
            name,
            help=module.SUMMARY,
            usage=module.USAGE,
            allow_abbrev=False,
            **introduction(f"{module.SUMMARY.capitalize()}.", module.EXAMPLES),
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    with command("kgtrain"):
        words = [*(sys.argv[1:] if argv is None else argv)]
        for start, subparser in parsers.items():
            if tuple(words[: len(start)]) == start:  # so that DATA may follow a flag
                arguments = subparser.parse_intermixed_args(words[len(start) :])
                break
        else:
            arguments = parser.parse_args(words)
        arguments.run(arguments)
