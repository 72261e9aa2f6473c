"""Entities that join a model by their texts, with no training."""

import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgtrain.config.options import TextSettings
from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import SharedArray, blocks_of
from kgtrain.core.errors import require
from kgtrain.data.descriptions import as_text
from kgtrain.data.graph import Graph
from kgtrain.heads.text import network as text
from kgtrain.inference import sidecars
from kgtrain.inference.model import StoredModel

_TEXTS_AT_ONCE = 1 << 12
_LOADING = threading.Lock()  # transformers patches PyTorch while it loads a model


def require_text(model: StoredModel, wanted_by: str) -> None:
    require(
        model.has_text,
        f"{wanted_by} needs a retrieval head, and --objective link has none: train with "
        "--objective retrieval or link retrieval, and ask without --objective link",
    )


def with_strangers(model: StoredModel, texts: Mapping[str, str]) -> StoredModel:
    """For the length of one question."""
    require_text(model, "a question in free text")
    return with_newcomers(
        model, Graph(as_text([*texts]), model.graph.relations, {}), as_text([*texts.values()])
    )


def with_newcomers(model: StoredModel, new: Graph, texts: pa.Array) -> StoredModel:
    """`new` has their names, and any types and labels. A link head gets rows of zeros."""
    from kgtrain.heads.text.encoder import Encoder, encoded

    model.verify()
    graph, tables, names = model.graph, dict(model.tables), new.entities
    for name in tables.keys() & {ENTITIES, text.VECTORS, text.ANCHORS, text.HAS_ROW}:
        old = tables[name].array
        tables[name] = SharedArray.zeros((len(old) + len(names), old.shape[1]), np.float32)
        tables[name].array[: len(old)] = old
    with _LOADING:
        encoders = [*map(Encoder.of, model.encoders.values())]
    most, start = TextSettings.pick(model.trained_with).max_tokens, len(graph.entities)
    for block in blocks_of(texts, _TEXTS_AT_ONCE):
        tokens, rows = encoders[0].tokens(block, most), slice(start, start := start + len(block))
        features = [encoded(encoder, tokens, bfloat16=False).numpy() for encoder in encoders]
        tables[text.ANCHORS].array[rows] = features[-1]
        tables[text.VECTORS].array[rows] = text.entity_vectors(
            features[0], model.arrays[text.LAYERS]
        )

    entities = pa.concat_arrays([graph.entities, names.cast(graph.entities.type)])
    whole = replace(graph, entities=entities, types=None, labels=None)
    whole = whole.described_by(graph).described_by(new)
    grown = replace(model, graph=whole, tables=tables, folder=None, calibration={})
    if model.calibration.get("stamp") == sidecars.fingerprint(model.arrays):
        grown.calibration.update(sidecars.with_fingerprint(model.calibration, grown.arrays))
    return grown
