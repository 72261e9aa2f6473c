"""A table for each split, to a graph, with the checks that take more than one row or one table."""

import os
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import FILES, FOR_TEXT, Reading, Weights
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data import headers
from kgtrain.data.columns import Columns, choose_columns, is_header
from kgtrain.data.delimited import QUOTE_REMEDY, DelimitedText
from kgtrain.data.formats import open_table, table_in_memory
from kgtrain.data.graph import Graph, places_of
from kgtrain.data.headers import SCOPE
from kgtrain.data.strings import are_empty, may_hold
from kgtrain.data.tables import ENDS, TRIPLE, RowBlock, Table, shown
from kgtrain.data.triples import encode_graph

_TRUE, _FALSE = ["true", "t", "yes", "1"], ["false", "f", "no", "0", "", "na"]
_FEW_RELATIONS = 5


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

    def _blocks(self, split: str, source: Any, name: str) -> Iterator[RowBlock]:
        """`name` is for a source that has none."""
        reading, weights = self._reading, self._weights
        if isinstance(source, str | os.PathLike):
            table = open_table(Path(source), reading, partial(is_header, reading))
        else:
            table = table_in_memory(name, source)
        if not (table.names or table.first_rows):
            part = " past --skip_rows" if reading.skip_rows else ""
            require(split != self._main, f"{table.name} is empty{part}, and holds no triples")
            return
        if split == self._main:
            self._warn_of_unused_flags(table)
        if weights is Weights.READ and split != "train":
            weights = Weights.IGNORED
        columns = choose_columns(table, reading, weights)
        for earlier in self._read.values():
            _check_alike(earlier, (table, columns))
        self._read[split] = table, columns
        yield from _read_facts(table, columns, logs_first=split == self._main)

    def _warn_of_unused_flags(self, table: Table) -> None:
        unused = {"header"} if table.names else set()
        if not isinstance(table, DelimitedText):
            has_text = table.is_text or self._reading.given().keys() & FILES
            unused |= {*FOR_TEXT} - ({"encoding"} if has_text else set())
        self._reading.note_unused(unused, f"{table.name}, which is not delimited text")

    def _check_headers(self, graph: Graph) -> None:
        """pandas, for one, takes the first triple of a file for the names of its columns."""
        among = {"head": graph.entities, "relation": graph.relations, "tail": graph.entities}
        for table, columns in self._read.values():
            places = columns.wanted.places
            names = {role: columns.header[places[role]] for role in places if columns.header}
            known = [r for r in TRIPLE if r in names and pc.index(among[r], names[r]).as_py() >= 0]
            if len(known) >= 2:
                log.warning(
                    f"the header of {table.name} looks like a triple, and is not used as one"
                )

    def _check_first_rows(self, graph: Graph) -> None:
        if self._reading.header is not None:
            return
        bare = {s: table for s, (table, columns) in self._read.items() if not columns.header}
        is_likely = headers.undeclared_headers(graph, bare)
        for split, table in bare.items():
            number, fields = table.first_rows[0]
            if split in is_likely:
                cause = "no other has its names"
            elif table.is_text and len(fields) > 2 and fields == [*map(str, range(len(fields)))]:
                cause = "pandas numbers columns so"
            else:
                continue
            text = (
                f"{table.place} {number} may be a header, since {cause} ({_shown(fields)}): "
                "add --header if it is one, or --no_header if it is a triple"
            )
            require(not is_likely.get(split), text)
            log.warning(text)

    def _check_later_rows(self, graph: Graph) -> None:
        tables = [table for table, _ in self._read.values() if isinstance(table, DelimitedText)]
        may_have_one = tables and self._reading.header is not False
        if may_have_one and (row := headers.header_among_rows(graph)):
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
        if not is_told and _has_entities_for_relations(graph):
            log.warning(
                f"most relations of {table.name} are entities too: if its second column is an end "
                "of the edge, say so with --columns"
            )


def _read_facts(table: Table, columns: Columns, logs_first: bool) -> Iterator[RowBlock]:
    repeats = negated = 0
    for rows in table.read(columns.wanted):
        data = _without_header(rows, columns) if columns.header and not table.names else rows
        block = _affirmed(data)
        repeats, negated = repeats + len(rows) - len(data), negated + len(data) - len(block)
        _check_names(table, block)
        block = block.changed(**{r: pa.repeat(v, len(block)) for r, v in columns.constants.items()})
        for end in ENDS if columns.is_scoped else ():
            names, types = block.columns[end], block.columns[f"{end}_type"]
            scoped = pc.binary_join_element_wise(types, names, SCOPE)
            block = block.changed(**{end: pc.if_else(pc.equal(types, ""), names, scoped)})
        if len(block):
            if logs_first:
                logs_first = False
                _log_first_triple(columns, block)
            yield block
    if repeats:
        log.warning(f"{table.name}: {repeats:,} rows repeat the header, and are passed over")
    if negated:
        log.warning(f"{table.name}: {negated:,} rows are negated, so no facts, and are passed over")


def _without_header(block: RowBlock, columns: Columns) -> RowBlock:
    """Files that were joined have it again."""
    places = columns.wanted.places.items()
    is_same = (pc.equal(block.columns[role], columns.header[place]) for role, place in places)
    return block.without(reduce(pc.and_, is_same))


def _affirmed(block: RowBlock) -> RowBlock:
    if "negated" not in block.columns:
        return block
    words = pc.utf8_lower(block.columns["negated"])
    block.refuse(
        pc.invert(pc.is_in(words, pa.array(_TRUE + _FALSE))),
        "whether it is negated must be true, false or empty (or add --negated_column '')",
    )
    return block.without(pc.is_in(words, pa.array(_TRUE)))


def _check_names(table: Table, block: RowBlock) -> None:
    is_text = table.is_text
    empty = "" if is_text else " (pandas takes NA and null for that, unless keep_default_na=False)"
    for role in TRIPLE:
        if (column := block.columns.get(role)) is not None:
            block.refuse(are_empty(column), f"the {role} is empty{empty}")
            if may_hold(column, "\n\r\0"):
                block.refuse(
                    pc.match_substring_regex(column, r"[\n\r\x00]"),
                    "a name holds a line break or a NUL" + f" ({QUOTE_REMEDY})" * is_text,
                )


def _log_first_triple(columns: Columns, block: RowBlock) -> None:
    """A misread file shows in its first triple."""

    def source(role: str) -> str:
        if (place := columns.wanted.places.get(role)) is None:
            return "no column"
        return f"column {shown(columns.header[place], 30) if columns.header else place + 1}"

    parts = (f"{r} {shown(block.columns[r][0].as_py(), 50)} ({source(r)})" for r in TRIPLE)
    log.info(f"{block.place} {block.numbers[0]} is read as {', '.join(parts)}.")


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


def _has_entities_for_relations(graph: Graph) -> bool:
    """As an edge list with a third column has. Ids overlap anyway, so they must be as many."""
    relations, entities = graph.relations, graph.entities
    are_ids = not pc.utf8_is_decimal(relations).false_count
    if len(relations) < _FEW_RELATIONS or (are_ids and 2 * len(relations) < len(entities)):
        return False
    return 2 * places_of(relations, entities).null_count < len(relations)


def _shown(fields: list[str]) -> str:
    return ", ".join(shown(field, 30) for field in fields[:9])
