"""A validation split cut from the training triples, and the way back."""

from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from kgtrain.arrays import Ids, find
from kgtrain.blocks import blocks_of, joined
from kgtrain.data.graph import Graph
from kgtrain.seeds import Stream, generator

_SHARE, _LARGEST_SHARE, _MOST = 0.05, 0.1, 5000
_TRIES_EACH = 20


def cut_validation(graph: Graph, least: int) -> Graph:
    """Hold some triples out, or none if `least` of them cannot be spared.

    Every name stays in training, and no triple is on both sides. The cut does not follow the
    run's seed, so that the scores of runs on one file can be compared.
    """
    train = graph.splits["train"]
    wanted = min(max(int(_SHARE * len(train)), least), _MOST)
    if wanted > _LARGEST_SHARE * len(train):
        return graph
    tries = min(_TRIES_EACH * wanted, len(train))
    tried = generator(0, Stream.HOLDOUT).choice(len(train), tries, replace=False)
    entity_counts, relation_counts, repeats = _counts(graph, tried)

    held: list[int] = []
    for position in tried[repeats == 1]:
        head, relation, tail = train[position]
        ends = min(entity_counts[head], entity_counts[tail]) - (head == tail)
        if min(ends, relation_counts[relation]) > 1:
            entity_counts[head] -= 1
            entity_counts[tail] -= 1
            relation_counts[relation] -= 1
            held.append(position)
            if len(held) == wanted:
                break
    if len(held) < least:
        return graph
    held.sort()
    runs = (train[start + 1 : stop] for start, stop in pairwise([-1, *held, len(train)]))
    splits = {"valid": train[held], "train": joined(chain.from_iterable(map(blocks_of, runs)))}
    weights = None if graph.weights is None else np.delete(graph.weights, held)
    return replace(graph, splits={**graph.splits, **splits}, weights=weights)


def _counts(graph: Graph, tried: Ids) -> tuple[Ids, Ids, Ids]:
    """How often training has each entity, each relation, and each of the tried triples."""
    train = graph.splits["train"]
    keys, places = np.unique(graph.keys(train[tried]), return_inverse=True)
    sizes = len(graph.entities), len(graph.relations), len(keys)
    entities, relations, repeats = (np.zeros(size, np.int64) for size in sizes)
    for block in blocks_of(train):
        at, found = find(keys, np.sort(graph.keys(block)))
        np.add.at(entities, block[:, ::2].ravel(), 1)
        np.add.at(relations, block[:, 1], 1)
        np.add.at(repeats, at[found], 1)
    return entities, relations, repeats[places]


def without_validation(graph: Graph) -> Graph:
    """The graph with its validation triples in training, where they get the mean weight."""
    splits, weights = dict(graph.splits), graph.weights
    valid = splits.pop("valid", splits["train"][:0])
    splits["train"] = joined(chain(blocks_of(splits["train"]), blocks_of(valid)))
    if weights is not None:
        weights = np.pad(weights, (0, len(valid)), "mean")
    return replace(graph, splits=splits, weights=weights)
