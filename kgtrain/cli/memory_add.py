"""`kgtrain memory add`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_data_flags
from kgtrain.cli.models import triples_of
from kgtrain.data.reading import DESCRIBING, Reading
from kgtrain.errors import log
from kgtrain.sections import require

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph

SUMMARY = "add facts among known entities to a memory, with no training"
USAGE = "%(prog)s MEMORY DATA [flags]"
EXAMPLES = "kgtrain memory add memories/sample new_facts.tsv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("memory", metavar="MEMORY", type=Path, help="a folder of `kgtrain memory build`")
    add("data", metavar="DATA", help="a file of triples, or a folder with a train file")
    add_data_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    add_facts(arguments.memory, arguments.data, Reading.pick(vars(arguments)))


def facts_of(source: Any, reading: Reading) -> "Graph":
    reading.note_idle([*DESCRIBING, "label_columns", "weight_column"], "a memory")
    data = triples_of(source, reading, "train")
    data.split("train", "a memory")
    return data


def add_facts(path: Path, source: Any, reading: Reading) -> int:
    from kgtrain.memory.folder import locked
    from kgtrain.model.folder import find_model

    require(not find_model(path), f"{path} holds a model or a decoder: only a memory takes facts")
    with locked(path, to_write=True) as memory:
        data = facts_of(source, reading)
        given = len(data.splits["train"])
        if others := [split for split in data.splits if split != "train"]:
            log.warning(f"the data's {' and '.join(others)} triples stay out")
        count = memory.add(data.renumbered("train", memory.graph, strict=True, owner="memory"))
    rest = f" It had the other {given - count:,}, or they repeat." * (count < given)
    log.info(f"Added {count:,} fact{'s' * (count != 1)} to {path}.{rest}")
    return count
