"""Adding facts to a memory."""

from pathlib import Path
from typing import Any

from kgtrain.actions.data import triples_of
from kgtrain.data.graph import Graph
from kgtrain.data.reading import DESCRIBING, Reading
from kgtrain.errors import log
from kgtrain.memory.folder import locked
from kgtrain.model.folder import find_model
from kgtrain.sections import require


def facts_of(source: Any, reading: Reading) -> Graph:
    reading.note_idle([*DESCRIBING, "label_columns", "weight_column"], "a memory")
    data = triples_of(source, reading, "train")
    data.split("train", "a memory")
    return data


def add_facts(path: Path, source: Any, reading: Reading) -> int:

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
