"""A graph's texts as tokens, with the encoder that reads them. Free of PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kgtrain.config.cost import TextFacts
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import KgtrainError, log, require

Tokens = NDArray[np.int32]  # (texts, the most tokens), padded at the end
Files = Mapping[str, np.ndarray]  # the bytes of an encoder's folder, by name

NO_TOKEN, _TEXTS_MEASURED = -1, 10_000
TUNED = "text_tuned"  # the table in which a run holds its encoders' weights
_SIZES, _ENTITIES, _RELATIONS, _FILE = "sizes", "entity_tokens", "relation_tokens", "encoder."


@dataclass(frozen=True)
class Corpus:
    """It is all arrays, so that workers share it, ranks are sent it, and a checkpoint keeps it."""

    arrays: Mapping[str, SharedArray]

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls({name: SharedArray.copy_of(array) for name, array in arrays.items()})

    @classmethod
    def of_texts(
        cls, name: str, entities: pa.Array, relations: pa.Array, most: int, is_tuned: bool
    ) -> Self:
        from kgtrain.heads.text.encoder import Encoder

        encoder = Encoder.named(name)
        require(
            most <= encoder.most_tokens,
            f"the encoder reads {encoder.most_tokens} tokens at most: lower --max_tokens",
        )
        tokens = {_ENTITIES: encoder.tokens(entities, most)}
        tokens[_RELATIONS] = encoder.tokens(relations, most)
        if full := np.sum(tokens[_ENTITIES][:, -1] != NO_TOKEN):
            log.info(f"{full:,} entities' texts fill --max_tokens ({most}), and end there.")
        try:
            width = encoder.features(tokens[_ENTITIES][:1]).shape[1]
        except (ValueError, TypeError, AttributeError) as error:
            raise KgtrainError(f"{name} is no encoder of text: {error}") from error
        weights = sum(weight.numel() for weight in encoder.tunable()) if is_tuned else 0
        files = {_FILE + name: content for name, content in encoder.files().items()}
        return cls.of_arrays({_SIZES: np.array([width, weights]), **tokens, **files})

    @property
    def parts(self) -> dict[str, np.ndarray]:
        return {name: each.array for name, each in self.arrays.items()}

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
    def files(self) -> Files:
        own = (name for name in self.arrays if name.startswith(_FILE))
        return {name.removeprefix(_FILE): self.arrays[name].array for name in own}

    @property
    def nbytes(self) -> int:
        return sum(each.array.nbytes for each in self.arrays.values())
