"""The `partition_<i>` folders that DGL-KE's `dglke_partition` writes."""

import io
import re
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kgtrain.core import atomic, files
from kgtrain.core.arrays import Ids, Triples
from kgtrain.core.errors import KgtrainError
from kgtrain.data.graph import Graph
from kgtrain.data.partitions import Partitioning
from kgtrain.dglke.partition_book import BOOK

_FILES = (BOOK, "train.txt", "local_to_global.txt", "relation_count.txt")
_LINES_AT_ONCE = 1 << 18


def earlier_parts(folder: Path) -> list[Path]:
    """The parts that are there, from the first. One that holds anything else is refused."""
    found = [p for p in folder.glob("partition_*") if re.fullmatch("partition_[0-9]+", p.name)]
    for part in found:
        if not part.is_dir() or part.is_symlink():
            raise KgtrainError(f"{part} is in the way, and is no plain folder: move it")
        if others := {path.name for path in part.iterdir()} - set(_FILES):
            raise KgtrainError(f"{part} holds {min(others)}, which is no part of it: move that")
    return sorted(found, key=lambda part: int(part.name.removeprefix("partition_")))


def save_parts(folder: Path, graph: Graph, placement: Partitioning) -> None:
    """Write every part aside, and then replace all earlier ones, however many they were."""
    # Ranks read part 0 alone, which is the first to go.
    with atomic.new_files(folder, partial(earlier_parts, folder)) as new:
        _write_parts(new, graph, placement)


def _write_parts(folder: Path, graph: Graph, placement: Partitioning) -> None:
    files.write(folder / BOOK, _lines(placement.entities[:, None]))
    local_ids = np.empty(len(graph.entities), np.int32)
    members = (_grouped(ids, placement.parts) for ids in (placement.entities, placement.edges))
    for number, (owned, edges) in enumerate(zip(*members, strict=True)):
        triples: Triples = graph.splits["train"][edges]
        heads = triples[:, 0]
        nodes = np.concatenate([owned, np.unique(heads[placement.entities[heads] != number])])
        local_ids[nodes] = np.arange(len(nodes))
        triples[:, ::2] = local_ids[triples[:, ::2]]
        part = folder / f"partition_{number}"
        part.mkdir()
        files.write(part / "train.txt", _lines(triples))
        files.write(part / "local_to_global.txt", _lines(nodes[:, None]))
        files.write(part / "relation_count.txt", [b"%d\n" % len(graph.relations)])
        files.link(folder / BOOK, part / BOOK)
        files.flush_folder(part)
    (folder / BOOK).unlink()


def _grouped(owners: np.ndarray, parts: int) -> list[Ids]:
    bounds = np.cumsum(np.bincount(owners, minlength=parts))
    return np.split(np.argsort(owners, kind="stable"), bounds[:-1])


def _lines(rows: np.ndarray) -> files.Blocks:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    for start in range(0, len(rows), _LINES_AT_ONCE):
        columns = rows[start : start + _LINES_AT_ONCE].T
        text = io.BytesIO()
        table = pa.table({str(place): column for place, column in enumerate(columns)})
        pyarrow.csv.write_csv(table, text, options)
        yield text.getvalue()
