"""Rows that describe a name rather than link two: literals, and the rows of nodes."""

import re
from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.strings import are_empty
from kgtrain.data.tables import RowBlock

# The further columns of a block that may have literals. The last is null for any other object.
STATEMENT = "subject", "predicate", "object", "language"
_SCHEMA = "http://schema.org/", "https://schema.org/"
_DUBLIN_CORE = "http://purl.org/dc/terms/", "http://purl.org/dc/elements/1.1/"
_RDFS, _SKOS = "http://www.w3.org/2000/01/rdf-schema#", "http://www.w3.org/2004/02/skos/core#"
# The predicates whose literals are kept, from the best on. KGTK's have no namespace.
_PREDICATES = {
    "label": [
        *(f"{_RDFS}label", f"{_SKOS}prefLabel", "label", "http://xmlns.com/foaf/0.1/name"),
        *(f"{each}name" for each in _SCHEMA),
        *(f"{each}title" for each in _DUBLIN_CORE),
    ],
    "text": [
        *(f"{each}description" for each in (*_SCHEMA, *_DUBLIN_CORE, "")),
        *(f"{_SKOS}definition", "http://purl.obolibrary.org/obo/IAO_0000115", f"{_RDFS}comment"),
    ],
}
_KINDS = {own: (kind, k) for kind, each in _PREDICATES.items() for k, own in enumerate(each)}
_KGTK_STRING = re.compile(r"""(["'])(.*)\1(?:@([\w-]+))?""")
_KGTK_NUMBER = r"^[-+]?\.?\d"
_KGTK_OTHER = r"""^(["'^@]|(True|False)$)"""


class Annotations:
    """Each name keeps one value of each kind: the first in English or in no language, if any."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
        self.described = self.left_out = 0  # rows

    def facts(self, block: RowBlock) -> RowBlock:
        """Its other rows."""
        if "node" in block.columns:
            return self._without_nodes(block)
        if (languages := block.columns.get("language")) is None:
            return block
        is_literal = languages.is_valid()
        is_kept = pc.and_(is_literal, pc.is_in(block.columns["predicate"], pa.array([*_KINDS])))
        kept = (block.columns[role].filter(is_kept).to_pylist() for role in STATEMENT)
        for name, predicate, value, language in zip(*kept, strict=True):
            kind, rank = _KINDS[predicate]
            is_foreign = language.partition("-")[0] not in ("", "en")
            self._add(kind, name, value, rank + len(_KINDS) * is_foreign)
        self.described += is_kept.true_count
        self.left_out += is_literal.true_count - is_kept.true_count
        return block.only(*block.columns.keys() - {*STATEMENT}).without(is_literal)

    def _without_nodes(self, block: RowBlock) -> RowBlock:
        roles = sorted(role for role in block.columns if role.startswith("node_"))
        is_node = ~are_empty(block.columns["node"]) & are_empty(block.columns["head"])
        names = block.columns["node"].filter(is_node).to_pylist()
        for rank, role in enumerate(roles):
            kind, values = role.split("_")[1], block.columns[role].filter(is_node).to_pylist()
            for name, value in zip(names, values, strict=True):
                self._add(kind, name, value.lstrip(":") if kind == "type" else value, rank)
        self.described += len(names)
        return block.only(*block.columns.keys() - {"node", *roles}).without(is_node)

    def _add(self, kind: str, name: str, value: str, rank: int) -> None:
        found = self._found[kind]
        if value.strip() and (name not in found or rank < found[name][0]):
            found[name] = rank, " ".join(value.split())

    def lists(self) -> Iterator[tuple[str, pa.Array, pa.Array]]:
        """Each kind that there is, such as label, with the names and their values."""
        for kind, found in self._found.items():
            if found:
                values = [value for _, value in found.values()]
                yield kind, pa.array(found, pa.large_string()), pa.array(values, pa.large_string())


def with_kgtk_literals(block: RowBlock) -> RowBlock:
    """As RDF has them. A number is a literal, unless the graph's nodes are numbered."""
    heads, tails = block.columns["head"], block.columns["tail"]
    has = pc.match_substring_regex
    is_number = pc.and_not(has(tails, _KGTK_NUMBER), has(heads, _KGTK_NUMBER))
    is_literal = pc.or_(is_number, has(tails, _KGTK_OTHER))
    strings = [_KGTK_STRING.fullmatch(each) for each in tails.filter(is_literal).to_pylist()]
    values = [re.sub(r"\\(.)", _unescaped, each[2]) if each else "" for each in strings]
    languages = [(each and each[3]) or "" for each in strings]
    none = pa.nulls(len(block), pa.string())
    return block.changed(
        subject=heads,
        predicate=block.columns.get("relation", pa.repeat("", len(block))),
        object=pc.replace_with_mask(tails, is_literal, pa.array(values, tails.type)),
        language=pc.replace_with_mask(none, is_literal, pa.array(languages, pa.string())),
    )


def _unescaped(escape: re.Match[str]) -> str:
    return " " if escape[1] in "nrt" else escape[1]
