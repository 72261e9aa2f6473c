"""Every command's entry point and parser."""

import argparse
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]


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
