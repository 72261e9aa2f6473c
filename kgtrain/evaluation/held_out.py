"""What makes the metrics of a split say less than they seem to."""

from collections.abc import Iterator

import numpy as np

from kgtrain.arrays import Triples, find
from kgtrain.data.graph import Graph

_TRIPLES_AT_ONCE = 1 << 20


def held_out_notes(graph: Graph, split: str, triples: Triples) -> Iterator[str]:
    entities, relations = len(graph.entities), len(graph.relations)
    has_entity, has_relation = np.zeros(entities, bool), np.zeros(relations, bool)
    distinct, counts = np.unique(graph.keys(triples), return_counts=True)
    is_trained_on, train = np.zeros(len(distinct), bool), graph.splits["train"]
    for start in range(0, len(train), _TRIPLES_AT_ONCE):
        block = train[start : start + _TRIPLES_AT_ONCE]
        has_entity[block[:, ::2]] = has_relation[block[:, 1]] = True
        places, found = find(distinct, np.sort(graph.keys(block)))
        is_trained_on[places[found]] = True

    is_seen = has_entity[triples[:, ::2]].all(axis=1) & has_relation[triples[:, 1]]
    whole = f"of the {len(triples):,} {split} triples"
    if unseen := np.sum(~is_seen):
        yield f"{unseen:,} {whole} have a name that no training triple has"
    if leaked := counts[is_trained_on].sum():
        yield f"{leaked:,} {whole} are also training triples"
