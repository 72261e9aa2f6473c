"""The ways in which the fields of a file get their ids."""

from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.graph import Names, appended


class Vocabulary(Protocol):
    names: Names
    refusal: str  # what a field with no id is

    def encode(self, fields: pa.ChunkedArray) -> np.ndarray:
        """An id for each field; -1 if it has none. A call may hash every name again."""


class GrowingVocabulary:
    """Numbers names as they first appear."""

    refusal = ""

    def __init__(self) -> None:
        self.names = pa.array([], pa.large_string())

    def encode(self, fields: pa.ChunkedArray) -> np.ndarray:
        self.names, ids = appended(self.names, fields)
        return ids


class ListedVocabulary:
    """The names of a mapping file, and no others."""

    def __init__(self, names: Names, source: Path) -> None:
        self.names, self.refusal = names, f"a name that is not in {source}"

    def encode(self, fields: pa.ChunkedArray) -> np.ndarray:
        return np.asarray(pc.index_in(fields, value_set=self.names).fill_null(-1))


class NumberedVocabulary:
    """For files that hold the ids themselves."""

    def __init__(self, names: Names, source: Path) -> None:
        self.names = names
        self.refusal = f"expected an id from 0 to {len(names) - 1}, as {source} counts them"

    def encode(self, fields: pa.Array | pa.ChunkedArray) -> np.ndarray:
        fields = pc.utf8_trim_whitespace(fields)
        is_id = pc.match_substring_regex(fields, r"^[0-9]{1,18}$")
        ids = pc.if_else(is_id, fields, "-1").cast(pa.int64()).to_numpy()
        return np.where(ids < len(self.names), ids, -1).astype(np.int32)
