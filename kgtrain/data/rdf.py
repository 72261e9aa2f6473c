"""RDF in any of its syntaxes, as a table of statements. pyoxigraph parses it."""

import io
import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

import numpy as np
import pyarrow as pa

from kgtrain.config.reading import Reading
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.annotations import STATEMENT
from kgtrain.data.tables import ROWS_AT_ONCE, RowBlock, Table, Wanted
from kgtrain.data.text_files import ENCODING_REMEDY, read_text

_ONE_A_LINE = "nt", "nq"
# Quads are triples too, and TriG has all of Turtle.
_SYNTAXES = {"nt": "nq", "ttl": "trig"}


class Statements(Table):
    """Those of all its graphs. Each block has the columns of a `STATEMENT` too."""

    uses = "encoding", "keep_literals"

    def __init__(self, path: Path, kind: str, reading: Reading, scope: str) -> None:
        super().__init__(str(path), ["subject", "predicate", "object"], "statement")
        self._path, self._kind, self._reading, self._scope = path, kind, reading, scope
        self._blank_nodes: dict[str, int] = {}

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        import pyoxigraph as rdf

        text = read_text(self._path, self._reading.encoding, ENCODING_REMEDY)
        file = io.BufferedReader(_Bytes(self._checked(text) if self._kind == "rdf" else text))
        syntax = rdf.RdfFormat.from_extension(_SYNTAXES.get(self._kind, self._kind))
        quads = rdf.parse(file, syntax, lenient=True)  # which takes relative IRIs as they are
        for first in count(1, ROWS_AT_ONCE):
            try:
                terms = self._columns(islice(quads, ROWS_AT_ONCE))
            except (SyntaxError, MemoryError, expat.ExpatError) as error:
                reason = getattr(error, "msg", error)
                if "remote context" in str(reason):
                    reason = (
                        "its @context is an address, which is not fetched: paste the context in"
                    )
                raise KgtrainError(f"cannot read {self.name} as RDF: {reason}") from error
            if not len(terms[0]):
                return
            columns = {role: terms[place] for role, place in wanted.places.items()}
            numbers = np.arange(first, first + len(terms[0]))
            yield RowBlock(self.place, numbers, columns | dict(zip(STATEMENT, terms, strict=True)))

    def _columns(self, quads: Iterator[Any]) -> list[pa.Array]:
        from pyoxigraph import BlankNode, Literal, NamedNode

        columns: list[list[str | None]] = [[], [], [], []]
        subjects, predicates, objects, languages = (each.append for each in columns)
        for quad in quads:
            subject, term, language = quad.subject, quad.object, None
            subjects(subject.value if type(subject) is NamedNode else self._blank(subject))
            predicates(quad.predicate.value)
            if (kind := type(term)) is NamedNode:
                objects(term.value)
            elif kind is BlankNode:
                objects(self._blank(term))
            elif self._reading.keep_literals:
                objects(str(term))
            else:  # a quoted triple is no entity either
                objects(term.value if kind is Literal else "")
                language = (kind is Literal and term.language) or ""
            languages(language)
        return [pa.array(each, pa.string()) for each in columns]

    def _blank(self, node: Any) -> str:
        """Files of lines are often cut from one, and so share their blank nodes. In other syntaxes
        a blank node is its file's own, and one with no name gets a random one from the parser.
        """
        if self._kind in _ONE_A_LINE:
            return str(node)
        return f"_:{self._scope}b{self._blank_nodes.setdefault(str(node), len(self._blank_nodes))}"

    def _checked(self, text: Iterator[str]) -> Iterator[str]:
        """pyoxigraph takes XML that is cut short, and lets its entities multiply without limit."""

        def declared(name: str, _: bool, value: str | None, *__: object) -> None:
            require(
                (value or "").count("&") < 2,
                f"{self.name}: the XML entity {name!r} is made of several others; write it out",
            )

        parser = expat.ParserCreate()
        parser.EntityDeclHandler = declared
        for block in text:
            parser.Parse(block)
            yield re.sub(r"^(<\?xml[^>]*?)\s+encoding\s*=\s*\S[\w.-]*\S", r"\1", block)  # now UTF-8
        parser.Parse("", True)


class _Bytes(io.RawIOBase):
    """Blocks of text as a file in UTF-8."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._rest = filter(None, blocks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (size := self._rest.readinto(buffer)):
            self._rest = io.BytesIO(next(self._blocks, "").encode())
        return size or self._rest.readinto(buffer)
