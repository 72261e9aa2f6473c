"""A header in unknown words, which shows only in having names that no other row has."""

from collections.abc import Collection
from enum import Enum, auto

import numpy as np

from kgtrain.arrays import Triples
from kgtrain.blocks import blocks_of
from kgtrain.data.graph import Graph

_RARE = 0.01  # of rows. So a true triple is stopped with at most this chance.
_ROWS_COMPARED = 100_000


class Doubt(Enum):
    SOME = auto()
    STRONG = auto()


def doubt_first_rows(graph: Graph, splits: Collection[str]) -> dict[str, Doubt]:
    """Those of the splits whose first row may be a header. Each may have the same one."""
    entities = np.zeros(len(graph.entities), np.int64)
    relations = np.zeros(len(graph.relations), np.int64)
    for split, triples in graph.splits.items() if splits else ():
        for block in blocks_of(triples[split in splits :]):
            np.add.at(entities, block[:, ::2].ravel(), 1)
            np.add.at(relations, block[:, 1], 1)

    def lone_names(triples: Triples, own: int) -> np.ndarray:
        return (entities[triples[:, ::2]] <= own).sum(1) + (relations[triples[:, 1]] <= own)

    doubts = {}
    for split in splits:
        first, rest = np.split(graph.splits[split][:_ROWS_COMPARED], [1])
        if not len(rest) or (lone := lone_names(first, 0)[0]) < 2:
            continue
        is_alone = lone >= (3 if len(relations) > 1 else 2)
        if np.mean(lone_names(rest, 1) >= lone) < _RARE and len(rest) >= (10 if is_alone else 100):
            doubts[split] = Doubt.STRONG
        elif is_alone:
            doubts[split] = Doubt.SOME
    return doubts
