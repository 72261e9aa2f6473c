"""What a table's columns hold: by common words, by public layouts, and by the counts of names."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Triples, blocks_of
from kgtrain.data.graph import Graph, Names, numbered, occurrences, places_of

SCOPE = "::"  # between a type and an id, as in Hetionet and DRKG
_WORDS = {
    "head": "h s head subject subj source src from start entity1 node1",
    "relation": "r p relation rel predicate pred property edge metaedge relationship type etype "
    "interaction edgerel",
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
_KGTK = "node1", "label", "node2"
_APOC = "_start", "_type", "_end", "_id", "_labels"
# The properties of a node that describe it, from the best on.
NODE_WORDS = {"label": ("name", "title", "label"), "text": ("description", "text")}
_NEO4J = {
    "head": re.compile(r"[^:]*:START_ID(?:\((.*)\))?", re.IGNORECASE),
    "relation": re.compile(r"[^:]*:TYPE"),
    "tail": re.compile(r"[^:]*:END_ID(?:\((.*)\))?", re.IGNORECASE),
}
_RARE = 0.01  # of rows. So a true triple is refused with at most this probability.
_ROWS_COMPARED = 100_000
_LEAST_ROWS, _LEAST_NAMES = 8, 5  # that show the order of the columns
_MANY = 20  # relations for each name of an end
_STRAY = 0.1  # of the relations may be named like an entity by chance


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
    """The same, if this is the header of PrimeKG, KGX, KGTK or Neo4j."""
    for names in (_PRIMEKG, _KGX, _KGTK, _APOC):
        if {*names} <= {*header}:
            return dict(zip(_WORDS, map(header.index, names), strict=False))
    places = {
        role: place
        for role, pattern in _NEO4J.items()
        for place, name in enumerate(header)
        if pattern.fullmatch(name)
    }
    return places if {"head", "tail"} <= places.keys() else {}


def is_kgtk(header: list[str]) -> bool:
    return {*_KGTK} <= {*header}


def node_places(header: list[str]) -> dict[str, int]:
    """By role, the columns that describe nodes, if this is the header of APOC's export."""
    if not {*_APOC} <= {*header}:
        return {}
    names = {"node": "_id", "node_type": "_labels"}
    names |= {f"node_{kind}_{k}": w for kind, own in NODE_WORDS.items() for k, w in enumerate(own)}
    return {role: header.index(name) for role, name in names.items() if name in header}


def is_numbered(fields: list[str]) -> bool:
    """As pandas writes the header of columns that have no names, after any index."""
    numbers = fields if fields[0] else fields[1:]
    return len(numbers) > 1 and numbers == [*map(str, range(len(numbers)))]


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
        is_shared = len(relations) > 1 and relations[relation] > copies
        if is_shared or all(graph.entities[end].as_py().isdecimal() for end in first[0, ::2]):
            continue
        is_alone = lone >= (3 if len(relations) > 1 else 2)
        is_rare = lone >= 2 and np.mean(lone_names(rest, copies) >= lone) < _RARE
        is_named = role_of(graph.relations[relation].as_py()) == "relation"
        if is_rare and len(rest) >= (10 if is_alone else 100):
            found[split] = True
        elif is_alone or is_named:
            found[split] = False
    return found


def with_lone_names(graph: Graph, rows: list[Triples]) -> list[int]:
    """Those of these rows, each (1, 3) or empty, whose three names are in no other."""
    if not rows:
        return []
    entities = occurrences(graph.splits.values(), (0, 2), len(graph.entities))
    relations = occurrences(graph.splits.values(), (1,), len(graph.relations))
    counts = ([*entities[row[:, ::2]].flat, *relations[row[:, 1]]] for row in rows)
    return [number for number, own in enumerate(counts) if own == [1, 1, 1]]


def likelier_order(graph: Graph, split: str) -> tuple[tuple[int, int, int], bool] | None:
    """The places of head, relation and tail, if the column of an end looks more like relations,
    and whether that is clear.

    It does if it has next to none of the other end's names, and either has far fewer names than
    both others, or those two share theirs. Ids overlap in any case, so only their number counts.
    """
    triples, names = graph.splits[split], (graph.entities, graph.relations, graph.entities)
    has = [np.zeros(len(own), bool) for own in names]
    for block in blocks_of(triples):
        for marks, ids in zip(has, block.T, strict=True):
            marks[ids] = True
    counts, are_ids = [int(marks.sum()) for marks in has], not _has_words(graph.relations)
    for end, order in {2: (0, 2, 1), 0: (1, 0, 2)}.items():
        if not are_ids and np.count_nonzero(has[0] & has[2]) > _STRAY * counts[end]:
            continue
        is_few = 2 * counts[end] <= min(counts[1], counts[2 - end])
        if not are_ids and counts[1] >= _LEAST_NAMES:
            shared = places_of(graph.relations, graph.entities).drop_null().to_numpy()
            if 2 * np.count_nonzero(has[2 - end][shared]) > counts[1]:
                return order, True
        if is_few and len(triples) >= max(_LEAST_ROWS, 4 * counts[end]):
            # A few attributes with fewer values, or the facts of one entity, are a graph too.
            return order, 2 * counts[1] >= counts[2 - end] or counts[1] >= _MANY * counts[end]
    return None


def _has_words(names: Names) -> bool:
    return bool(pc.utf8_is_decimal(names).false_count)


def are_commented_out(graph: Graph) -> bool | None:
    """Whether the rows whose heads begin with # look so. None if the names do not tell.

    They do not if such a name is a tail too, and do if each is another's with # before it.
    """
    is_marked = np.asarray(pc.starts_with(graph.entities, "#"))
    blocks = (block for triples in graph.splits.values() for block in blocks_of(triples))
    if any(is_marked[block[:, 2]].any() for block in blocks):
        return False
    marked = graph.entities.filter(is_marked)
    is_known = places_of(pc.ascii_ltrim(marked, "# "), graph.entities).is_valid()
    is_comment = pc.or_(is_known, pc.starts_with(marked, "# "))
    return True if len(marked) and not is_comment.false_count else None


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


def numbered_by_type(counts: Mapping[str, int], untyped: str) -> tuple[Names, Names | None]:
    """Names like TYPE::ID, and their types. A graph of the one type `untyped` has bare ids."""
    ids = pa.concat_arrays([*map(numbered, counts.values())])
    if [*counts] == [untyped]:
        return ids, None
    types = pa.array([*counts], ids.type).take(
        np.repeat(np.arange(len(counts)), [*counts.values()])
    )
    return pc.binary_join_element_wise(types, ids, pa.scalar(SCOPE, ids.type)), types
