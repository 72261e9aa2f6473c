"""Candidates that are held to a list or to types, and how an entity is shown among answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.arrays import Ids
from kgtrain.data.graph import Graph
from kgtrain.data.name_lists import ids_among, ids_of
from kgtrain.errors import KgtrainError
from kgtrain.sections import require


def ids_named(graph: Graph, names: Sequence[str], are_relations: bool, place: str = "") -> Ids:
    if are_relations:
        return ids_of(names, graph.relations, f"{place}the model has no relation")
    return ids_of(names, graph.entities, f"{place}the model has no entity", graph.labels)


def candidates_of(
    graph: Graph, names: Sequence[str] | None, types: Sequence[str] | None, are_relations: bool
) -> Ids | None:
    """Sorted, or None for all."""
    if are_relations:
        require(types is None, "--type is for entities, and a relation is asked for")
        return None if names is None else ids_among(names, graph.relations, "--candidates", None)
    ids = None if names is None else ids_among(names, graph.entities, "--candidates", graph.labels)
    if types is None:
        return ids
    if graph.types is None:
        raise KgtrainError(
            "--type needs the entities' types: give --entity_types or --type_separator"
        )
    ids_of(types, graph.types.unique(), "the model has no type")
    is_typed = np.asarray(pc.is_in(graph.types, pa.array(types, graph.types.type)))
    ids = np.flatnonzero(is_typed) if ids is None else ids[is_typed[ids]]
    require(len(ids) > 0, "none of --candidates is of that --type")
    return ids


def described(graph: Graph, ids: np.ndarray, are_relations: bool) -> dict[str, list[Any]]:
    """By column. A relation's degree is its training triples. Without those, there is none."""
    texts = {"name": graph.entities, "label": graph.labels, "type": graph.types}
    if are_relations:
        texts = {"name": graph.relations, "label": None, "type": None}
    found = {k: [""] * len(ids) if v is None else v.take(ids).to_pylist() for k, v in texts.items()}
    if "train" not in graph.splits:
        return {**found, "degree": [None] * len(ids)}
    return found | {"degree": (graph.sizes if are_relations else graph.degrees)[ids].tolist()}


def as_rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def shortest(scores: np.ndarray) -> list[float]:
    """float32 values, without the digits that float64 would add."""
    return [float(str(score)) for score in scores.astype(np.float32)]
