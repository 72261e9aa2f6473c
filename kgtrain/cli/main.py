"""`kgtrain`."""

import argparse
import sys
from collections.abc import Sequence

from kgtrain import __version__
from kgtrain.cli import (
    add,
    evaluate,
    export,
    index,
    partition,
    predict,
    similar,
    split,
    stats,
    train,
)
from kgtrain.cli.entry import command

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "similar": similar,
    "add": add,
    "index": index,
    "export": export,
    "stats": stats,
    "split": split,
    "partition": partition,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "kgtrain", description="Train knowledge-graph embeddings, and use them.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"kgtrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=module.SUMMARY,
            usage=module.USAGE,
            description=f"{module.SUMMARY.capitalize()}. For example:\n\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    with command("kgtrain"):
        words = [*(sys.argv[1:] if argv is None else argv)]
        if words and words[0] in _COMMANDS:  # so that DATA may follow a flag
            arguments = commands.choices[words[0]].parse_intermixed_args(words[1:])
        else:
            arguments = parser.parse_args(words)
        arguments.run(arguments)
