"""`kgtrain`."""

import argparse
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from pkgutil import resolve_name

from kgtrain import __version__
from kgtrain.cli.commands import COMMANDS, GROUPS, TASKS
from kgtrain.cli.entry import command
from kgtrain.cli.flags import add_examples
from kgtrain.config.reading import Reading
from kgtrain.core.errors import hint

_EXAMPLES = (
    "train sample",
    "predict runs/sample --head person_7 --relation lives_with",
)


def _commands_by_task() -> str:
    summaries = GROUPS | {name: own.summary for name, own in COMMANDS.items()}
    lines = []
    for task, names in TASKS.items():
        lines += [f"{task}:", *(f"  {name:<10} {summaries[name]}" for name in names), ""]
    return "\n".join([*lines, "For a command's flags, run: kgtrain COMMAND --help"])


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
    usage, listed = "kgtrain COMMAND ... | --version", _commands_by_task()
    parser = argparse.ArgumentParser(
        "kgtrain", usage, about, listed, allow_abbrev=False, add_help=False
    )
    parser.add_argument("-h", "--help", action="help", help=SUPPRESS)
    add_examples(parser, *_EXAMPLES)
    parser.add_argument(
        "--version", action="version", version=f"kgtrain {__version__}", help=SUPPRESS
    )
    top = parser.add_subparsers(prog="kgtrain", metavar="COMMAND", required=True, help=SUPPRESS)
    groups = {"": top}
    parsers = {}
    for name, own in COMMANDS.items():
        group, _, last = name.rpartition(" ")
        if group not in groups:
            outer = top.add_parser(group, description=GROUPS[group], allow_abbrev=False)
            groups[group] = outer.add_subparsers(dest="command", required=True)
        parsers[tuple(name.split())] = own.fill(groups[group].add_parser(last, help=own.summary))
    with command("kgtrain"):
        words = [*(sys.argv[1:] if argv is None else argv)]
        for start, subparser in parsers.items():
            if tuple(words[: len(start)]) == start:  # so that DATA may follow a flag
                arguments = _parsed(subparser, words[len(start) :])
                break
        else:
            is_bare = " ".join(words) in ("", *GROUPS)
            arguments = parser.parse_args([*words, "--help"] if is_bare else words)
        arguments.reading = Reading.pick(vars(arguments))
        resolve_name(f"kgtrain.cli.{arguments.run}")(arguments)
