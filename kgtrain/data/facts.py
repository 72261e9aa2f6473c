"""The rows of a table that state facts, under the names that their entities go by."""

from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.columns import Columns
from kgtrain.data.lines import may_hold, shown
from kgtrain.data.quoting import QUOTE_REMEDY
from kgtrain.data.tables import ENDS, TRIPLE, Block, Table
from kgtrain.errors import log

SCOPE = "::"  # between a type and an id, as in Hetionet and DRKG
_TRUE, _FALSE = ["true", "t", "yes", "1"], ["false", "f", "no", "0", "", "na"]


def read_facts(table: Table, columns: Columns, says_how: bool) -> Iterator[Block]:
    repeats = negated = 0
    for rows in table.read(columns.wanted):
        data = rows if table.names else _without_header(rows, columns)
        block = _affirmed(data)
        repeats, negated = repeats + len(rows) - len(data), negated + len(data) - len(block)
        _check_names(table, block)
        block = block.changed(**{r: pa.repeat(v, len(block)) for r, v in columns.constants.items()})
        for end in ENDS if columns.is_scoped else ():
            names, types = block.columns[end], block.columns[f"{end}_type"]
            scoped = pc.binary_join_element_wise(types, names, SCOPE)
            block = block.changed(**{end: pc.if_else(pc.equal(types, ""), names, scoped)})
        if len(block):
            if says_how:
                says_how = False
                _say_how(columns, block)
            yield block
    if repeats:
        log.warning(f"{table.name}: {repeats:,} rows repeat the header, and are passed over")
    if negated:
        log.warning(f"{table.name}: {negated:,} rows are negated, so no facts, and are passed over")


def _without_header(block: Block, columns: Columns) -> Block:
    """Files that were joined have it again."""
    if not columns.header:
        return block
    places = columns.wanted.places.items()
    is_same = (pc.equal(block.columns[role], columns.header[place]) for role, place in places)
    return block.without(reduce(pc.and_, is_same))


def _affirmed(block: Block) -> Block:
    if "negated" not in block.columns:
        return block
    words = pc.utf8_lower(block.columns["negated"])
    block.refuse(
        pc.invert(pc.is_in(words, pa.array(_TRUE + _FALSE))),
        "whether it is negated must be true, false or empty (or add --negated_column '')",
    )
    return block.without(pc.is_in(words, pa.array(_TRUE)))


def _check_names(table: Table, block: Block) -> None:
    is_text = table.is_text
    empty = "" if is_text else " (pandas takes NA and null for that, unless keep_default_na=False)"
    for role in TRIPLE:
        if (column := block.columns.get(role)) is not None:
            block.refuse(pc.equal(pc.binary_length(column), 0), f"the {role} is empty{empty}")
            if any(may_hold(column, mark) for mark in "\n\r\0"):
                block.refuse(
                    pc.match_substring_regex(column, r"[\n\r\x00]"),
                    "a name holds a line break or a NUL" + f" ({QUOTE_REMEDY})" * is_text,
                )


def _say_how(columns: Columns, block: Block) -> None:
    """A misread file shows in its first triple."""

    def source(role: str) -> str:
        if (place := columns.wanted.places.get(role)) is None:
            return "no column"
        return f"column {shown(columns.header[place], 30) if columns.header else place + 1}"

    parts = (f"{r} {shown(block.columns[r][0].as_py(), 50)} ({source(r)})" for r in TRIPLE)
    log.info(f"{block.place} {block.numbers[0]} is read as {', '.join(parts)}.")
