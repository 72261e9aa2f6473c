"""DATA on a command line: its flags, and any source of triples or a partition folder."""

import argparse
import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.actions.data import load_data
from kgtrain.data.reading import NAMES, SWITCHES, Reading, Weights

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.data.writing import Texts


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
    from kgtrain.data.sources import folder_files, is_path
    from kgtrain.model.partition_folder import partition_method

    if source is None or not is_path(source):
        return []
    if not (path := Path(source)).is_dir():
        return [path]
    return sorted(path.glob("*.*")) if partition_method(path) else [*folder_files(path).values()]
