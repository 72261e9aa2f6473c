"""A table for each split, to a graph, with the checks that take more than one row or one table."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from kgtrain.data import headers
from kgtrain.data.columns import Columns, choose_columns, is_header
from kgtrain.data.delimited import DelimitedText
from kgtrain.data.dgl_graphs import is_dgl_graph
from kgtrain.data.facts import read_facts
from kgtrain.data.formats import open_table
from kgtrain.data.frames import table_in_memory
from kgtrain.data.graph import Graph
from kgtrain.data.lines import shown
from kgtrain.data.reading import FILES, FOR_TEXT, Reading, Weights
from kgtrain.data.strays import (
    Doubt,
    doubt_first_rows,
    has_entities_for_relations,
    header_among_rows,
)
from kgtrain.data.tables import TRIPLE, Block, Table, place_in
from kgtrain.data.triples import encode_graph
from kgtrain.errors import KgtrainError, log
from kgtrain.sections import require


class SplitTables:
    """`main` is the split that is to be trained on, or ranked."""

    def __init__(self, reading: Reading, weights: Weights, main: str) -> None:
        self._reading, self._weights, self._main = reading, weights, main
        self._read: dict[str, tuple[Table, Columns]] = {}

    def graph(self, sources: Mapping[str, Any]) -> Graph:
        """A source is a path, or a table in memory."""
        names = {s: f"the {s} data" if len(sources) > 1 else "the data" for s in sources}
        graph = encode_graph({s: self._blocks(s, sources[s], names[s]) for s in sources})
        main, _ = self._read[self._main]
        require(len(graph.splits[self._main]) > 0, f"{main.name} holds no triples")
        if self._weights is not Weights.IGNORED:  # it is for a model, which refuses unknown names
            self._check_headers(graph)
            self._check_first_rows(graph)
            self._check_later_rows(graph)
            self._check_relations(graph)
        return graph

    def _blocks(self, split: str, source: Any, name: str) -> Iterator[Block]:
        """`name` is for a source that has none."""
        reading, weights = self._reading, self._weights
        if isinstance(source, str | os.PathLike):
            table = open_table(Path(source), reading, partial(is_header, reading))
        else:
            require(not is_dgl_graph(source), "a DGLGraph holds its splits itself, as masks")
            table = table_in_memory(name, source)
        if not (table.names or table.first_rows):
            part = " past --skip_rows" if reading.skip_rows else ""
            require(split != self._main, f"{table.name} is empty{part}, and holds no triples")
            return
        if split == self._main:
            self._note_idle(table)
        if weights is Weights.READ and split != "train":
            weights = Weights.IGNORED
        columns = choose_columns(table, reading, weights)
        for earlier in self._read.values():
            _check_alike(earlier, (table, columns))
        self._read[split] = table, columns
        yield from read_facts(table, columns, says_how=split == self._main)

    def _note_idle(self, table: Table) -> None:
        idle = {"header"} if table.names else set()
        if not isinstance(table, DelimitedText):
            has_text = table.is_text or self._reading.given().keys() & FILES
            idle |= {*FOR_TEXT} - ({"encoding"} if has_text else set())
        self._reading.note_idle(idle, f"{table.name}, which is not delimited text")

    def _check_headers(self, graph: Graph) -> None:
        """pandas, for one, takes the first triple of a file for the names of its columns."""
        for table, columns in self._read.values():
            places = columns.wanted.places
            names = {role: columns.header[places[role]] for role in places if columns.header}
            among = {"head": graph.entities, "relation": graph.relations, "tail": graph.entities}
            known = [r for r in TRIPLE if r in names and pc.index(among[r], names[r]).as_py() >= 0]
            if len(known) >= 2:
                log.warning(
                    f"the header of {table.name} looks like a triple, and is not used as one"
                )

    def _check_first_rows(self, graph: Graph) -> None:
        if self._reading.header is not None:
            return
        bare = {s: table for s, (table, columns) in self._read.items() if not columns.header}
        doubts = doubt_first_rows(graph, bare)
        for split, table in bare.items():
            number, fields = table.first_rows[0]
            if split in doubts:
                cause = "no other has its names"
            elif table.is_text and len(fields) > 2 and fields == [*map(str, range(len(fields)))]:
                cause = "pandas numbers columns so"
            else:
                continue
            text = (
                f"{place_in(table)} {number} may be a header, since {cause} ({_shown(fields)}): "
                "add --header if it is one, or --no_header if it is a triple"
            )
            require(doubts.get(split) is not Doubt.STRONG, text)
            log.warning(text)

    def _check_later_rows(self, graph: Graph) -> None:
        tables = [table for table, _ in self._read.values() if isinstance(table, DelimitedText)]
        if tables and self._reading.header is not False and (row := header_among_rows(graph)):
            text = (
                f"{' or '.join(table.name for table in tables)} has a row like a header "
                f"({_shown(row)}): give joined files one header, and one order of columns"
            )
            flag = "--header" if self._read[self._main][1].header else "--no_header"
            require(bool(self._reading.header), f"{text}; if it is a triple, add {flag}")
            log.warning(text)

    def _check_relations(self, graph: Graph) -> None:
        table, columns = self._read[self._main]
        is_told = self._reading.columns or "relation" in map(headers.role_of, columns.header)
        if not is_told and has_entities_for_relations(graph):
            log.warning(
                f"most relations of {table.name} are entities too: if its second column is an end "
                "of the edge, say so with --columns"
            )


def _shown(fields: list[str]) -> str:
    return ", ".join(shown(field, 30) for field in fields[:9])


def _check_alike(*both: tuple[Table, Columns]) -> None:
    (bare, ours), (named, theirs) = sorted(both, key=lambda each: bool(each[1].header))
    orders = [[each.wanted.places.get(role) for role in TRIPLE] for each in (ours, theirs)]
    if (orders[0][1] is None) != (orders[1][1] is None):
        raise KgtrainError(f"only one of {bare.name} and {named.name} has a column of relations")
    if theirs.header and not ours.header and orders[0] != orders[1]:
        raise KgtrainError(
            f"the header of {named.name} changes the order of the columns, and {bare.name} has "
            "none: give every file a header"
        )
