"""`kgtrain`."""

import argparse
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from kgtrain import __version__
from kgtrain.cli.commands import COMMANDS, GROUPS
from kgtrain.cli.entry import command
from kgtrain.cli.flags import add_examples
from kgtrain.config.reading import Reading
from kgtrain.core.errors import hint

_EXAMPLES = (
    "train sample --output runs/sample",
    "predict runs/sample --head person_7 --relation lives_with",
)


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
    about = "Train knowledge-graph embeddings, and use them."
    parser = argparse.ArgumentParser("kgtrain", description=about, allow_abbrev=False)
    add_examples(parser, *_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"kgtrain {__version__}")
    groups = {"": parser.add_subparsers(dest="command", metavar="COMMAND", required=True)}
    parsers = {}
    for name, own in COMMANDS.items():
        group, _, last = name.rpartition(" ")
        if group not in groups:
            outer = groups[""].add_parser(group, help=GROUPS[group], allow_abbrev=False)
            groups[group] = outer.add_subparsers(dest="command", required=True)
        parsers[tuple(name.split())] = own.fill(groups[group].add_parser(last, help=own.summary))
    with command("kgtrain"):
        words = [*(sys.argv[1:] if argv is None else argv)]
        for start, subparser in parsers.items():
            if tuple(words[: len(start)]) == start:  # so that DATA may follow a flag
                arguments = _parsed(subparser, words[len(start) :])
                break
        else:
            arguments = parser.parse_args(words)
        arguments.reading = Reading.pick(vars(arguments))
        resolve_name(f"kgtrain.cli.{arguments.run}")(arguments)
