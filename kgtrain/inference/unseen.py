"""Entities that join a model by their texts, with no training."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import require
from kgtrain.data.descriptions import as_text
from kgtrain.data.graph import Graph
from kgtrain.inference import sidecars
from kgtrain.inference.model import StoredModel


def require_inductive(model: StoredModel, wanted_by: str) -> None:
    require(
        model.settings.is_inductive,
        f"{wanted_by} needs a retrieval head, and --objective link has none: train with "
        "--objective retrieval or link retrieval, and ask without --objective link",
    )


def with_texts(model: StoredModel, texts: Mapping[str, str]) -> StoredModel:
    """For the length of one question."""
    require_inductive(model, "a question in free text")
    new = Graph(as_text([*texts]), model.graph.relations, {})
    return with_entities(model, new, as_text([*texts.values()]))


def with_entities(model: StoredModel, new: Graph, texts: pa.Array) -> StoredModel:
    """`new` has their names, and any types and labels. Any other head gets rows of zeros."""
    model.verify()
    graph, tables, names = model.graph, dict(model.tables), new.entities
    start = len(graph.entities)
    for name, shape in model.shapes(model.settings, start + len(names)).items():
        if shape != (old := tables[name].array).shape:
            tables[name] = SharedArray.zeros(shape, np.float32)
            tables[name].array[: len(old)] = old
    for block in model.settings.heads[-1].embed(model, texts):
        for name, rows in block.items():
            tables[name].array[start : start + len(rows)] = rows
        start += len(rows)
    entities = pa.concat_arrays([graph.entities, names.cast(graph.entities.type)])
    whole = replace(graph, entities=entities, types=None, labels=None)
    whole = whole.described_by(graph).described_by(new)
    grown = replace(model, graph=whole, tables=tables, folder=None, calibration={})
    if model.calibration.get("stamp") == sidecars.fingerprint(model.arrays):
        grown.calibration.update(sidecars.with_fingerprint(model.calibration, grown.arrays))
    return grown
