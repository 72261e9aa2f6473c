"""MODEL on a command line, and the flags that say more of it."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_mappings_flag, folder_of, load_data
from kgtrain.cli.flags import given
from kgtrain.data.reading import DESCRIBING, FILES, Reading, Weights
from kgtrain.score_models import MODEL_NAMES
from kgtrain.settings import LINK, RETRIEVAL, ModelSettings

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.model.folder import StoredModel

OF_ENTITIES = (*DESCRIBING, "encoding")  # the flags of data that need no DATA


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
        parser.add_argument_group("A model of two heads").add_argument(
            "--objective", dest="only", choices=(LINK, RETRIEVAL), help="use only this head"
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
    from kgtrain.model.opening import open_model, retyped

    hints, data = given(arguments, [ModelSettings]), folder_of(getattr(arguments, "data", None))
    model = retyped(open_model(path, hints, arguments.mappings, data), hints)
    return model.only(getattr(arguments, "only", None))


def triples_of(source: Any, reading: Reading, split: str) -> "Graph":
    """Types and labels are left for the model's entities, of which the data may have only a few."""
    return load_data(source, replace(reading, **dict.fromkeys(DESCRIBING)), Weights.IGNORED, split)


def with_descriptions(graph: "Graph", reading: Reading) -> "Graph":
    from kgtrain.data.descriptions import described

    own: Mapping[str, Any] = {name: getattr(reading, name) for name in OF_ENTITIES}
    return described(graph, Reading(**own)) if any(own[name] for name in DESCRIBING) else graph


def note_encoding(reading: Reading, has_file: bool) -> None:
    if not (has_file or reading.given().keys() & FILES):
        reading.note_idle(["encoding"], "a command that reads no text file")
