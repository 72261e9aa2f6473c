"""Which triples of a split are truly held out, and what makes its metrics say less."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgtrain.arrays import Mask, Triples, find
from kgtrain.blocks import blocks_of, joined
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.holdout import first_occurrences


class HeldOut(NamedTuple):
    """The distinct triples of a split that were not trained on, and counts of the rest."""

    triples: Triples
    trained_on: int
    duplicates: int

    @classmethod
    def of(cls, graph: Graph, triples: Triples, *trained: Triples) -> "HeldOut":
        firsts = first_occurrences(graph, triples)
        distinct = triples if len(firsts) == len(triples) else triples[firsts]
        is_trained = among(graph, distinct, *trained)
        left = distinct[~is_trained] if is_trained.any() else distinct
        return cls(left, int(is_trained.sum()), len(triples) - len(distinct))

    @property
    def left_out(self) -> dict[str, int]:
        return {"trained_on": self.trained_on, "duplicates": self.duplicates}


def left_out_in_words(trained_on: int, duplicates: int) -> str:
    """Empty if none is."""
    parts = {"that were trained on": trained_on, "that repeat another": duplicates}
    return " and ".join(f"{count:,} {why}" for why, count in parts.items() if count)


def with_held_out(graph: Graph) -> Graph:
    """The graph, with only the held-out triples of each split to rank."""
    splits = (split for split in SPLITS[1:] if split in graph.splits)
    found = {name: HeldOut.of(graph, graph.splits[name], *graph.trained).triples for name in splits}
    return replace(graph, held_out=found)


def with_ancestor(graph: Graph, earlier: Graph) -> Graph:
    """For a model that starts from one of `earlier`, whose names have the same ids in `graph`."""
    gone = joined(part[~among(graph, part, graph.splits["train"])] for part in earlier.trained)
    is_unknown = earlier.has_unknown_ancestor or "train" not in earlier.splits
    return replace(graph, ancestors=gone if len(gone) else None, has_unknown_ancestor=is_unknown)


def held_out_notes(graph: Graph, split: str, has_text: bool = False) -> Iterator[str]:
    triples, given, train = graph.to_rank(split), graph.splits[split], graph.splits["train"]
    whole = f"of the {len(triples):,} {split} triples"
    if len(triples) < len(given):
        rest = left_out_in_words(**HeldOut.of(graph, given, *graph.trained).left_out)
        yield f"{len(triples):,} {split} triples are ranked, without {rest}"
    if not has_text and (unseen := np.sum(~is_seen_in_training(graph, triples))):
        yield f"{unseen:,} {whole} have a name that no training triple has"
    leaked = 0 if split in graph.held_out else count_among(graph, triples, train)
    if leaked:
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
