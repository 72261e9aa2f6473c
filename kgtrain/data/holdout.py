"""Triples that are held out of training: choosing them, and telling which truly are."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import ROWS_AT_ONCE, Ids, Mask, Triples, blocks_of, find, joined
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.graph import SPLITS, Graph, occurrences
from kgtrain.data.known import families, find_inverses, pair_keys, sifted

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


def without_validation(graph: Graph) -> Graph:
    """The graph with its validation triples in training, where they get the mean weight."""
    splits, weights = dict(graph.splits), graph.weights
    valid = splits.pop("valid", splits["train"][:0])
    splits["train"] = joined(chain(blocks_of(splits["train"]), blocks_of(valid)))
    if weights is not None:
        weights = np.pad(weights, (0, len(valid)), "mean")
    return replace(graph, splits=splits, weights=weights, held_out={})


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


def _unordered(triples: Triples) -> Ids:
    return pair_keys(triples[:, ::2].min(axis=1), triples[:, ::2].max(axis=1))


def _last_turns(graph: Graph, triples: Triples, turns: Ids) -> Ids:
    """Of each name that training has only in these triples, the turn of its last group."""
    last_turns = []
    for names, columns in [(graph.entities, (0, 2)), (graph.relations, (1,))]:
        elsewhere = occurrences([graph.splits["train"]], columns, len(names))
        last = np.full(len(names), -1)
        for column in columns:
            np.subtract.at(elsewhere, triples[:, column], 1)
            np.maximum.at(last, triples[:, column], turns)
        last_turns.append(last[(elsewhere == 0) & (last >= 0)])
    return np.concatenate(last_turns)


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
    """For a model that learns from one of `earlier`, whose names have the same ids in `graph`.

    Any ancestors that it has already are kept.
    """
    more = (part[~among(graph, part, *graph.trained)] for part in earlier.trained)
    gone = joined(chain(graph.trained[1:], more))
    is_unknown = earlier.has_unknown_ancestor or "train" not in earlier.splits
    is_unknown |= graph.has_unknown_ancestor
    return replace(graph, ancestors=gone if len(gone) else None, has_unknown_ancestor=is_unknown)


def held_out_notes(graph: Graph, split: str, ranks_unseen: bool = False) -> Iterator[str]:
    """`ranks_unseen`: whether the model can score a name that it was not trained on."""
    triples, given, train = graph.to_rank(split), graph.splits[split], graph.splits["train"]
    whole = f"of the {len(triples):,} {split} triples"
    if len(triples) < len(given):
        rest = left_out_in_words(**HeldOut.of(graph, given, *graph.trained).left_out)
        yield f"{len(triples):,} {split} triples are ranked, without {rest}"
    if not ranks_unseen and (unseen := np.sum(~is_seen_in_training(graph, triples))):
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
    ends, relations = triples[:, ::2], triples[:, 1]
    wanted = (has_entity, ends), (has_relation, relations), (has_entity, ends)
    for column, (is_seen, ids) in enumerate(wanted):
        missing = ids[~is_seen[ids]]
        for block in sifted([graph.splits["train"]], column, missing):
            is_seen[block[:, column]] = True
            if not len(missing := missing[~is_seen[missing]]):
                break
    return has_entity[ends].all(axis=1) & has_relation[relations]


def among(graph: Graph, triples: Triples, *others: Triples) -> Mask:
    """Whether each of the triples is one of the others."""
    distinct, owners = np.unique(graph.keys(triples), return_inverse=True)
    is_among = np.zeros(len(distinct), bool)
    for block in sifted(others, 0, triples[:, 0]):
        places, found = find(distinct, np.sort(graph.keys(block)))
        is_among[places[found]] = True
    return is_among[owners]


def count_among(graph: Graph, triples: Triples, others: Triples) -> int:
    return int(among(graph, triples, others).sum())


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
