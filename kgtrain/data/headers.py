"""Header detection: by common words, by the layouts of public graphs, and by names' counts."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from kgtrain.core.arrays import Triples, blocks_of
from kgtrain.data.graph import Graph, occurrences

SCOPE = "::"  # between a type and an id, as in Hetionet and DRKG
_WORDS = {
    "head": "h s head subject subj source src from start entity1 node1",
    "relation": "r p relation rel predicate pred property edge metaedge relationship type etype "
    "interaction",
    "tail": "t o tail object obj target dst destination to end entity2 node2",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
# Finds every name that has a role, here or for Neo4j, and few others.
_LIKE_A_COLUMN = (
    rf"(?i)(^|::)[\W_]*({'|'.join(_ROLES)})([\W_]*(node|entity|id|name|type|label|\d))*[\W_]*$"
    "|:(START|END)_ID"
)
# The columns that mark a layout. Head, relation and tail come first.
_PRIMEKG = "x_id", "relation", "y_id", "x_type", "x_name", "y_type", "y_name"
_KGX = "subject", "predicate", "object", "id"
_NEO4J = {
    "head": re.compile(r"[^:]*:START_ID(?:\((.*)\))?", re.IGNORECASE),
    "relation": re.compile(r"[^:]*:TYPE"),
    "tail": re.compile(r"[^:]*:END_ID(?:\((.*)\))?", re.IGNORECASE),
}
_RARE = 0.01  # of rows. So a true triple is refused with at most this probability.
_ROWS_COMPARED = 100_000


def role_of(name: str) -> str | None:
    """Head, relation or tail, if a column of this name holds one as a rule."""
    word = re.sub(r'[ _"?#:-]', "", name.lower())
    return _ROLES.get(word) or _ROLES.get(re.sub("(node|entity)?(id|name|type|label)?$", "", word))


def is_no_name(name: str) -> bool:
    """Whether a column of this name numbers or weights the rows, as a rule."""
    return bool(re.fullmatch(r"|index|unnamed: \d+|(.*[ _])?(weight|score)", name.lower()))


def by_words(header: list[str]) -> dict[str, int]:
    """The places of head, any relation, and tail, if one column each is named so."""
    roles = [*map(role_of, header)]
    if roles.count("head") == roles.count("tail") == 1 >= roles.count("relation"):
        return {role: roles.index(role) for role in _WORDS if role in roles}
    return {}


def by_layout(header: list[str]) -> dict[str, int]:
    """The same, if this is the header of PrimeKG, KGX or Neo4j."""
    for names in (_PRIMEKG, _KGX):
        if {*names} <= {*header}:
            return dict(zip(_WORDS, map(header.index, names), strict=False))
    places = {
        role: place
        for role, pattern in _NEO4J.items()
        for place, name in enumerate(header)
        if pattern.fullmatch(name)
    }
    return places if {"head", "tail"} <= places.keys() else {}


class EndLayout(NamedTuple):
    """What a public layout says of the entities in one of its columns."""

    type_place: int | None = None
    label_place: int | None = None
    type: str = ""  # of them all
    is_scoped: bool = False


def end_layout(header: list[str], place: int) -> EndLayout:
    name = header[place] if header else ""
    if {*header} >= {*_PRIMEKG} and name[:2] in ("x_", "y_"):
        types, labels = (header.index(name[:2] + kind) for kind in ("type", "name"))
        return EndLayout(types, labels, is_scoped=name[2:] != "index")
    found = _NEO4J["head"].fullmatch(name) or _NEO4J["tail"].fullmatch(name)
    return EndLayout(type=found[1], is_scoped=True) if found and found[1] else EndLayout()


def undeclared_headers(graph: Graph, splits: Collection[str]) -> dict[str, bool]:
    """Those of the splits whose first row may be a header, and whether that is very likely.

    Joined files have a header several times.
    """
    if not splits:
        return {}
    entities = occurrences(graph.splits.values(), (0, 2), len(graph.entities))
    relations = occurrences(graph.splits.values(), (1,), len(graph.relations))

    def lone_names(triples: Triples, most: int) -> np.ndarray:
        """How many of each triple's names are in no more rows than `most`."""
        ends = triples[:, ::2]
        times = most * (1 + (ends[:, :1] == ends[:, 1:]))
        return (entities[ends] <= times).sum(1) + (relations[triples[:, 1]] <= most)

    found = {}
    for split in splits:
        first, rest = np.split(graph.splits[split][:_ROWS_COMPARED], [1])
        if not len(rest := rest[(rest != first).any(axis=1)]):
            continue
        copies = int((_with_heads(graph, first[:, 0]) == first).all(axis=1).sum())
        lone, relation = lone_names(first, copies)[0], first[0, 1]
        is_alone = lone >= (3 if len(relations) > 1 else 2)
        is_rare = lone >= 2 and np.mean(lone_names(rest, copies) >= lone) < _RARE
        is_named = role_of(graph.relations[relation].as_py()) == "relation"
        if is_rare and len(rest) >= (10 if is_alone else 100):
            found[split] = True
        elif is_alone or (is_named and relations[relation] <= copies):
            found[split] = False
    return found


def header_among_rows(graph: Graph) -> list[str] | None:
    """The names of a triple that is a header in known words, and whose head has no other."""
    ids = np.flatnonzero(np.asarray(pc.match_substring_regex(graph.entities, _LIKE_A_COLUMN)))
    if len(ids) < 2:
        return None
    triples = np.unique(_with_heads(graph, ids), axis=0)
    _, firsts, counts = np.unique(triples[:, 0], return_index=True, return_counts=True)
    for head, relation, tail in triples[firsts[counts == 1]].tolist():
        ends = [graph.entities[end].as_py().split(SCOPE, 1)[-1] for end in (head, tail)]
        names = [ends[0], graph.relations[relation].as_py(), ends[1]]
        row = names if len(graph.relations) > 1 else ends
        if len(by_words(row)) == len(row) or by_layout(row):
            return row
    return None


def _with_heads(graph: Graph, heads: np.ndarray) -> Triples:
    blocks = (block for triples in graph.splits.values() for block in blocks_of(triples))
    return np.concatenate([block[np.isin(block[:, 0], heads)] for block in blocks])
