"""Every command's parser, and the reference made of them: `python -m tests.commands` writes it."""

import argparse
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/flags.md"
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]
_TOP = """# Flags

Made from `--help`, by `python -m tests.commands`. Defaults are in brackets, and some are
[chosen by a recipe](recipes.md). DGL-KE's commands have [their own page](dglke.md).
"""


def entry_point(name):
    return resolve_name(SCRIPTS[name])


def python_words(name):
    """Those after `python` that run a command from this tree, whatever is installed."""
    return ["-c", f"import pkgutil; pkgutil.resolve_name({SCRIPTS[name]!r})()"]


@cache
def parsers():
    """By the words that start a command."""
    found = {}

    def keep(parser):
        found[parser.prog] = parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for own in action.choices.values():
                    keep(own)

    for name in SCRIPTS:
        with patch.object(argparse.ArgumentParser, "print_help", keep), suppress(SystemExit):
            entry_point(name)(["--help"])
    return found


def _table(parser, group):
    spelled = parser._get_formatter()._format_args
    rows = []
    for action in group._group_actions:
        if action.help != argparse.SUPPRESS and action.dest != "help":
            values = spelled(action, action.dest.upper()) if action.nargs != 0 else ""
            name = f"{', '.join(action.option_strings)} {values}".strip()
            cells = (cell.replace("|", r"\|") for cell in (f"`{name}`", action.help))
            rows.append(f"| {' | '.join(cells)} |")
    return rows


def reference():
    lines, earlier = [_TOP], {}
    for name, parser in parsers().items():
        if not (name.startswith("kgtrain ") and parser.get_default("run")):
            continue
        rows, elsewhere = [], {}
        for number, group in enumerate(parser._action_groups):
            own, is_titled = _table(parser, group), number > 1
            home = next((each for each in earlier if {*own} <= earlier[each]), None)
            if is_titled and own and home:
                flags = (f"`{each.option_strings[-1]}`" for each in group._group_actions
                         if each.help != argparse.SUPPRESS)  # fmt: skip
                elsewhere.setdefault(home, []).extend(flags)
            elif own:
                rows += [f"| **{group.title}** | |"] * is_titled + own
        earlier[name] = {*rows}
        lines += [f"## {name}\n", "| Argument | Meaning |", "|---|---|", *rows, ""]
        for home, flags in elsewhere.items():
            lines.append(f"As for [{home}](#{home.replace(' ', '-')}): {', '.join(flags)}.\n")
    return "\n".join(lines)


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
