"""`dglke_partition`, and DGL-KE's `partition_<i>` folders. A book has each entity's part."""

import argparse
import io
import re
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kgtrain.cli.data import check_request, place_graph, print_report
from kgtrain.config.reading import MOST_PARTS
from kgtrain.core import atomic, files
from kgtrain.core.arrays import Ids, Triples
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.graph import Graph
from kgtrain.data.partitions import Owners, Partitioning
from kgtrain.data.text_files import read_lines
from kgtrain.data.triples import parse_ids
from kgtrain.dglke.data import read_data
from kgtrain.dglke.flags import check_data

_BOOK = "partition_book.txt"
_FILES = (_BOOK, "train.txt", "local_to_global.txt", "relation_count.txt")
_LINES_AT_ONCE = 1 << 18


def partition(flags: argparse.Namespace) -> None:
    check_data(flags)
    require(
        flags.method != "relation",
        "DGL-KE's partition files place entities, and cannot place relations: train with "
        "--rel_part, which needs no partition, or use `kgtrain partition --method relation`",
    )
    check_request(flags.method, flags.num_parts, flags.seed, "--num-parts")
    folder, parts = Path(flags.data_path, flags.dataset), flags.num_parts
    earlier = _earlier_parts(folder)
    graph, _ = read_data(flags, weighted=False)
    placement, report = place_graph(graph, flags.method, parts, flags.seed, by_entity=True)
    save_parts(folder, graph, placement)
    print_report(report)
    replaced = f", in place of {len(earlier):,} earlier parts" if earlier else ""
    log.info(f"Wrote {folder / 'partition_0'} to partition_{parts - 1}{replaced}.")


def read_partition_book(folder: Path, entities: int) -> Owners | None:
    """None unless `dglke_partition`, ours or DGL-KE's, has written in `folder`."""
    path = folder / "partition_0" / _BOOK
    if not path.exists():
        return None
    parts, filled, last = np.empty(entities, np.int16), 0, 0
    remedy = "run dglke_partition again, with the data flags that you train with"
    for lines in read_lines(path):
        values = parse_ids(lines.text, MOST_PARTS)
        lines.refuse(values < 0, f"expected one part, from 0 to {MOST_PARTS - 1}")
        if filled + len(values) > entities:
            problem = f"more lines than the data's {entities:,} entities ({remedy})"
            raise lines.error(entities - filled, problem)
        parts[filled : filled + len(values)] = values
        filled, last = filled + len(values), lines.numbers[-1]
    require(filled > 0, f"{path} is empty: {remedy}")
    if filled < entities:
        raise KgtrainError(
            f"{path} ends at line {last}, with parts for {filled:,} of the data's {entities:,} "
            f"entities: {remedy}"
        )
    return parts


def _earlier_parts(folder: Path) -> list[Path]:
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
    with atomic.new_files(folder, partial(_earlier_parts, folder)) as new:
        _write_parts(new, graph, placement)


def _write_parts(folder: Path, graph: Graph, placement: Partitioning) -> None:
    files.write(folder / _BOOK, _lines(placement.entities[:, None]))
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
        files.link(folder / _BOOK, part / _BOOK)
        files.flush_folder(part)
    (folder / _BOOK).unlink()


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
