"""A graph's files and tables, as models, checkpoints, memories and partitions hold them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config import weights as tensors
from kgtrain.config.options import ModelSettings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core import files
from kgtrain.core.arrays import SharedArray, Triples, blocks_of, mapped
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import CONFIG, ENTITY_NAMES, RELATION_NAMES, Blocks, reading
from kgtrain.data.graph import DESCRIPTIONS, SPLITS, Graph, Names
from kgtrain.data.strings import GrowingStrings
from kgtrain.data.targets import DTYPES, Targets

WEIGHTS, PARTS = "weights.npy", "entity_parts.npy"
TARGET_FILES = [f"{name}.npy" for name in DTYPES]
MODULE_FILE = "weights.safetensors"
_ANCESTORS = "ancestor_triples.npy"
_DESCRIPTION_FILES = {
    name: f"{'entity_' * (kind == 'entities')}{name}.json" for name, kind in DESCRIPTIONS.items()
}


def table_file(folder: Path, table: str) -> Path:
    return folder / f"{table}.npy"


def array_files(arrays: Mapping[str, Any]) -> dict[str, Blocks]:
    return {f"{name}.npy": files.array_blocks(array) for name, array in arrays.items()}


def module_file(layout: tensors.Layout, tables: Mapping[str, Any]) -> bytes:
    """A score module's state, under its own names."""
    from safetensors.numpy import save

    trained = [entry.name for entry in layout if entry.table == tensors.WEIGHTS]
    return save(tensors.unpacked(layout, tables), {"trained": json.dumps(trained)})


def read_module_file(path: Path) -> tuple[tensors.Layout, dict[str, SharedArray]]:
    from safetensors import SafetensorError, safe_open

    with reading(path):
        try:
            with safe_open(path, "numpy") as file:
                named = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                tables = dict.fromkeys(json.loads(file.metadata()["trained"]), tensors.WEIGHTS)
        except SafetensorError as error:
            raise ValueError(error) from error
    layout = tuple(
        tensors.Entry(name, each.shape, each.dtype.name, tables.get(name, tensors.BUFFERS))
        for name, each in sorted(named.items())
    )
    return layout, {n: SharedArray.copy_of(t) for n, t in tensors.packed(layout, named).items()}


def graph_files(graph: Graph) -> dict[str, Blocks]:
    triples = {**graph.splits, "ancestor": graph.ancestors}
    texts = {ENTITY_NAMES: graph.entities, RELATION_NAMES: graph.relations}
    texts |= {_DESCRIPTION_FILES[name]: getattr(graph, name) for name in graph.descriptions}
    arrays = {f"{name}_triples": part for name, part in triples.items() if part is not None}
    return array_files(arrays) | {name: files.name_blocks(text) for name, text in texts.items()}


def training_files(graph: Graph) -> dict[str, Blocks]:
    """What only training needs of a graph: any weights and parts."""
    columns = {WEIGHTS: graph.weights, PARTS: graph.parts}
    return {name: files.array_blocks(each) for name, each in columns.items() if each is not None}


def graph_counts(graph: Graph) -> dict[str, Any]:
    return {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "triples": graph.counts,
        "entities_have": graph.descriptions,
        **({} if graph.ancestors is None else {"ancestor_triples": len(graph.ancestors)}),
        **({"unknown_ancestor": True} if graph.has_unknown_ancestor else {}),
    }


def graph_file_names(counts: Mapping[str, Any]) -> list[str]:
    """Those that were written with these `graph_counts`."""
    descriptions = counts.get("entities_have", ())
    return [
        *(ENTITY_NAMES, RELATION_NAMES),
        *(file for name, file in _DESCRIPTION_FILES.items() if name in descriptions),
        *(f"{split}_triples.npy" for split in SPLITS if split in counts["triples"]),
        *[_ANCESTORS] * ("ancestor_triples" in counts),
    ]


def read_graph_files(folder: Path, counts: Mapping[str, Any]) -> Graph:
    with reading(folder / CONFIG):
        entities, relations = int(counts["entities"]), int(counts["relations"])
        sizes = {split: counts["triples"][split] for split in SPLITS if split in counts["triples"]}
        kept = [name for name in DESCRIPTIONS if name in counts.get("entities_have", ())]
        if earlier := int(counts.get("ancestor_triples", 0)):
            sizes["ancestor"] = earlier
    splits = {
        split: read_triples(table_file(folder, f"{split}_triples"), size, entities, relations)
        for split, size in sizes.items()
    }
    ancestors = splits.pop("ancestor", None)
    return Graph(
        _read_names(folder / ENTITY_NAMES, entities),
        _read_names(folder / RELATION_NAMES, relations),
        splits,
        has_unknown_ancestor=bool(counts.get("unknown_ancestor")),
        ancestors=ancestors,
        **{n: _read_names(folder / _DESCRIPTION_FILES[n], counts[DESCRIPTIONS[n]]) for n in kept},
    )


def with_training_files(graph: Graph, folder: Path, names: Collection[str]) -> Graph:
    """With those of its `training_files` that are among `names`."""
    if WEIGHTS in names:
        weights = _read_column(folder / WEIGHTS, np.float32, len(graph.splits["train"]))
        graph = replace(graph, weights=weights)
    if PARTS in names:
        graph = replace(graph, parts=_read_column(folder / PARTS, np.int16, len(graph.entities)))
    return graph


def read_targets(folder: Path) -> Targets:
    with reading(folder):
        targets = Targets({name: SharedArray.of_file(table_file(folder, name)) for name in DTYPES})
        targets.check()
    return targets


def read_triples(path: Path, size: int, entities: int, relations: int) -> Triples:
    triples: Triples = map_array(path)
    check_array(path, triples, (size, 3), np.int32)
    for block in blocks_of(triples):  # kernels index tables unchecked
        heads, kinds, tails = (column.max() for column in block.T)
        if block.min() < 0 or kinds >= relations or max(heads, tails) >= entities:
            raise KgtrainError(f"{path} holds ids that the model does not have")
    return triples


def open_tables(
    paths: Mapping[str, Path], settings: ModelSettings, graph: Graph
) -> dict[str, SharedArray]:
    """Those of a score model."""
    specs = ScoreSpec.of(settings).tables(len(graph.entities), len(graph.relations))
    return {name: open_table(paths[name], (spec.rows, spec.width)) for name, spec in specs.items()}


def open_table(path: Path, shape: tuple[int, ...]) -> SharedArray:
    with reading(path):
        table = SharedArray.of_file(path)
    check_array(path, table.array, shape, np.float32)
    return table


def map_array(path: Path) -> Any:
    with reading(path):
        return np.ascontiguousarray(mapped(path))


def check_array(path: Path, array: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise KgtrainError(
            f"{path} holds {array.dtype} values of shape {array.shape}, where the model's "
            f"settings and graph need {np.dtype(dtype)} of shape {shape}"
        )


def _read_column(path: Path, dtype: type, length: int) -> Any:
    array = map_array(path)
    if array.shape != (length,) or array.dtype != dtype:
        raise KgtrainError(f"{path} does not hold {length:,} {np.dtype(dtype)} values")
    return array


def _read_names(path: Path, count: int) -> Names:
    names = GrowingStrings()
    with reading(path):
        names.reserve(0, path.stat().st_size // 2)  # which it doubles, and so holds all the text
        for block in files.read_names(path):
            require(not block.null_count, "it has a null among its names")
            names.extend(block)
        if names.count != count:
            raise ValueError(f"it has {names.count:,} names, and the model {count:,}")
    return names.strings
