"""Triples that are held out of training, and the way back."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from kgtrain.arrays import Ids, Triples, find
from kgtrain.blocks import ROWS_AT_ONCE, blocks_of, joined
from kgtrain.data.graph import Graph
from kgtrain.data.inverses import families, find_inverses, pair_keys
from kgtrain.seeds import Stream, generator

_SHARE, _LARGEST_SHARE, _MOST = 0.05, 0.1, 5000
_TRIES_EACH = 20


def cut_validation(graph: Graph, least: int, among: Ids | None = None) -> Graph:
    """Hold some of these training triples out, or none if `least` of them cannot be spared.

    The cut does not follow the run's seed, so that the scores of runs on one file can be compared.
    """
    train = graph.splits["train"]
    # Of more distinct triples than this, the number no longer matters.
    firsts = first_occurrences(graph, train if among is None else train[among], int(_MOST / _SHARE))
    if len(firsts) <= _MOST / _SHARE:
        among = firsts if among is None else among[firsts]
    count = len(train if among is None else among)
    wanted = min(max(int(_SHARE * count), least), _MOST)
    if wanted > _LARGEST_SHARE * count:
        return graph
    held = held_out(graph, {"valid": wanted}, 0, among)["valid"]
    if len(first_occurrences(graph, train[held])) < least:
        return graph
    splits = {"valid": train[held], "train": without(train, held)}
    weights = None if graph.weights is None else np.delete(graph.weights, held)
    return replace(graph, splits={**graph.splits, **splits}, weights=weights)


def first_occurrences(graph: Graph, triples: Triples, enough: int | None = None) -> Ids:
    """The sorted positions of the distinct triples. It may stop once it has more than `enough`."""
    if enough is None:
        return np.sort(np.unique(graph.keys(triples), return_index=True)[1])
    found = np.empty(0, np.int64)
    for start in range(0, len(triples), ROWS_AT_ONCE):
        found = np.append(found, np.arange(start, min(start + ROWS_AT_ONCE, len(triples))))
        if len(found := found[first_occurrences(graph, triples[found])]) > enough:
            break
    return found


def without(triples: Triples, positions: Ids) -> Triples:
    is_kept = np.ones(len(triples), bool)
    is_kept[positions] = False
    return joined(b[kept] for b, kept in zip(blocks_of(triples), blocks_of(is_kept), strict=True))


def held_out(
    graph: Graph, sizes: Mapping[str, int], seed: int, among: Ids | None = None
) -> dict[str, Ids]:
    """The positions of about so many distinct triples for each split, or of all that can go.

    They are drawn and counted `among` some sorted positions, or all. Every name stays in training.
    Triples go in *groups*: those between the same two entities, under one relation or its inverses.
    """
    train, random = graph.splits["train"], generator(seed, Stream.HOLDOUT)
    count = len(train) if among is None else len(among)
    tried = random.choice(count, min(_TRIES_EACH * sum(sizes.values()), count), replace=False)
    if not len(tried):
        return dict.fromkeys(sizes, tried)
    positions, groups = _groups(graph, np.sort(tried if among is None else among[tried]))
    turns = random.permutation(groups.max() + 1)[groups]
    firsts = first_occurrences(graph, train[positions])
    counted = turns[firsts if among is None else firsts[find(among, positions[firsts])[1]]]
    counts = np.bincount(counted, minlength=turns.max() + 1)
    counts[_last_turns(graph, train[positions], turns)] = 0
    counts[counts > max(sizes.values())] = 0
    # Where too few can go, the splits share them.
    share = min(1, counts.sum() / sum(sizes.values()))
    bounds = np.cumsum([*sizes.values()]) * share
    splits = np.where(counts > 0, np.searchsorted(bounds, counts.cumsum() - counts, "right"), -1)
    return {split: positions[splits[turns] == number] for number, split in enumerate(sizes)}


def _unordered(triples: Triples) -> Ids:
    return pair_keys(triples[:, ::2].min(axis=1), triples[:, ::2].max(axis=1))


def _groups(graph: Graph, tried: Ids) -> tuple[Ids, Ids]:
    """The positions of the triples in the groups of the tried ones, and their groups' numbers."""
    train = graph.splits["train"]
    pairs, found = np.unique(_unordered(train[tried])), []
    for number, block in enumerate(blocks_of(train)):
        order = np.argsort(keys := _unordered(block))  # a search in order is faster
        found.append(number * ROWS_AT_ONCE + np.sort(order[find(pairs, keys[order])[1]]))
    near = train[positions := np.concatenate(found)]
    family = families(find_inverses(near), len(graph.relations))
    _, pair = np.unique(_unordered(near), return_inverse=True)
    _, groups = np.unique(pair_keys(pair, family[near[:, 1]]), return_inverse=True)
    is_tried = np.zeros(groups.max() + 1, bool)
    is_tried[groups[np.searchsorted(positions, tried)]] = True
    return positions[is_tried[groups]], (is_tried.cumsum() - 1)[groups[is_tried[groups]]]


def _last_turns(graph: Graph, triples: Triples, turns: Ids) -> Ids:
    """Of each name that training has only in these triples, the turn of its last group."""
    last_turns = []
    for names, columns in [(graph.entities, (0, 2)), (graph.relations, (1,))]:
        elsewhere, last = np.zeros(len(names), np.int64), np.full(len(names), -1)
        for column in columns:
            for block in blocks_of(graph.splits["train"]):
                np.add.at(elsewhere, block[:, column], 1)
            np.subtract.at(elsewhere, triples[:, column], 1)
            np.maximum.at(last, triples[:, column], turns)
        last_turns.append(last[(elsewhere == 0) & (last >= 0)])
    return np.concatenate(last_turns)


def without_validation(graph: Graph) -> Graph:
    """The graph with its validation triples in training, where they get the mean weight."""
    splits, weights = dict(graph.splits), graph.weights
    valid = splits.pop("valid", splits["train"][:0])
    splits["train"] = joined(chain(blocks_of(splits["train"]), blocks_of(valid)))
    if weights is not None:
        weights = np.pad(weights, (0, len(valid)), "mean")
    return replace(graph, splits=splits, weights=weights, held_out={})
