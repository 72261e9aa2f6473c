"""Misreadings that show only in the whole graph, such as a header whose names no other row has."""

from collections.abc import Collection
from enum import Enum, auto

import numpy as np
import pyarrow.compute as pc

from kgtrain.arrays import Triples
from kgtrain.blocks import blocks_of
from kgtrain.data import headers
from kgtrain.data.facts import SCOPE
from kgtrain.data.graph import Graph, places_of

_RARE = 0.01  # of rows. So a true triple is stopped with at most this chance.
_ROWS_COMPARED = 100_000
_FEW_RELATIONS = 5


class Doubt(Enum):
    SOME = auto()
    STRONG = auto()


def doubt_first_rows(graph: Graph, splits: Collection[str]) -> dict[str, Doubt]:
    """Those of the splits whose first row may be a header. Joined files have it several times."""
    if not splits:
        return {}
    entities = np.zeros(len(graph.entities), np.int64)
    relations = np.zeros(len(graph.relations), np.int64)
    for triples in graph.splits.values():
        for block in blocks_of(triples):
            np.add.at(entities, block[:, ::2].ravel(), 1)
            np.add.at(relations, block[:, 1], 1)

    def lone_names(triples: Triples, most: int) -> np.ndarray:
        """How many of each triple's names are in no more rows than `most`."""
        ends = triples[:, ::2]
        times = most * (1 + (ends[:, :1] == ends[:, 1:]))
        return (entities[ends] <= times).sum(1) + (relations[triples[:, 1]] <= most)

    doubts = {}
    for split in splits:
        first, rest = np.split(graph.splits[split][:_ROWS_COMPARED], [1])
        if not len(rest := rest[(rest != first).any(axis=1)]):
            continue
        copies = int((_with_heads(graph, first[:, 0]) == first).all(axis=1).sum())
        lone, relation = lone_names(first, copies)[0], first[0, 1]
        is_alone = lone >= (3 if len(relations) > 1 else 2)
        is_rare = lone >= 2 and np.mean(lone_names(rest, copies) >= lone) < _RARE
        is_named = headers.role_of(graph.relations[relation].as_py()) == "relation"
        if is_rare and len(rest) >= (10 if is_alone else 100):
            doubts[split] = Doubt.STRONG
        elif is_alone or (is_named and relations[relation] <= copies):
            doubts[split] = Doubt.SOME
    return doubts


def _with_heads(graph: Graph, heads: np.ndarray) -> Triples:
    blocks = (block for triples in graph.splits.values() for block in blocks_of(triples))
    return np.concatenate([block[np.isin(block[:, 0], heads)] for block in blocks])


def header_among_rows(graph: Graph) -> list[str] | None:
    """The names of a triple that is a header in known words, and whose head has no other."""
    ids = np.flatnonzero(
        np.asarray(pc.match_substring_regex(graph.entities, headers.LIKE_A_COLUMN))
    )
    if len(ids) < 2:
        return None
    triples = np.unique(_with_heads(graph, ids), axis=0)
    _, firsts, counts = np.unique(triples[:, 0], return_index=True, return_counts=True)
    for head, relation, tail in triples[firsts[counts == 1]].tolist():
        ends = [graph.entities[end].as_py().split(SCOPE, 1)[-1] for end in (head, tail)]
        names = [ends[0], graph.relations[relation].as_py(), ends[1]]
        row = names if len(graph.relations) > 1 else ends
        if len(headers.by_words(row)) == len(row) or headers.by_layout(row):
            return row
    return None


def has_entities_for_relations(graph: Graph) -> bool:
    """As an edge list with a third column has. Ids overlap anyway, so they must be as many."""
    relations, entities = graph.relations, graph.entities
    are_ids = not pc.utf8_is_decimal(relations).false_count
    if len(relations) < _FEW_RELATIONS or (are_ids and 2 * len(relations) < len(entities)):
        return False
    return 2 * places_of(relations, entities).null_count < len(relations)
