"""What DATA may be: a folder of splits, one file, a built-in name, `sample`, or an object."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import FILES, TEXTS, Reading, Weights
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.system import cache_folder
from kgtrain.data import downloads
from kgtrain.data.columns import ONLY_RELATION
from kgtrain.data.descriptions import described
from kgtrain.data.graph import SPLITS, Graph, numbered
from kgtrain.data.headers import SCOPE, role_of
from kgtrain.data.mappings import TripleLayout, read_builtin, read_dglke
from kgtrain.data.sample import sample_graph
from kgtrain.data.split_tables import SplitTables

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_SUFFIXES = r"(\.(tsv|txt|tab|csv|psv|sif|nt|parquet|pq))?(\.gz)?"
_AS_FOUND = Reading()
_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}  # of a DGLGraph
_PLAIN_NODE, _PLAIN_EDGE = "_N", "_E"  # DGL's types in a graph that has none


def load_graph(
    source: Any,
    reading: Reading = _AS_FOUND,
    weights: Weights = Weights.REFUSED,
    split: str = "train",
) -> Graph:
    """Load DATA, which must have `split`: a lone table is taken to be that. A path beats a name."""
    if _is_dgl_graph(source):
        return described(_from_dgl(source, reading, weights, split), reading)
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
    if any(map(_is_dgl_graph, parts.values())):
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


def _is_dgl_graph(data: Any) -> bool:
    """One is only looked at, so DGL need not be imported."""
    return hasattr(data, "canonical_etypes")


def _from_dgl(source: Any, reading: Reading, weights: Weights, split: str) -> Graph:
    """Every node gets a row, in DGL's order: by type, and then by id."""
    reading.note_formless("a DGLGraph")
    counts = [source.num_nodes(kind) for kind in source.ntypes]
    firsts = dict(zip(source.ntypes, np.cumsum([0, *counts]), strict=False))
    entities, types = pa.concat_arrays([*map(numbered, counts)]), None
    if source.ntypes != [_PLAIN_NODE]:
        kinds = pa.array(source.ntypes, entities.type)
        types = kinds.take(np.repeat(np.arange(len(counts)), counts))
        entities = pc.binary_join_element_wise(types, entities, pa.scalar(SCOPE, types.type))

    relations: list[str] = []
    blocks = []
    for kind in source.canonical_etypes:
        heads, tails = (ends.cpu().numpy() for ends in source.edges(etype=kind, order="eid"))
        names, ids = _relations(source, kind)
        columns = [heads + firsts[kind[0]], ids + len(relations), tails + firsts[kind[2]]]
        blocks.append(np.stack(columns, axis=1, dtype=np.int32))
        relations += names
    triples, masks = np.concatenate(blocks), _masks(source, split)
    require(split in masks, f"the DGLGraph has no {split} edges")
    edge_weights = None
    if weights is Weights.READ:
        name = "weight" if reading.weight_column is None else str(reading.weight_column)
        edge_weights = _edge_data(source, name).astype(np.float32)[masks[split]]
        require(
            bool((np.isfinite(edge_weights) & (edge_weights > 0)).all()),
            f"the DGLGraph's edata[{name!r}] must hold a weight above 0 for each edge",
        )
    splits = {part: triples[mask] for part, mask in masks.items()}
    return Graph(entities, pa.array(relations, entities.type), splits, edge_weights, types=types)


def _masks(source: Any, split: str) -> dict[str, np.ndarray]:
    """The edges of each split that has some."""
    keys = {key for kind in source.canonical_etypes for key in source.edges[kind].data}
    masks = {split: np.ones(source.num_edges(), bool)}
    names = _MASKS | ({"valid": "valid_mask"} if "valid_mask" in keys else {})
    if keys & {*names.values()}:
        masks = {part: _edge_data(source, key, part == "train") != 0 for part, key in names.items()}
        masks["train"] &= ~(masks["valid"] | masks["test"])
        if unused := np.sum(~np.any([*masks.values()], axis=0)):
            log.warning(f"{unused:,} edges of the DGLGraph are in no mask, and are passed over")
    return {part: mask for part, mask in masks.items() if mask.any()}


def _relations(source: Any, kind: tuple[str, str, str]) -> tuple[list[str], np.ndarray]:
    """The names of one edge type's relations, and each edge's place among them."""
    name, same = kind[1], np.zeros(source.num_edges(kind), int)
    if name != _PLAIN_EDGE:
        return [":".join(kind) if source.etypes.count(name) > 1 else name], same
    keys = [key for key in source.edges[kind].data if role_of(key) == "relation"]
    require(len(keys) < 2, f"the DGLGraph has edata {keys}: keep the one that is its relation")
    if not keys:
        log.info(f"The DGLGraph has no edata['etype'], so its one relation is {ONLY_RELATION}.")
        return [ONLY_RELATION], same
    ids = _edge_data(source, keys[0], kinds=[kind])
    require(ids.dtype.kind in "iu", f"the DGLGraph's edata[{keys[0]!r}] must hold whole numbers")
    distinct, places = np.unique(ids, return_inverse=True)
    return [*map(str, distinct)], places


def _edge_data(source: Any, name: str, absent: bool = False, kinds: Any = None) -> np.ndarray:
    """A number for each edge of these types, or of all."""
    parts = []
    for kind in kinds or source.canonical_etypes:
        data, count = source.edges[kind].data, source.num_edges(kind)
        parts.append(data[name].detach().cpu().numpy() if name in data else np.full(count, absent))
        require(
            parts[-1].size == count, f"the DGLGraph's edata[{name!r}] is not one number an edge"
        )
    return np.concatenate(parts, axis=None)
