"""What makes the metrics of a split say less than they seem to."""

from collections.abc import Iterator

import numpy as np

from kgtrain.arrays import Triples, find
from kgtrain.blocks import blocks_of
from kgtrain.data.graph import Graph


def held_out_notes(graph: Graph, split: str, triples: Triples) -> Iterator[str]:
    has_entity = np.zeros(len(graph.entities), bool)
    has_relation = np.zeros(len(graph.relations), bool)
    for block in blocks_of(graph.splits["train"]):
        has_entity[block[:, ::2]] = has_relation[block[:, 1]] = True
    is_seen = has_entity[triples[:, ::2]].all(axis=1) & has_relation[triples[:, 1]]
    whole = f"of the {len(triples):,} {split} triples"
    if unseen := np.sum(~is_seen):
        yield f"{unseen:,} {whole} have a name that no training triple has"
    if leaked := count_trained_on(graph, triples):
        yield f"{leaked:,} {whole} are also training triples"


def count_trained_on(graph: Graph, triples: Triples) -> int:
    distinct, counts = np.unique(graph.keys(triples), return_counts=True)
    is_trained_on = np.zeros(len(distinct), bool)
    for block in blocks_of(graph.splits["train"]) if len(triples) else ():
        places, found = find(distinct, np.sort(graph.keys(block)))
        is_trained_on[places[found]] = True
    return int(counts[is_trained_on].sum())
