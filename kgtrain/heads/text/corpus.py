"""A graph's texts as tokens, with the encoder that reads them. Free of PyTorch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kgtrain.config.reading import TEXTS
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.descriptions import or_else, texts_of
from kgtrain.data.graph import Graph
from kgtrain.data.sources import text_files
from kgtrain.heads.base import Sources
from kgtrain.heads.text.recipe import ENCODERS, TextFacts, TextSettings

Tokens = NDArray[np.int32]  # (texts, the most tokens), padded at the end
Files = Mapping[str, np.ndarray]  # the bytes of an encoder's folder, by name

NO_TOKEN, _TEXTS_MEASURED = -1, 10_000
TUNED = "text_tuned"  # the table in which a run holds its encoders' weights
_SIZES, _ENTITIES, _RELATIONS = "sizes", "entity_tokens", "relation_tokens"


@dataclass(frozen=True)
class Corpus:
    """It is all arrays, so that workers share it, ranks are sent it, and a checkpoint keeps it."""

    arrays: Mapping[str, SharedArray]

    @property
    def width(self) -> int:
        return int(self.arrays[_SIZES].array[0])

    @property
    def weights(self) -> int:
        """Of one encoder, that fine-tuning changes."""
        return int(self.arrays[_SIZES].array[1])

    @property
    def facts(self) -> TextFacts:
        tokens = self.entities[:: max(1, len(self.entities) // _TEXTS_MEASURED)]
        return TextFacts(np.sum(tokens != NO_TOKEN) / len(tokens), self.width, self.weights)

    @property
    def entities(self) -> Tokens:
        return self.arrays[_ENTITIES].array

    @property
    def relations(self) -> Tokens:
        return self.arrays[_RELATIONS].array

    @property
    def encoders(self) -> list[Files]:
        """There are two only if the run starts from a model that has two."""
        found = [
            {
                n.removeprefix(lead): each.array
                for n, each in self.arrays.items()
                if n.startswith(lead)
            }
            for lead in (f"{folder}." for folder in ENCODERS)
        ]
        return [files for files in found if files]


def read_corpus(graph: Graph, settings: TextSettings, sources: Sources) -> dict[str, SharedArray]:
    from kgtrain.heads.text.encoder import Encoder

    entities, relations = _texts(graph, sources)
    earlier = [*sources.earlier.folders.values()] if sources.earlier else []
    encoder = Encoder.of(earlier[0]) if earlier else Encoder.named(settings.encoder)
    require(
        (most := settings.max_tokens) <= encoder.most_tokens,
        f"the encoder reads {encoder.most_tokens} tokens at most: lower --max_tokens",
    )
    tokens = {
        _ENTITIES: encoder.tokens(entities, most),
        _RELATIONS: encoder.tokens(relations, most),
    }
    if full := np.sum(tokens[_ENTITIES][:, -1] != NO_TOKEN):
        log.info(f"{full:,} entities' texts fill --max_tokens ({most}), and end there.")
    try:
        width = encoder.features(tokens[_ENTITIES][:1]).shape[1]
    except (ValueError, TypeError, AttributeError) as error:
        raise KgtrainError(f"{settings.encoder} is no encoder of text: {error}") from error
    weights = sum(weight.numel() for weight in encoder.tunable()) if settings.fine_tune else 0
    arrays: dict[str, np.ndarray] = {_SIZES: np.array([width, weights]), **tokens}
    for folder, files in zip(ENCODERS, [encoder.files(), *earlier[1:]], strict=False):
        arrays |= {f"{folder}.{name}": content for name, content in files.items()}
    return {name: SharedArray.copy_of(array) for name, array in arrays.items()}


def _texts(graph: Graph, sources: Sources) -> list[pa.Array]:
    """Of the entities, and of the relations."""
    is_folder = isinstance(sources.data, str | os.PathLike) and Path(sources.data).is_dir()
    given = {**(text_files(Path(sources.data)) if is_folder else {}), **sources.given}
    if TEXTS[0] not in given:
        own = "names" if graph.labels is None else "labels"
        log.warning(f"there is no --{TEXTS[0]}, so the entities' {own} are their texts")
    kinds = {"entities": or_else(graph.labels, graph.entities), "relations": graph.relations}
    for flag, kind in zip(TEXTS, kinds, strict=True):
        if flag in given:
            found = texts_of(getattr(graph, kind), given[flag], sources.encoding, kind)
            kinds[kind] = or_else(found, kinds[kind])
    return [*kinds.values()]
