"""Flags made from the fields of settings, and from those that describe DATA."""

import argparse
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any

from kgtrain.config.reading import NAMES, SWITCHES, Reading
from kgtrain.config.sections import ITEMS, Section
from kgtrain.data.loading import with_lists


def add_examples(parser: argparse.ArgumentParser, *examples: str) -> None:
    """To its description. Each is what follows the command's name."""
    text = textwrap.fill(f"{parser.description} For example:", 79)
    parser.description = "\n".join([text, "", *(f"  {parser.prog} {each}" for each in examples)])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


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
        for setting in section.options():
            name, facts = setting.name, setting.metadata
            if only is not None and name not in only:
                continue
            group = parser if name in leading else own
            options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            names = [*facts["short"], f"--{name}"]
            by_recipe = name in (overridden or ())
            if setting.type is not bool:
                default = chooser if by_recipe else setting.default
                choices = (*facts.get("choices", ()),) or None
                listed = f" ({', '.join(choices)})" if choices else ""
                kind: Any = setting.type
                if kind in ITEMS:
                    kind, empty = ITEMS[kind], "none" if ITEMS[kind] is int else "all"
                    default = chooser if by_recipe else " ".join(default) or empty  # type: ignore[arg-type]
                    options["nargs"] = None if "is_file" in facts else "+"
                word = "FILE" if "is_file" in facts else {str: "NAME", int: "N"}.get(kind, "X")
                group.add_argument(
                    *names,
                    type=kind,
                    choices=choices,
                    metavar=facts.get("takes", word),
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
    names = {setting.name for section in sections for setting in section.options()}
    typed = {name: value for name, value in vars(arguments).items() if name in names}
    return with_lists(typed, getattr(arguments, "encoding", None))


def add_data_flags(
    parser: argparse.ArgumentParser, has_weights: bool = False, only: Collection[str] = NAMES
) -> None:
    """`has_weights`: add the flag that training has among its settings."""
    group = parser.add_argument_group(Reading.__doc__)
    for flag in (flag for flag in fields(Reading) if flag.name in only):
        name, text = flag.name, flag.metadata["help"]
        if name in SWITCHES:
            options: dict[str, Any] = {"dest": name, "action": "store_const"}
            group.add_argument(f"--{name}", const=True, help=f"{text}; or --no_{name}", **options)
            group.add_argument(f"--no_{name}", const=False, help=argparse.SUPPRESS, **options)
            continue
        group.add_argument(
            f"--{name}",
            help=text,
            metavar=flag.metadata.get("takes", "COLUMN"),
            type=int if name == "skip_rows" else str,
            nargs="+" if name == "columns" else 2 if name.endswith("_columns") else None,
        )
    if has_weights:
        group.add_argument(
            "--has_edge_importance", action="store_true", help="a fourth column weights each triple"
        )
