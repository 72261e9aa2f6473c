"""A graph after some facts have been added or removed, and some entities forgotten."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import NO_TRIPLES, Ids, Triples, blocks_of, joined
from kgtrain.core.errors import UnclearColumns, log, require
from kgtrain.data.graph import DESCRIPTIONS, SPLITS, Graph, places_of
from kgtrain.data.holdout import among, first_occurrences, with_ancestor
from kgtrain.data.strings import shown


class Changes(NamedTuple):
    graph: Graph  # with the old names first. Those that are to be forgotten have no triples.
    added: Triples  # to the training split
    removed: Triples  # from it


def changed(old: Graph, add: Graph | None, remove: Graph | None, forget: Ids) -> Changes:
    """A fact that the graph has stays in its split, so one that is held out is never trained on."""
    graph, new = old, {}
    if add:
        _require_in_order(add, old)
        graph = add.after(old)
        new, graph = graph.splits, replace(graph, splits=old.splits, weights=None)
    gone = NO_TRIPLES
    if remove:
        gone = remove.in_ids_of(graph)
        found, given = among(graph, gone, *old.splits.values()).sum(), sum(remove.counts.values())
        require(len(gone) > 0, "the model lacks a name of every fact of --remove")
        if found < given:
            log.warning(f"the model lacks {given - found:,} of the {given:,} facts of --remove")
    for triples in new.values():
        require(not among(graph, gone, triples).any(), "a fact is in both --add and --remove")
        require(not _has(triples, forget).any(), "--add has a fact of an entity of --forget")

    gone_keys = graph.keys(gone)

    def is_lost(triples: Triples) -> np.ndarray:
        return _has(triples, forget) | np.isin(graph.keys(triples), gone_keys)

    splits = {n: joined(b[~is_lost(b)] for b in blocks_of(own)) for n, own in old.splits.items()}
    removed = joined(block[is_lost(block)] for block in blocks_of(old.splits["train"]))
    added = NO_TRIPLES
    for split in (split for split in SPLITS[::-1] if split in new):  # the held-out ones first
        triples = new[split][first_occurrences(graph, new[split])]
        held = [own for name, own in splits.items() if name != "train"] if split == "train" else []
        if count := among(graph, triples, *held).sum():
            log.info(f"{count:,} of the facts are held out, and stay so.")
        triples = triples[~among(graph, triples, *splits.values())]
        splits[split] = joined([*blocks_of(splits.get(split, NO_TRIPLES)), triples])
        added = triples if split == "train" else added
    require(len(splits["train"]) > 0, "no training triple would be left")
    graph = replace(graph, splits={name: splits[name] for name in SPLITS if name in splits})
    return Changes(with_ancestor(replace(graph, ancestors=None), old), added, removed)


def _require_in_order(add: Graph, old: Graph) -> None:
    """A file of a few rows does not show the order of its columns, but the model's names do."""
    unknown = add.relations.filter(places_of(add.relations, old.relations).is_null())
    odd = unknown.filter(places_of(unknown, old.entities).is_valid())
    swapped = places_of(add.entities, old.relations).null_count < len(add.entities)
    if swapped and 2 * len(odd) > len(add.relations) and not odd[0].as_py().isdecimal():
        raise UnclearColumns(
            f"--add has the entity {shown(odd[0].as_py())} for a relation: say which columns are "
            "head, relation and tail, as in --columns 1 3 2"
        )


def require_no_header(add: Graph, old: Graph) -> None:
    """Nor does such a file show whether its first row is a header."""
    first, rest = np.split(add.splits.get("train", NO_TRIPLES), [1])
    if not len(rest) or first[0, 1] in rest[:, 1] or _has(rest, first[0, ::2]).any():
        return
    ends, relation = add.entities.take(first[0, ::2]), add.relations.take(first[:, 1])
    require(
        places_of(ends, old.entities).null_count + places_of(relation, old.relations).null_count
        < 3,
        f"the first row of --add, with {shown(relation[0].as_py())} for its relation, has no name "
        "of the model or of another row: add --header if the file has one, or else --no_header",
    )


def _has(triples: Triples, entities: np.ndarray) -> np.ndarray:
    return np.isin(triples[:, 0], entities) | np.isin(triples[:, 2], entities)


def only_entities(graph: Graph, is_kept: np.ndarray) -> Graph:
    """Renumbered, with no trace of the others."""
    ids = np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)

    def renumbered(triples: Triples) -> Triples:
        blocks = (
            np.stack([ids[h], r, ids[t]], 1) for h, r, t in map(np.transpose, blocks_of(triples))
        )
        return joined(block[block.min(axis=1) >= 0] for block in blocks)

    names = ["entities", *(name for name in graph.descriptions if DESCRIPTIONS[name] == "entities")]
    ancestors = NO_TRIPLES if graph.ancestors is None else renumbered(graph.ancestors)
    return replace(
        graph,
        splits={name: renumbered(own) for name, own in graph.splits.items()},
        ancestors=ancestors if len(ancestors) else None,
        **{name: getattr(graph, name).filter(is_kept) for name in names},
    )
