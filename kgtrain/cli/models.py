"""MODEL on a command line, and the flags that say more of it."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_mappings_flag, folder_of
from kgtrain.cli.flags import given
from kgtrain.options import LINK, RETRIEVAL, ModelSettings
from kgtrain.score_models import MODEL_NAMES

if TYPE_CHECKING:
    from kgtrain.model.folder import StoredModel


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


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("A memory").add_argument
    add("--memory", metavar="DIR", type=Path, help="mix the scores with a memory's or a decoder's")
    add(
        "--memory_weight",
        metavar="X",
        type=float,
        help="its share, from 0 to 1 [as fitted on the validation split]",
    )
