"""The edges at each entity, in either direction."""

import numpy as np

from kgtrain.arrays import Ids, Triples, spans


class Neighbours:
    """Entity i has the places from `starts[i]` to `starts[i + 1]`."""

    def __init__(self, triples: Triples, entities: int) -> None:
        ends = triples[:, ::2].ravel()
        self.starts = np.append(0, np.bincount(ends, minlength=entities).cumsum())
        order = np.argsort(ends)
        self.others: Ids = ends[order ^ 1].astype(np.int64)
        self.edges: Ids = order >> 1  # positions among the triples

    def counts(self, entities: Ids) -> Ids:
        return self.starts[entities + 1] - self.starts[entities]

    def around(self, entities: Ids) -> tuple[Ids, Ids]:
        """Every (position in `entities`, place) pair."""
        return spans(self.starts[entities], self.counts(entities))
