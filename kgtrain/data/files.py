"""A graph's files, as models, checkpoints, memories and partitions hold them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.core import files
from kgtrain.core.arrays import Triples, blocks_of, mapped
from kgtrain.core.errors import KgtrainError
from kgtrain.core.files import CONFIG, ENTITY_NAMES, RELATION_NAMES, Blocks, reading
from kgtrain.data.graph import DESCRIPTIONS, SPLITS, Graph, Names

_ANCESTORS = "ancestor_triples.npy"


def table_file(folder: Path, table: str) -> Path:
    return folder / f"{table}.npy"


def graph_files(graph: Graph) -> dict[str, Blocks]:
    triples = {f"{split}_triples.npy": part for split, part in graph.splits.items()}
    triples |= {} if graph.ancestors is None else {_ANCESTORS: graph.ancestors}
    texts = {ENTITY_NAMES: graph.entities, RELATION_NAMES: graph.relations}
    texts |= {f"entity_{name}.json": getattr(graph, name) for name in graph.descriptions}
    return {name: files.array_blocks(part) for name, part in triples.items()} | {
        name: files.name_blocks(text) for name, text in texts.items()
    }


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
    return [
        *(ENTITY_NAMES, RELATION_NAMES),
        *(
            f"entity_{name}.json"
            for name in DESCRIPTIONS
            if name in counts.get("entities_have", ())
        ),
        *(f"{split}_triples.npy" for split in SPLITS if split in counts["triples"]),
        *[_ANCESTORS] * ("ancestor_triples" in counts),
    ]


def read_graph_files(folder: Path, counts: Mapping[str, Any]) -> Graph:
    with reading(folder / CONFIG):
        entities, relations = int(counts["entities"]), int(counts["relations"])
        sizes = {split: counts["triples"][split] for split in SPLITS if split in counts["triples"]}
        kept = [name for name in DESCRIPTIONS if name in counts.get("entities_have", ())]
        earlier = int(counts.get("ancestor_triples", 0))
    splits = {
        split: read_triples(table_file(folder, f"{split}_triples"), size, entities, relations)
        for split, size in sizes.items()
    }
    return Graph(
        _read_names(folder / ENTITY_NAMES, entities),
        _read_names(folder / RELATION_NAMES, relations),
        splits,
        has_unknown_ancestor=bool(counts.get("unknown_ancestor")),
        ancestors=read_triples(folder / _ANCESTORS, earlier, entities, relations)
        if earlier
        else None,
        **{name: _read_names(folder / f"entity_{name}.json", entities) for name in kept},
    )


def map_array(path: Path) -> Any:
    with reading(path):
        return np.ascontiguousarray(mapped(path))


def check_array(path: Path, array: np.ndarray, shape: tuple[int, int], dtype: type) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise KgtrainError(
            f"{path} holds {array.dtype} values of shape {array.shape}, where the model's "
            f"settings and graph need {np.dtype(dtype)} of shape {shape}"
        )


def read_triples(path: Path, size: int, entities: int, relations: int) -> Triples:
    triples: Triples = map_array(path)
    check_array(path, triples, (size, 3), np.int32)
    # Kernels index tables unchecked.
    if any(
        block.min() < 0
        or block[:, 1].max() >= relations
        or max(b.max() for b in block.T[::2]) >= entities
        for block in blocks_of(triples)
    ):
        raise KgtrainError(f"{path} holds ids that the model does not have")
    return triples


def _read_names(path: Path, count: int) -> Names:
    with reading(path):
        names = files.read_names(path)
        if len(names) != count:
            raise ValueError(f"it has {len(names):,} names, and the model {count:,}")
    return names
