"""A file or an object as a table: Parquet, data frames, arrays, lists of rows and N-Triples."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import Reading
from kgtrain.core.errors import KgtrainError, log
from kgtrain.data.delimited import ENCODING_REMEDY, DelimitedText, IsHeader
from kgtrain.data.strings import may_hold
from kgtrain.data.tables import (
    FIRST_ROWS,
    TRIPLE,
    Lines,
    NumberedRow,
    Ragged,
    RowBlock,
    Table,
    Wanted,
    ahead,
    read_lines,
)

_ROWS_AT_ONCE = 1 << 16
# The columns at some places, in blocks of rows. A column is whatever `pa.array` takes.
Slices = Callable[[Sequence[int]], Iterable[Sequence[Any]]]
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


def open_table(path: Path, reading: Reading, is_header: IsHeader) -> Table:
    name = path.name.lower()
    if name.removesuffix(".gz").endswith(".nt"):
        return _NTriples(path, reading.encoding)
    if name.endswith((".parquet", ".pq")):
        return _parquet_table(path)
    return DelimitedText(path, reading, is_header)


def table_in_memory(name: str, data: Any) -> Table:
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas, whose index is no column
        if any(data.index.names) and len(data.columns) < 3:
            log.warning(f"the index of {name} is no column, unless you call its reset_index()")
        columns = [data.iloc[:, place].array for place in range(len(data.columns))]
        return _Frame(name, _names(data.columns), len(columns), _sliced(columns, len(data)))
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        table = pa.table(data)

        def batches(places: Sequence[int]) -> Iterator[list[pa.Array]]:
            return (batch.columns for batch in table.select([*places]).to_batches(_ROWS_AT_ONCE))

        return _Frame(name, _names(table.column_names), table.num_columns, batches)
    if hasattr(data, "__array__"):
        array = np.asarray(data)
        if array.ndim != 2:
            raise KgtrainError(f"{name} has the shape {array.shape}: give a row for each triple")
        return _Frame(name, None, array.shape[1], _sliced([*array.T], len(array)))
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        return _RowList(name, data)
    raise KgtrainError(
        f"{name} is of type {type(data).__name__}: give a path, a table, an array, a list of "
        "triples or a DGLGraph"
    )


def _parquet_table(path: Path) -> Table:
    import pyarrow.parquet

    with _as_parquet(path):
        file = pyarrow.parquet.ParquetFile(path)
    # pandas shows an index first, but stores it last.
    index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    names.sort(key=lambda name: name not in index)

    def batches(places: Sequence[int]) -> Iterator[list[pa.Array]]:
        wanted = [names[place] for place in places]
        with _as_parquet(path):
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[*dict.fromkeys(wanted)]):
                yield [batch[name] for name in wanted]

    return _Frame(str(path), _names(names), len(names), batches)


@contextmanager
def _as_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, pa.ArrowException) as error:
        raise KgtrainError(f"cannot read {path} as Parquet: {error}") from error


def _names(labels: Iterable[Any]) -> list[str] | None:
    """pandas numbers the columns that have no names."""
    names = [*map(str, labels)]
    return None if names == [*map(str, range(len(names)))] else names


def _sliced(columns: Sequence[Any], rows: int) -> Slices:
    return lambda places: (
        [columns[place][start : start + _ROWS_AT_ONCE] for place in places]
        for start in range(0, rows, _ROWS_AT_ONCE)
    )


class _Frame(Table):
    """Columns that have types. Its rows count from 0."""

    def __init__(self, name: str, names: list[str] | None, width: int, slices: Slices) -> None:
        super().__init__(name, names)
        self._slices = slices
        if names is None and (columns := next(iter(slices(range(width))), None)):
            texts = (self._text(each[:FIRST_ROWS], "", 0).to_pylist() for each in columns)
            rows = (NumberedRow(n, [*fields]) for n, fields in enumerate(zip(*texts, strict=True)))
            self.first_rows = [row for row in rows if row.width]

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        first, blank = 0, 0
        for parts in self._slices([*wanted.places.values()]):
            pairs = zip(wanted.places, parts, strict=True)
            columns = {role: self._text(part, role, first) for role, part in pairs}
            numbers = np.arange(first, first := first + len(parts[0]))
            is_blank = np.all([np.asarray(pc.equal(c, "")) for c in columns.values()], axis=0)
            blank += int(is_blank.sum())
            block = RowBlock(self.place, numbers, columns)
            yield block.without(is_blank | (numbers <= wanted.after))
        if blank:
            log.warning(f"{self.name}: {blank:,} rows with no names are passed over")

    def _text(self, values: Any, role: str, first: int) -> pa.Array:
        try:
            column = _as_arrow(values)
            if pa.types.is_floating(column.type) and role in TRIPLE:
                column = column.cast(pa.int64())  # 1.10 has lost what was typed, and is refused
            return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
        except (pa.ArrowException, UnicodeError) as error:
            raise KgtrainError(
                f"{self.name}: from row {first} on, the {role or 'first'} column holds neither "
                f"text nor whole numbers ({error})"
            ) from error


def _as_arrow(values: Any) -> pa.Array:
    try:
        column = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # objects of mixed kinds
        return pa.array(map(_field, values), pa.string())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _field(value: Any) -> str:
    if type(value) is str:
        return value
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # as in a column of floats
    # NaN is how pandas leaves a field empty, and <NA> does not compare.
    return "" if value is None or (value != value) is not False else str(value)


class _RowList(Table):
    """Rows that come one by one. Named tuples name the columns."""

    def __init__(self, name: str, rows: Iterable[Any]) -> None:
        super().__init__(name)
        self._blocks, self.first_rows = ahead(self._ragged(iter(rows)), Ragged.first_rows)

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        return (rows.block(wanted) for rows in self._blocks)

    def _ragged(self, rows: Iterator[Any]) -> Iterator[Ragged]:
        for first in count(0, _ROWS_AT_ONCE):
            fields = []
            for number, row in enumerate(islice(rows, _ROWS_AT_ONCE), first):
                if not isinstance(row, tuple | list | np.ndarray):
                    raise KgtrainError(
                        f"{self.name}, row {number}: expected a tuple such as (head, relation, "
                        f"tail), found {type(row).__name__}"
                    )
                if not number and hasattr(row, "_fields"):
                    self.names = [*row._fields]
                fields.append([*map(_field, row)] or [""])
            if not fields:
                return
            numbers = np.arange(first, first + len(fields))
            yield Ragged(self.place, numbers, pa.array(fields, pa.list_(pa.string())))


class _NTriples(Table):
    is_text = True

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(str(path), ["subject", "predicate", "object"])
        self._lines = read_lines(path, encoding, ENCODING_REMEDY)

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        literals = 0
        for lines in self._lines:
            lines = lines.where(pc.invert(pc.match_substring_regex(lines.text, r"^\s*#")))
            terms = _terms(lines)
            literals += pc.starts_with(terms[2], '"').true_count
            columns = {role: _term_names(terms[place]) for role, place in wanted.places.items()}
            yield RowBlock(self.place, lines.numbers, columns)
        if literals:
            log.warning(f"{self.name}: {literals:,} objects are literals, which count as entities")


def _terms(lines: Lines) -> list[pa.Array]:
    if not pc.match_substring_regex(lines.text, _USUAL).false_count:
        parts = pc.split_pattern(pc.ascii_rtrim(lines.text, ". "), " ", max_splits=2)
        return [pc.list_element(parts, place) for place in range(3)]
    found = pc.extract_regex(lines.text, _STATEMENT)
    lines.refuse(found.is_null(), "not an N-Triples statement, such as `<a> <b> <c> .`")
    return [found.field(role) for role in TRIPLE]


def _term_names(terms: pa.Array) -> pa.Array:
    iris = pc.ascii_trim(terms, "<>")
    if may_hold(iris, "\\"):
        plain = (_ESCAPE.sub(lambda m: chr(int(m[1] or m[2], 16)), i) for i in iris.to_pylist())
        iris = pa.array(plain, pa.string())
    return pc.if_else(pc.starts_with(terms, "<"), iris, terms)
