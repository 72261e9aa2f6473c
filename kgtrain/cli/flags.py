"""Flags made from the fields of settings."""

import argparse
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any

from kgtrain.actions.data import with_lists
from kgtrain.sections import ITEMS, Section


def introduction(text: str, examples: str) -> dict[str, Any]:
    """Keywords for a parser whose help begins with that."""
    lines = textwrap.fill(f"{text} For example:", 79), textwrap.indent(examples, "  ")
    return {
        "description": "\n\n".join(lines),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def add_flags(
    parser: argparse.ArgumentParser,
    sections: Iterable[type[Section]],
    only: Collection[str] | None = None,
    overridden: Collection[str] | None = None,
    chooser: str = "by recipe",
    leading: Collection[str] = (),
) -> None:
    """Add a flag for each field. Only those that the user types appear in the parsed result.

    A switch that is on by default is turned off by `--no_NAME`. Where settings come from
    elsewhere too, `overridden` lists those that a recipe chooses, and every switch goes both ways.
    The help shows those of `leading` ahead of all groups.
    """
    for section in sections:
        own = parser.add_argument_group(section.__doc__)
        for setting in fields(section):
            name, facts = setting.name, setting.metadata
            if only is not None and name not in only:
                continue
            group = parser if name in leading else own
            options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            names = [*facts["short"], f"--{name}"]
            by_recipe = name in (overridden or ())
            if setting.type is not bool:
                default = chooser if by_recipe else setting.default
                choices = facts.get("choices")
                listed = f" ({', '.join(choices)})" if choices else ""
                kind: Any = setting.type
                if kind in ITEMS:
                    kind, empty = ITEMS[kind], "none" if ITEMS[kind] is int else "all"
                    default = " ".join(default) or empty  # type: ignore[arg-type]
                    options["nargs"] = None if "is_file" in facts else "+"
                word = "FILE" if "is_file" in facts else {str: "NAME", int: "N"}.get(kind, "X")
                group.add_argument(
                    *names,
                    type=kind,
                    choices=choices,
                    metavar=word,
                    help=f"{facts['help']}{listed} [{default}]",
                    **options,
                )
                continue
            for value, spellings in [(True, names), (False, [f"--no_{name}"])]:
                text = ("" if value else "do not ") + facts["help"] + f" [{chooser}]" * by_recipe
                if value != setting.default or overridden is not None or "both_ways" in facts:
                    shown = text if value != setting.default else argparse.SUPPRESS
                    group.add_argument(
                        *spellings, action="store_const", const=value, help=shown, **options
                    )


def given(arguments: argparse.Namespace, sections: Iterable[type[Section]]) -> dict[str, Any]:
    """The settings that the user typed."""
    names = {setting.name for section in sections for setting in fields(section)}
    typed = {name: value for name, value in vars(arguments).items() if name in names}
    return with_lists(typed, getattr(arguments, "encoding", None))
