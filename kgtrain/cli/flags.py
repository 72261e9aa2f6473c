"""Flags made from the fields of settings, and those of DATA and MODEL that commands share."""

import argparse
import os
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.config.options import ModelSettings
from kgtrain.config.reading import NAMES, SWITCHES, Reading, Weights
from kgtrain.config.sections import ITEMS, Section
from kgtrain.core.registry import HEADS
from kgtrain.core.score_models import MODEL_NAMES
from kgtrain.data.loading import load_data, with_lists

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.data.writing import Texts
    from kgtrain.inference.model import StoredModel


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


def add_mappings_flag(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--mappings",
        metavar="DIR",
        type=Path,
        help="where entities.tsv and relations.tsv are, for a model that has no names",
    )


def load_whole(arguments: argparse.Namespace) -> "Graph":
    """For a command that keeps any weights."""
    reading = Reading.pick(vars(arguments))
    is_weighted = arguments.has_edge_importance or reading.weight_column is not None
    return load_data(arguments.data, reading, Weights.READ if is_weighted else Weights.REFUSED)


def load_texts(arguments: argparse.Namespace) -> dict[str, "Texts"]:
    """Those of a data folder, for a command that writes another."""
    from kgtrain.data.descriptions import read_described
    from kgtrain.data.sources import is_path, text_files

    path = Path(arguments.data)
    found = text_files(path) if path.is_dir() and is_path(arguments.data) else {}
    return {kind: read_described("text", str(at), arguments.encoding) for kind, at in found.items()}


def folder_of(source: Any) -> Path | None:
    """That in which DATA lies, if it is a path."""
    if not (isinstance(source, str | os.PathLike) and (path := Path(source)).exists()):
        return None
    return path if path.is_dir() else path.parent


def data_files(source: str | None) -> list[Path]:
    """Those that DATA stands for on this host."""
    from kgtrain.data.partition_folder import partition_method
    from kgtrain.data.sources import folder_files, is_path

    if source is None or not is_path(source):
        return []
    if not (path := Path(source)).is_dir():
        return [path]
    return sorted(path.glob("*.*")) if partition_method(path) else [*folder_files(path).values()]


def add_model(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        nargs="+" if several else None,
        help="a run or model folder, ours or DGL-KE's" + "; or several of one graph" * several,
    )


def add_model_flags(parser: argparse.ArgumentParser, has_heads: bool = True) -> None:
    if has_heads:
        mixable = [name for name, head in HEADS.items() if not head.targets]
        parser.add_argument_group("A model of two heads").add_argument(
            "--objective", dest="only", choices=mixable, help="use only this head"
        )
    tables = parser.add_argument_group("A folder of DGL-KE's, or of bare .npy tables")
    add_mappings_flag(tables)
    unset: dict[str, Any] = {"default": argparse.SUPPRESS}
    tables.add_argument(
        "--model_name", metavar="NAME", choices=MODEL_NAMES, help="if no file says", **unset
    )
    tables.add_argument(
        "-g", "--gamma", metavar="X", type=float, help="likewise; RotatE needs it", **unset
    )


def opened(path: Path, arguments: argparse.Namespace) -> "StoredModel":
    from kgtrain.inference.loaders import open_model, retyped

    hints, data = given(arguments, [ModelSettings]), folder_of(getattr(arguments, "data", None))
    model = retyped(open_model(path, hints, arguments.mappings, data), hints)
    return model.only(getattr(arguments, "only", None))


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("A memory").add_argument
    add("--memory", metavar="DIR", type=Path, help="mix the scores with a memory's or a decoder's")
    add(
        "--memory_weight",
        metavar="X",
        type=float,
        help="its share, from 0 to 1 [as fitted on the validation split]",
    )
