"""What DATA may be: a folder, a file, a glob, an archive, a built-in name, or an object."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.config.reading import FILES, TEXTS, Reading, Weights
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.system import cache_folder
from kgtrain.data import downloads, folders
from kgtrain.data.archives import is_archive, unpacked
from kgtrain.data.descriptions import described, read_described
from kgtrain.data.folders import NEGATIVES, Parts, named_files
from kgtrain.data.formats import table_names
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.mappings import TripleLayout, openke_files, read_builtin, read_dglke, read_openke
from kgtrain.data.objects import EdgeTable, is_networkx, is_numbered_graph, numbered_graph
from kgtrain.data.ogb import ogb_files, read_ogb
from kgtrain.data.sample import sample_graph
from kgtrain.data.split_tables import SplitTables

_AS_FOUND = Reading()


def load_graph(
    source: Any,
    reading: Reading = _AS_FOUND,
    weights: Weights = Weights.REFUSED,
    split: str = "train",
) -> Graph:
    """Load DATA, which must have `split`: a lone table is taken to be that. A path beats a name."""
    if not isinstance(source, str | os.PathLike):
        return described(_of_object(source, reading, weights, split), reading)
    if not is_path(name := os.fspath(source)):
        return described(_load_builtin(name, reading, weights), reading)
    if (path := Path(source)).is_dir():
        return _of_folder(path, reading, weights, split)
    if is_archive(path) and not folders.is_glob(name):
        return _of_archive(path, reading, weights, split)
    tables = _tables_of(folders.parts_of(name), reading, split)
    return described(SplitTables(reading, weights, split).graph(tables), reading)


def is_path(source: str) -> bool:
    # A run folder is often named after its built-in set, and must not hide it.
    if (path := Path(source)).is_dir():
        return not is_builtin(source) or bool(folders.split_parts(path) or openke_files(path))
    return path.exists() or folders.is_glob(source)


def is_builtin(source: str) -> bool:
    return source == "sample" or downloads.builtin_name(source, downloads.ARCHIVES) is not None


def source_files(source: str) -> list[Path]:
    """All that a graph is read from, for a path."""
    if not (path := Path(source)).is_dir():
        return folders.parts_of(source).files if folders.exists(source) else []
    parts = [*folders.split_parts(path).values()] or filter(None, [folders.numbered_parts(path)])
    files = [file for each in parts for file in each.files]
    return [
        *(files or (openke_files(path) or ogb_files(path)).values()),
        *named_files(path, FILES).values(),
    ]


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
    return read_dglke(named_files(folder, SPLITS), TripleLayout())


def _of_folder(
    folder: Path, reading: Reading, weights: Weights, split: str, is_packed: bool = False
) -> Graph:
    reading = _with_files(reading, folder)
    return described(_of_files(folder, reading, weights, split, is_packed), reading)


def _of_files(
    folder: Path, reading: Reading, weights: Weights, split: str, is_packed: bool
) -> Graph:
    tables = folders.split_parts(folder)
    if not tables and (files := openke_files(folder)):
        require(weights is not Weights.READ, f"{folder} has no weights to read")
        require(split in files, f"{folder} has no {split}2id.txt")
        reading.note_formless("a folder of OpenKE's")
        return read_openke(files)
    if not tables and (files := ogb_files(folder)):
        require(weights is not Weights.READ, f"{folder} has no weights to read")
        require(split in files, f"{folder} has no {split}.pt")
        reading.note_formless("a folder of OGB's")
        return read_ogb(folder, split)
    if not tables and (parts := folders.numbered_parts(folder)):
        tables = {split: parts}
    if split not in tables:
        inner = (path for path in sorted(folder.iterdir()) if path.is_dir())
        remedy = next((f"give {path}" for path in inner if split in folders.split_parts(path)), "")
        remedy = remedy or "give one of its files, or a glob in quotes to read several as one table"
        raise KgtrainError(
            f"{folder} has no {split} file, such as {split}.tsv or {split}.csv.gz: "
            + (f"unpack the archive, and {remedy}" if is_packed else remedy)
        )
    folders.warn_of_misnamed(folder, os.listdir(folder), tables)
    for parts in tables.values():
        folders.warn_of_subfolders(parts)
    return SplitTables(reading, weights, split).graph(tables)


def _with_files(reading: Reading, folder: Path) -> Reading:
    """With the folder's own files of types and labels, unless the user has said otherwise."""
    has_source = {
        "entity_types": reading.entity_types or reading.type_columns or reading.type_separator,
        "entity_labels": reading.entity_labels or reading.label_columns,
        "relation_labels": reading.relation_labels,
    }
    found = {name: own for name, own in named_files(folder, FILES).items() if not has_source[name]}
    return Reading.pick(reading.given() | found)


def _of_archive(path: Path, reading: Reading, weights: Weights, split: str) -> Graph:
    """Its texts and false triples are read now, while they are unpacked."""
    with unpacked(path) as folder:
        if not (inner := folders.within(folder)).is_dir():
            return load_graph(inner, reading, weights, split)
        graph = _of_folder(inner, reading, weights, split, is_packed=True)
        return with_other_files(graph, inner, reading, weights is Weights.IGNORED)


def with_other_files(graph: Graph, source: Path, reading: Reading, is_for_model: bool) -> Graph:
    """With a data folder's false triples, for a model to judge, or else with its texts."""
    if not source.is_dir():
        return graph
    if not is_for_model:
        found = named_files(source, TEXTS).items()
        texts = {kind: read_described("text", str(at), reading.encoding) for kind, at in found}
        return replace(graph, texts={**graph.texts, **texts})
    files = named_files(source, NEGATIVES.values())
    false = {
        split: load_graph(files[name], reading, Weights.IGNORED, "test")
        for split, name in NEGATIVES.items()
        if name in files
    }
    return replace(graph, false_triples={**graph.false_triples, **false})


def _tables_of(parts: Parts, reading: Reading, split: str) -> dict[str, Parts]:
    """A database or a workbook may have a table for each split."""
    names = table_names(parts.files[0], reading) if len(parts.files) == 1 else []
    found = {folders.split_named(name): name for name in names}
    if split not in found:
        return {split: parts}
    folders.warn_of_misnamed(parts.root, names, found)
    return {each: replace(parts, table=found[each]) for each in SPLITS if each in found}


def _of_object(source: Any, reading: Reading, weights: Weights, split: str) -> Graph:
    if isinstance(source, Graph):
        return source
    if hasattr(source, "training") and hasattr(source, "testing"):  # a data set of PyKEEN's
        own = source.training, source.validation, source.testing
        source = {name: each for name, each in zip(SPLITS, own, strict=True) if each is not None}
    is_dict = isinstance(source, Mapping) and not is_numbered_graph(source)
    given = source if is_dict else {split: source}
    parts = {folders.split_named(str(key)): each for key, each in given.items()}
    require(
        split in parts and parts.keys() <= {*SPLITS} and len(parts) == len(given),
        f"a dict of data has a table for {split!r}, and may have the rest of {SPLITS}; this one "
        f"has {[*given][:9]}",
    )
    parts = {name: parts[name] for name in SPLITS if name in parts}
    if not any(map(is_numbered_graph, parts.values())):
        tables = {name: _as_table(each) for name, each in parts.items()}
        return SplitTables(reading, weights, split).graph(tables)
    require(all(map(is_numbered_graph, parts.values())), "give every split as one kind of object")
    reading.note_formless("a graph that has ids of its own")
    first, *others = (
        numbered_graph(each, reading, weights if name == "train" else Weights.IGNORED, name)
        for name, each in parts.items()
    )
    for graph in others:
        require(
            len(graph.splits) == 1 and not graph.splits.keys() & first.splits.keys(),
            "a graph with masks holds its splits itself: give it alone",
        )
        graph = graph.after(first)
        first = replace(graph, splits=first.splits | graph.splits, weights=first.weights)
    return first


def _as_table(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        return folders.parts_of(source)
    return EdgeTable(source) if is_networkx(source) else source
