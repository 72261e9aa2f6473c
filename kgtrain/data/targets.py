"""What a decoder learns: for each training query, the probabilities that similar queries give."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kgtrain.config.options import MOST_TARGETS
from kgtrain.core.arrays import SIDES, Ids, SharedArray, Side
from kgtrain.core.errors import require

# Two sparse matrices with a row for each query: its known answers, and the best other entities.
DTYPES = {
    "queries": np.int64,  # sorted: see `query_codes`
    "answer_offsets": np.int64,
    "answer_ids": np.int32,  # sorted within a row
    "answer_chances": np.float32,
    "target_offsets": np.int64,
    "target_ids": np.int32,
    "target_chances": np.float32,
    "dropped": np.float32,  # for each query, the probability of all the rest
}


def query_codes(side: Side, relations: Ids | int, anchors: Ids) -> Ids:
    return (2 * relations + SIDES.index(side)) << 32 | anchors


@dataclass(frozen=True)
class Targets:
    parts: Mapping[str, SharedArray]  # mapped, so that workers share them

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: self.parts[name].array for name in DTYPES}

    def check(self) -> None:
        """That the rows lie within the arrays, which kernels index unchecked."""
        arrays = self.arrays
        for name, array in arrays.items():
            require(array.dtype == DTYPES[name] and array.ndim == 1, f"{name} is of a wrong type")
        for kind, most in [("answer", np.inf), ("target", MOST_TARGETS)]:
            offsets, ids, values = (arrays[f"{kind}_{p}"] for p in ("offsets", "ids", "chances"))
            sizes = np.diff(offsets)
            require(
                len(sizes) == len(arrays["queries"]) > 0 == offsets[0]
                and offsets[-1] == len(ids) == len(values)
                and 0 <= sizes.min() <= sizes.max() <= most,
                f"{kind}_offsets does not fit the other arrays",
            )
