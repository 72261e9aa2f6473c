"""N-Triples. An IRI's name lacks its angle brackets; a blank node or a literal stays as typed."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.delimited import ENCODING_REMEDY
from kgtrain.data.lines import Lines, may_hold, read_lines
from kgtrain.data.tables import TRIPLE, Block, Row, Wanted, place_in
from kgtrain.errors import log

_IRI = r'<[^<>\s"]+>'
_NODE = rf'{_IRI}|_:[^\s<"]*[^\s<".]'
_LITERAL = rf'"(?:[^"\\]|\\.)*"(?:@[a-zA-Z0-9-]+|\^\^{_IRI})?'
_STATEMENT = (
    rf"^\s*(?P<head>{_NODE})\s*(?P<relation>{_IRI})\s*(?P<tail>{_NODE}|{_LITERAL})\s*\.\s*(?:#.*)?$"
)
_USUAL = rf"^(?:{_NODE}) {_IRI} (?:{_NODE}|{_LITERAL}) \.$"  # which is far faster to split
_ESCAPE = re.compile(
    r"\\(?:u|U0000)(?![dD][89a-fA-F])([0-9a-fA-F]{4})|\\U00((?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4})"
)


class NTriples:
    """A `Table`."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name, self.is_text = str(path), True
        self.names: list[str] | None = ["subject", "predicate", "object"]
        self.first_rows: list[Row] = []
        self._lines = read_lines(path, encoding, ENCODING_REMEDY)

    def read(self, wanted: Wanted) -> Iterator[Block]:
        literals = 0
        for lines in self._lines:
            lines = lines.where(pc.invert(pc.match_substring_regex(lines.text, r"^\s*#")))
            terms = _terms(lines)
            literals += pc.starts_with(terms[2], '"').true_count
            columns = {role: _names(terms[place]) for role, place in wanted.places.items()}
            yield Block(place_in(self), lines.numbers, columns)
        if literals:
            log.warning(f"{self.name}: {literals:,} objects are literals, which count as entities")


def _terms(lines: Lines) -> list[pa.Array]:
    if not pc.match_substring_regex(lines.text, _USUAL).false_count:
        parts = pc.split_pattern(pc.ascii_rtrim(lines.text, ". "), " ", max_splits=2)
        return [pc.list_element(parts, place) for place in range(3)]
    found = pc.extract_regex(lines.text, _STATEMENT)
    lines.refuse(found.is_null(), "not an N-Triples statement, such as `<a> <b> <c> .`")
    return [found.field(role) for role in TRIPLE]


def _names(terms: pa.Array) -> pa.Array:
    iris = pc.ascii_trim(terms, "<>")
    if may_hold(iris, "\\"):
        plain = (_ESCAPE.sub(lambda m: chr(int(m[1] or m[2], 16)), i) for i in iris.to_pylist())
        iris = pa.array(plain, pa.string())
    return pc.if_else(pc.starts_with(terms, "<"), iris, terms)
