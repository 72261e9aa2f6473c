"""What the names of columns mean: in common words, and in the layouts of public graphs."""

import re
from typing import NamedTuple

SCOPE = "::"  # between a type and an id, as in Hetionet and DRKG
_WORDS = {
    "head": "h s head subject subj source src from start entity1 node1",
    "relation": "r p relation rel predicate pred property edge metaedge relationship type etype "
    "interaction",
    "tail": "t o tail object obj target dst destination to end entity2 node2",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
# Finds every name that has a role, here or for Neo4j, and few others.
LIKE_A_COLUMN = (
    rf"(?i)(^|::)[\W_]*({'|'.join(_ROLES)})([\W_]*(node|entity|id|name|type|label|\d))*[\W_]*$"
    "|:(START|END)_ID"
)
_PRIMEKG = {"relation", "x_id", "x_type", "x_name", "y_id", "y_type", "y_name"}
_KGX = {"id", "subject", "predicate", "object"}
_NEO4J = {
    "head": re.compile(r"[^:]*:START_ID(?:\((.*)\))?", re.IGNORECASE),
    "relation": re.compile(r"[^:]*:TYPE"),
    "tail": re.compile(r"[^:]*:END_ID(?:\((.*)\))?", re.IGNORECASE),
}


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
    for marks, names in [
        (_PRIMEKG, ("x_id", "relation", "y_id")),
        (_KGX, ("subject", "predicate", "object")),
    ]:
        if marks <= {*header}:
            return dict(zip(_WORDS, map(header.index, names), strict=True))
    places = {
        role: place
        for role, pattern in _NEO4J.items()
        for place, name in enumerate(header)
        if pattern.fullmatch(name)
    }
    return places if {"head", "tail"} <= places.keys() else {}


class Beside(NamedTuple):
    """What a public layout says of the entities in one of its columns."""

    type_place: int | None = None
    label_place: int | None = None
    type: str = ""  # of them all
    is_scoped: bool = False


def beside(header: list[str], place: int) -> Beside:
    name = header[place] if header else ""
    if {*header} >= _PRIMEKG and name[:2] in ("x_", "y_"):
        types, labels = (header.index(name[:2] + kind) for kind in ("type", "name"))
        return Beside(types, labels, is_scoped=name[2:] != "index")
    found = _NEO4J["head"].fullmatch(name) or _NEO4J["tail"].fullmatch(name)
    return Beside(type=found[1], is_scoped=True) if found and found[1] else Beside()
