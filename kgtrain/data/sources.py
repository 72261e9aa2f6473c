"""What DATA may be: a folder of splits, one file, a built-in name, `sample`, or an object."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.system import cache_folder
from kgtrain.data import downloads
from kgtrain.data.descriptions import described
from kgtrain.data.dgl_graphs import from_dgl, is_dgl_graph
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.mappings import TripleLayout, read_builtin, read_dglke
from kgtrain.data.reading import FILES, TEXTS, Reading, Weights
from kgtrain.data.sample import sample_graph
from kgtrain.data.split_tables import SplitTables

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_SUFFIXES = r"(\.(tsv|txt|tab|csv|psv|sif|nt|parquet|pq))?(\.gz)?"
_AS_FOUND = Reading()


def load_graph(
    source: Any,
    reading: Reading = _AS_FOUND,
    weights: Weights = Weights.REFUSED,
    split: str = "train",
) -> Graph:
    """Load DATA, which must have `split`: a lone table is taken to be that. A path beats a name."""
    if is_dgl_graph(source):
        return described(from_dgl(source, reading, weights, split), reading)
    if isinstance(source, str | os.PathLike):
        if not is_path(name := os.fspath(source)):
            return described(_load_builtin(name, reading, weights), reading)
        if (folder := Path(source)).is_dir():
            source, reading = split_files(folder), _with_files(reading, folder)
            require(
                split in source,
                f"{folder} has no {split} file, such as {split}.tsv or {split}.csv.gz; to read "
                "one of its files, give that",
            )
            _warn_of_misnamed(folder, source)
    parts = source if isinstance(source, Mapping) else {split: source}
    require(
        split in parts and parts.keys() <= {*SPLITS},
        f"a dict of data has a table for {split!r}, and may have the rest of {SPLITS}; this one "
        f"has {[*parts][:9]}",
    )
    if any(map(is_dgl_graph, parts.values())):
        raise KgtrainError("a DGLGraph holds its splits itself, as masks")
    tables = {name: parts[name] for name in SPLITS if name in parts}
    return described(SplitTables(reading, weights, split).graph(tables), reading)


def is_path(source: str) -> bool:
    # A run folder is often named after its built-in set, and must not hide it.
    if (path := Path(source)).is_dir():
        return bool(split_files(path)) or not is_builtin(source)
    return path.exists()


def is_builtin(source: str) -> bool:
    return source == "sample" or downloads.builtin_name(source, downloads.ARCHIVES) is not None


def _load_builtin(source: str, reading: Reading, weights: Weights) -> Graph:
    if not is_builtin(source):
        names = ", ".join(["sample", *downloads.ARCHIVES])
        raise KgtrainError(f"{source} is no file or folder, nor a built-in graph ({names})")
    require(weights is not Weights.READ, f"{source} has no weights to read")
    reading.note_formless("a built-in graph")
    if (name := downloads.builtin_name(source, downloads.ARCHIVES)) is None:
        return sample_graph()
    archive, folder = downloads.ARCHIVES[name], cache_folder() / "data" / name
    downloads.fetch(archive, folder)
    if archive is downloads.DGLKE_ARCHIVES.get(name):
        return read_builtin(name, folder, weighted=False)
    return read_dglke(split_files(folder), TripleLayout())


def split_files(folder: Path) -> dict[str, Path]:
    return _found(folder, SPLITS)


def negatives_file(folder: Path, split: str) -> Path | None:
    """False triples for a split, as CoDEx has."""
    return _found(folder, (kind := f"{split}_negatives",)).get(kind)


def text_files(folder: Path) -> dict[str, Path]:
    return _found(folder, TEXTS)


def folder_files(folder: Path) -> dict[str, Path]:
    """All that a graph is read from in a data folder, by kind."""
    return _found(folder, (*SPLITS, *FILES))


def _found(folder: Path, kinds: tuple[str, ...]) -> dict[str, Path]:
    files = {}
    for kind in kinds:
        pattern = re.compile(rf"({_STEMS.get(kind, kind)}){_SUFFIXES}", re.IGNORECASE)
        found = sorted(p for p in folder.iterdir() if pattern.fullmatch(p.name) and not p.is_dir())
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise KgtrainError(f"{folder} has more than one {kind} file ({names}): keep one")
        if found:
            files[kind] = found[0]
    return files


def _warn_of_misnamed(folder: Path, found: Mapping[str, Path]) -> None:
    for split in (split for split in SPLITS if split not in found):
        pattern = re.compile(rf"(.*[-_. ])?({_STEMS[split]})([-_. \d].*)?", re.IGNORECASE)
        if names := sorted(p.name for p in folder.iterdir() if pattern.fullmatch(p.name)):
            log.warning(
                f"{folder / names[0]} is not read: a {split} split is a file named like {split}.tsv"
            )


def _with_files(reading: Reading, folder: Path) -> Reading:
    """With the folder's own files of types and labels, unless the user has said otherwise."""
    has_source = {
        "entity_types": reading.entity_types or reading.type_columns or reading.type_separator,
        "entity_labels": reading.entity_labels or reading.label_columns,
    }
    found = {name: path for name, path in _found(folder, FILES).items() if not has_source[name]}
    return Reading.pick(reading.given() | found)
