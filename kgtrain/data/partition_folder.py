"""The partition folder: a graph in binary, and how to place it on ranks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kgtrain.config.reading import METHODS
from kgtrain.core import files
from kgtrain.core.atomic import FolderFormat, write_files
from kgtrain.core.errors import KgtrainError
from kgtrain.data.files import (
    PARTS,
    WEIGHTS,
    graph_counts,
    graph_file_names,
    graph_files,
    read_graph_files,
    training_files,
    with_training_files,
)
from kgtrain.data.graph import DESCRIPTIONS, SPLITS, Graph, Texts
from kgtrain.data.writing import text_contents

_GRAPH_FILES = graph_file_names({"triples": SPLITS, "entities_have": DESCRIPTIONS})
PARTITION = FolderFormat(
    "partition",
    "partition.json",
    version=1,
    damaged="{path} has changed",
    is_ours=lambda folder: any((folder / name).is_file() for name in _GRAPH_FILES),
    unlisted=lambda _: [WEIGHTS, PARTS, *_GRAPH_FILES],  # texts are its own only if it lists them
)
check_free = PARTITION.require_place


def save_partition(
    path: Path,
    graph: Graph,
    texts: Mapping[str, Texts],
    description: Mapping[str, Any],
    overwrite: bool,
) -> None:
    """`description` goes into its index."""
    contents = {**graph_files(graph), **training_files(graph), **text_contents(texts)}
    with PARTITION.replacing(path, overwrite) as new:
        index = {
            **description,
            **graph_counts(graph),
            "weighted": graph.weights is not None,
            "fingerprints": graph.fingerprints(),
            "checksums": write_files(new, contents),
        }
        PARTITION.write_index(new, index)


def partition_method(path: Path) -> str | None:
    """The method that made this partition folder, or None if `path` is none."""
    return _read_index(path)["method"] if PARTITION.is_at(path) else None


def read_partition(path: Path) -> Graph:
    """The graph of a partition folder, checked, with its arrays mapped."""
    if not PARTITION.is_at(path):
        raise KgtrainError(f"{path} is not a partition folder: `kgtrain partition` writes one")
    index = _read_index(path)
    columns = [WEIGHTS] * index["weighted"] + [PARTS] * (index["method"] == "metis")
    # The fingerprints cover the triples and the weights.
    names = index["checksums"].keys() & {*graph_file_names(index), PARTS}
    names = sorted(name for name in names if not name.endswith("_triples.npy"))
    try:
        graph = with_training_files(read_graph_files(path, index), path, columns)
        parts, count = graph.parts, index["num_parts"]
        if parts is not None and not 0 <= parts.min() <= parts.max() < count:
            raise KgtrainError(f"{PARTS} has parts outside 0 to {count - 1}")
        if graph.fingerprints() != index["fingerprints"]:
            raise KgtrainError(f"its triples or weights are not those of {PARTITION.index}")
        PARTITION.verify(path, index["checksums"], names)
    except KgtrainError as error:
        raise KgtrainError(f"{path} is damaged, so partition the data again: {error}") from error
    return graph


def _read_index(folder: Path) -> dict[str, Any]:
    index = PARTITION.read_index(folder)
    with files.reading(folder / PARTITION.index):
        if index["method"] not in METHODS:
            raise ValueError(f"its method, {index['method']!r}, is none of {', '.join(METHODS)}")
        counts = [index[name] for name in ("num_parts", "entities", "relations")]
        counts.append(index["triples"]["train"])
        if not all(type(count) is int and count > 0 for count in counts):
            raise ValueError("its counts are not all whole numbers above 0")
        if not isinstance(index["weighted"], bool) or not isinstance(index["fingerprints"], dict):
            raise ValueError("its `weighted` or its `fingerprints` is of the wrong type")
        index["checksums"] = dict(index.get("checksums", {}))
    return index
