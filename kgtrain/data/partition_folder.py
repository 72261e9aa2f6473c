"""The partition folder: a graph in binary, and how to place it on ranks. And DGL-KE's book."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgtrain.core import atomic, files
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import PARTS, WEIGHTS
from kgtrain.data.files import (
    graph_counts,
    graph_file_names,
    graph_files,
    map_array,
    read_graph_files,
)
from kgtrain.data.graph import DESCRIPTIONS, SPLITS, Graph
from kgtrain.data.partition_methods import METHODS, MOST_PARTS
from kgtrain.data.tables import read_lines
from kgtrain.data.writing import Texts, write_texts

FORMAT_VERSION = 1
BOOK = "partition_book.txt"
_INDEX = "partition.json"
_GRAPH_FILES = graph_file_names({"triples": SPLITS, "entities_have": DESCRIPTIONS})


def partition_method(path: Path) -> str | None:
    """The method that made this partition folder, or None if `path` is none."""
    return _read_index(path)["method"] if _is_partition(path) else None


def read_partition(path: Path) -> Graph:
    """The graph of a partition folder, checked, with its arrays mapped."""
    if not _is_partition(path):
        raise KgtrainError(f"{path} is not a partition folder: `kgtrain partition` writes one")
    index = _read_index(path)
    try:
        graph = read_graph_files(path, index)
        if index["weighted"]:
            weights = _read_column(path / WEIGHTS, np.float32, len(graph.splits["train"]))
            graph = replace(graph, weights=weights)
        if index["method"] == "metis":
            parts = _read_column(path / PARTS, np.int16, len(graph.entities))
            if parts.min() < 0 or parts.max() >= index["num_parts"]:
                raise KgtrainError(f"{PARTS} has parts outside 0 to {index['num_parts'] - 1}")
            graph = replace(graph, parts=parts)
        if graph.fingerprints() != index["fingerprints"]:
            raise KgtrainError(f"its triples or weights are not those that {_INDEX} records")
        for name in [*graph_file_names(index), PARTS]:
            if name in index["checksums"] and not name.endswith("_triples.npy"):
                require(
                    files.checksum(path / name) == index["checksums"][name], f"{name} has changed"
                )
    except KgtrainError as error:
        raise KgtrainError(f"{path} is damaged, so partition the data again: {error}") from error
    return graph


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse to replace anything but an empty folder or, if told to, a partition folder."""
    if path.resolve() == Path.cwd():
        raise KgtrainError("--output cannot be the current folder, since it is replaced whole")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not _is_partition(path):
        raise KgtrainError(f"{path} exists, and is not a partition folder: give another --output")
    if others := {p.name for p in path.iterdir()} - _own_files(path):
        raise KgtrainError(
            f"{path} holds {min(others)}, which is no part of a partition: move it, or give "
            "another --output"
        )
    if not overwrite:
        raise KgtrainError(f"{path} holds a partition: replace it with --overwrite")


def _own_files(path: Path) -> set[str]:
    """Of a partition folder, which may be damaged."""
    own = {_INDEX, WEIGHTS, PARTS, *_GRAPH_FILES}
    with suppress(KgtrainError):  # texts are its own only if it lists them
        own |= _read_index(path)["checksums"].keys()
    return own


def save_partition(
    path: Path,
    graph: Graph,
    texts: Mapping[str, Texts],
    description: Mapping[str, Any],
    overwrite: bool,
) -> None:
    """Write the folder aside and rename it into place. `description` goes into its index."""
    index = {
        "format_version": FORMAT_VERSION,
        **description,
        **graph_counts(graph),
        "weighted": graph.weights is not None,
        "fingerprints": graph.fingerprints(),
    }
    contents = graph_files(graph)
    for name, column in [(WEIGHTS, graph.weights), (PARTS, graph.parts)]:
        if column is not None:
            contents[name] = files.array_blocks(column)
    folder = path.resolve()
    with files.writing(path):
        folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic.new_folder(folder) as new:
        checksums = {name: files.write(new / name, blocks) for name, blocks in contents.items()}
        checksums |= {each.name: files.checksum(each) for each in write_texts(new, texts)}
        files.write(new / _INDEX, files.json_blocks(index | {"checksums": checksums}))
        check_free(path, overwrite)  # hours may have passed since the caller's check


def read_partition_book(folder: Path, entities: int) -> NDArray[np.int16] | None:
    """The part of each entity, if `dglke_partition`, ours or DGL-KE's, has written in `folder`."""
    path = folder / "partition_0" / BOOK
    if not path.exists():
        return None
    parts, filled, last = np.empty(entities, np.int16), 0, 0
    remedy = "run dglke_partition again, with the data flags that you train with"
    for lines in read_lines(path):
        text = pc.utf8_trim_whitespace(lines.text)
        is_number = pc.match_substring_regex(text, "^[0-9]{1,9}$")
        values = pc.if_else(is_number, text, str(MOST_PARTS)).cast(pa.int32()).to_numpy()
        lines.refuse(values >= MOST_PARTS, f"expected one part, from 0 to {MOST_PARTS - 1}")
        if filled + len(values) > entities:
            raise lines.error(
                entities - filled, f"more lines than the data's {entities:,} entities ({remedy})"
            )
        parts[filled : filled + len(values)] = values
        filled, last = filled + len(values), lines.numbers[-1]
    if not filled:
        raise KgtrainError(f"{path} is empty: {remedy}")
    if filled < entities:
        raise KgtrainError(
            f"{path} ends at line {last}, with parts for {filled:,} of the data's {entities:,} "
            f"entities: {remedy}"
        )
    return parts


def _is_partition(path: Path) -> bool:
    # Other tools write a partition.json too.
    return (path / _INDEX).is_file() and any((path / name).is_file() for name in _GRAPH_FILES)


def _read_index(folder: Path) -> dict[str, Any]:
    index = files.read_versioned(folder / _INDEX, FORMAT_VERSION)
    with files.reading(folder / _INDEX):
        if index["method"] not in METHODS:
            raise ValueError(f"its method, {index['method']!r}, is none of {', '.join(METHODS)}")
        counts = (
            index["num_parts"],
            index["entities"],
            index["relations"],
            index["triples"]["train"],
        )
        if not all(type(count) is int and count > 0 for count in counts):
            raise ValueError("its counts are not all whole numbers above 0")
        if not isinstance(index["weighted"], bool) or not isinstance(index["fingerprints"], dict):
            raise ValueError("its `weighted` or its `fingerprints` is of the wrong type")
        index["checksums"] = dict(index.get("checksums", {}))
    return index


def _read_column(path: Path, dtype: type, length: int) -> Any:
    array = map_array(path)
    if array.shape != (length,) or array.dtype != dtype:
        raise KgtrainError(f"{path.name} does not hold {length:,} {np.dtype(dtype)} values")
    return array
