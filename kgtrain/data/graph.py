"""A knowledge graph: two vocabularies, and splits of triples as ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.arrays import Floats, Ids, Triples
from kgtrain.errors import KgtrainError

SPLITS = ("train", "valid", "test")

# An Arrow array of distinct strings. A name's position is its id.
Names: TypeAlias = pa.Array


@dataclass(frozen=True)
class Graph:
    entities: Names
    relations: Names
    splits: Mapping[str, Triples]  # those of SPLITS that it has
    weights: Floats | None = None  # of the training triples

    def split(self, name: str, wanted_by: str) -> Triples:
        if not len(self.splits.get(name, ())):
            raise KgtrainError(
                f"{wanted_by} needs a {name} split, and the data has no such triples"
            )
        return self.splits[name]

    def keys(self, triples: Triples) -> Ids:
        """A number for each triple. They wrap on the very largest graphs, and rarely collide."""
        entities, relations = len(self.entities), len(self.relations)
        return triples.astype(np.int64) @ np.array([relations * entities, entities, 1])

    def renumbered(self, name: str, target: "Graph", strict: bool) -> Triples:
        """A split in the ids of `target`. A name that it lacks is an error, or drops its triple."""
        entities, relations = (
            pc.index_in(ours, value_set=theirs).fill_null(-1).to_numpy()
            for ours, theirs in [
                (self.entities, target.entities),
                (self.relations, target.relations),
            ]
        )
        old = self.splits[name]
        new = np.stack([entities[old[:, 0]], relations[old[:, 1]], entities[old[:, 2]]], axis=1)
        is_known = (new >= 0).all(axis=1)
        if strict and not is_known.all():
            row, column = np.argwhere(new < 0)[0]
            kind, names = ("relation", self.relations) if column == 1 else ("entity", self.entities)
            raise KgtrainError(
                f"the model has no {kind} {names[old[row, column]].as_py()!r}; "
                f"{np.sum(~is_known):,} of the {len(old):,} triples to rank have such names"
            )
        return new[is_known]


def numbered(count: int) -> Names:
    """The vocabulary of things that have ids but no names."""
    return pa.array(np.arange(count)).cast(pa.large_string())
