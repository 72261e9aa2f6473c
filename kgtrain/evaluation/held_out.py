"""What makes the metrics of a split say less than they seem to."""

from collections.abc import Iterator

import numpy as np

from kgtrain.arrays import Mask, Triples, find
from kgtrain.blocks import blocks_of
from kgtrain.data.graph import Graph


def held_out_notes(
    graph: Graph, split: str, triples: Triples, has_text: bool = False
) -> Iterator[str]:
    whole, train = f"of the {len(triples):,} {split} triples", graph.splits["train"]
    if not has_text and (unseen := np.sum(~is_seen_in_training(graph, triples))):
        yield f"{unseen:,} {whole} have a name that no training triple has"
    if leaked := count_among(graph, triples, train):
        yield f"{leaked:,} {whole} are also training triples"
    if 2 * (mirrored := count_among(graph, triples[:, ::-1], train)) > len(triples) + leaked:
        yield f"{mirrored:,} {whole} are training triples reversed: see `kgtrain split`"


def is_seen_in_training(graph: Graph, triples: Triples) -> np.ndarray:
    """Whether it has all three names of each."""
    has_entity = np.zeros(len(graph.entities), bool)
    has_relation = np.zeros(len(graph.relations), bool)
    for block in blocks_of(graph.splits["train"]):
        has_entity[block[:, ::2]] = has_relation[block[:, 1]] = True
    return has_entity[triples[:, ::2]].all(axis=1) & has_relation[triples[:, 1]]


def count_among(graph: Graph, triples: Triples, others: Triples) -> int:
    return int(among(graph, triples, others).sum())


def among(graph: Graph, triples: Triples, *others: Triples) -> Mask:
    """Whether each of the triples is one of the others."""
    distinct, owners = np.unique(graph.keys(triples), return_inverse=True)
    is_among = np.zeros(len(distinct), bool)
    for part in others if len(triples) else ():
        for block in blocks_of(part):
            places, found = find(distinct, np.sort(graph.keys(block)))
            is_among[places[found]] = True
    return is_among[owners]
