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
    report_command,
    similar,
    split,
    stats,
    train,
)
from kgtrain.cli.entry import command
from kgtrain.cli.flags import introduction
from kgtrain.core.errors import hint

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "similar": similar,
    "add": add,
    "diagnose": diagnose,
    "report": report_command,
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


def _parsed(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    arguments, rest = parser.parse_known_intermixed_args(words)
    if rest:
        flags = [flag[2:] for flag in parser._option_string_actions if flag.startswith("--")]
        unknown = next((word.partition("=")[0] for word in rest if word.startswith("--")), "")
        if unknown in ("--dataset", "--data_path", "--data_files"):
            advice = "; here the data is an argument, and DGL-KE's flags are for dglke_train"
        else:
            advice = hint(unknown[2:], flags, "--") or "; --help lists the flags"
        parser.error(f"unrecognized arguments: {' '.join(rest)}{advice}")
    return arguments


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
                arguments = _parsed(subparser, words[len(start) :])
                break
        else:
            arguments = parser.parse_args(words)
        arguments.run(arguments)
