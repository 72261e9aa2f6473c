"""Two graphs with the same names, in whatever order."""

from typing import Any

import numpy as np

from kgtrain.arrays import Triples
from kgtrain.data.graph import Graph, places_of
from kgtrain.data.lines import shown
from kgtrain.errors import KgtrainError


class Renaming:
    """From our ids to theirs. `refusal` leads the message if their names are others."""

    def __init__(self, ours: Graph, theirs: Graph, refusal: str) -> None:
        self._ids: list[np.ndarray | None] = []
        for kind in ("entities", "relations"):
            names, others = getattr(ours, kind), getattr(theirs, kind)
            if names.equals(others):
                self._ids.append(None)
                continue
            longer, shorter = sorted((names, others), key=len, reverse=True)
            if len(odd := longer.filter(places_of(longer, shorter).is_null())):
                raise KgtrainError(
                    f"{refusal}: their {kind} differ. They have {len(names):,} and "
                    f"{len(others):,}, and only one has {shown(odd[0].as_py())}"
                )
            self._ids.append(places_of(names, others).to_numpy().astype(np.int64))

    def ids(self, column: int, ours: Any) -> Any:
        return ours if (ids := self._ids[column % 2]) is None else ids[ours]

    def triples(self, ours: Triples) -> Triples:
        if all(ids is None for ids in self._ids):
            return ours
        return np.stack([self.ids(c, ours[:, c]) for c in range(3)], axis=1, dtype=np.int32)

    def in_our_order(self, column: int, scores: np.ndarray) -> np.ndarray:
        """From scores of all their candidates."""
        return scores[..., self.ids(column, slice(None))]
