"""Tables whose values have types: columns, as Arrow and pandas have them, or rows of objects."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time
from itertools import chain, islice
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.errors import KgtrainError, log
from kgtrain.data.strings import are_empty, trimmed
from kgtrain.data.tables import (
    FIRST_ROWS,
    ROWS_AT_ONCE,
    TRIPLE,
    NumberedRow,
    Ragged,
    RowBlock,
    Table,
    Wanted,
    ahead,
)

_OBJECTS_AT_ONCE = 1 << 12  # more would live long enough for Python's full collections
# The columns at some places, in blocks of rows. A column is whatever `pa.array` takes.
Slices = Callable[[Sequence[int]], Iterable[Sequence[Any]]]


def table_in_memory(name: str, data: Any) -> Table:
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas, whose index is no column
        if any(data.index.names) and len(data.columns) < 3:
            log.warning(f"the index of {name} is no column, unless you call its reset_index()")
        columns = [data.iloc[:, place].array for place in range(len(data.columns))]
        return Frame(name, data.columns, _sliced(columns, len(data)))
    if hasattr(type(data), "collect_batches"):  # a lazy frame of Polars
        data = data.collect()
    if hasattr(data, "__arrow_c_stream__") and len(getattr(data, "shape", (0, 0))) == 2:
        try:
            return of_batches(name, pa.RecordBatchReader.from_stream(data))
        except pa.ArrowInvalid as error:
            raise KgtrainError(f"{name} is no table: {error}") from error
    if hasattr(data, "__array__"):
        array = np.asarray(data)
        if array.ndim != 2:
            raise KgtrainError(f"{name} has the shape {array.shape}: give a row for each triple")
        return Frame(name, range(array.shape[1]), _sliced([*array.T], len(array)))
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        return Rows(name, enumerate(data))
    raise KgtrainError(
        f"{name} is of type {type(data).__name__}: give a path, a table, an array, a list of "
        "triples or a graph"
    )


def of_batches(name: str, reader: pa.RecordBatchReader) -> Table:
    """A stream cannot be read twice, so its first rows are held."""
    batches = (
        batch.slice(start, ROWS_AT_ONCE)
        for batch in reader
        for start in range(0, len(batch), ROWS_AT_ONCE)
    )
    first = [*islice(batches, 1)]

    def slices(places: Sequence[int]) -> Iterator[list[pa.Array]]:
        try:
            yield from ([batch[place] for place in places] for batch in chain(first, batches))
        except (OSError, pa.ArrowException) as error:
            raise KgtrainError(f"cannot read {name}: {error}") from error

    return Frame(name, reader.schema.names, slices)


def _sliced(columns: Sequence[Any], rows: int) -> Slices:
    return lambda places: (
        [columns[place][start : start + ROWS_AT_ONCE] for place in places]
        for start in range(0, rows, ROWS_AT_ONCE)
    )


class Frame(Table):
    """Its rows count from 0. Columns that are numbered, as pandas does it, have no names."""

    def __init__(self, name: str, labels: Iterable[Any], slices: Slices) -> None:
        names, self._slices = [*map(str, labels)], slices
        is_numbered = names == [*map(str, places := range(len(names)))]
        super().__init__(name, None if is_numbered else names)
        if is_numbered and (columns := next(iter(slices(places)), None)):
            texts = (self._text(each[:FIRST_ROWS], "", 0).to_pylist() for each in columns)
            rows = (NumberedRow(n, [*fields]) for n, fields in enumerate(zip(*texts, strict=True)))
            self.first_rows = [row for row in rows if row.width]

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        def blocks(first: int = 0) -> Iterator[RowBlock]:
            for parts in self._slices([*wanted.places.values()]):
                pairs = zip(wanted.places, parts, strict=True)
                columns = {role: self._text(part, role, first) for role, part in pairs}
                numbers = np.arange(first, first := first + len(parts[0]))
                yield RowBlock(self.place, numbers, columns).without(numbers <= wanted.after)

        return _without_blanks(self.name, blocks())

    def first_values(self, place: int, after: int) -> list[str]:
        with suppress(KgtrainError):  # it need not be text
            for (column,) in islice(self._slices([place]), 1):
                return self._text(column[after + 1 : FIRST_ROWS], "", 0).to_pylist()
        return []

    def _text(self, values: Any, role: str, first: int) -> pa.Array:
        try:
            column = _as_arrow(values)
            if pa.types.is_floating(column.type) and role in TRIPLE:
                column = column.cast(pa.int64())  # 1.10 has lost what was typed, and is refused
            if column.type in (pa.uuid(), pa.binary(16)):  # as Parquet has them
                return _as_uuids(column)
            if getattr(column.type, "value_type", None) == pa.string_view():  # Polars's categories
                column = column.cast(pa.dictionary(pa.int32(), pa.string()))
            return trimmed(column.cast(pa.string()).fill_null(""))
        except (pa.ArrowException, UnicodeError) as error:
            raise KgtrainError(
                f"{self.name}: from row {first} on, the {role or 'first'} column holds neither "
                f"text nor whole numbers ({error})"
            ) from error


def _without_blanks(name: str, blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    blank = 0
    for block in blocks:
        is_blank = np.all([*map(are_empty, block.columns.values())], axis=0)
        blank += int(is_blank.sum())
        yield block.without(is_blank)
    if blank:
        log.warning(f"{name}: {blank:,} rows with no names are passed over")


def _as_arrow(values: Any) -> pa.Array:
    try:
        column = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # objects of mixed kinds
        return pa.array(map(field, values), pa.string())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _as_uuids(column: pa.Array) -> pa.Array:
    coded = getattr(column, "storage", column).dictionary_encode()
    names = pa.array([str(UUID(bytes=each)) for each in coded.dictionary.to_pylist()], pa.string())
    return pc.take(names, coded.indices).fill_null("")


def field(value: Any) -> str:
    if type(value) is str:
        return value
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # as in a column of floats
    if type(value) is datetime and value.time() == time():  # which is how a workbook has a date
        value = value.date()
    # NaN is how pandas leaves a field empty, and <NA> does not compare.
    return "" if value is None or (value != value) is not False else str(value)


class Rows(Table):
    """Rows that come one by one, each with its number. Dicts and named tuples name the columns.

    The columns of dicts are the keys of the first of them.
    """

    def __init__(
        self,
        name: str,
        rows: Iterator[tuple[int, Any]],
        names: Sequence[Any] | None = None,
        unit: str = "row",
        is_padded: bool = False,
    ) -> None:
        """`is_padded`: a row that ends early has empty fields after that, as in a spreadsheet."""
        self._is_padded, self._width = is_padded, 0
        first = [*islice(rows, FIRST_ROWS)]
        self._first = first
        self._rows, self._are_dicts = chain(first, rows), _is_dict(first[0][1] if first else ())
        if names is None and self._are_dicts:
            names = [*{key: 0 for _, row in first if _is_dict(row) for key in row}]
        self._keys = names = names or getattr(first[0][1] if first else (), "_fields", ())
        super().__init__(name, [*map(str, names)] or None, unit)
        if not names:
            self._blocks, self.first_rows = ahead(self._ragged(), Ragged.first_rows)

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        if self.names:
            return _without_blanks(self.name, self._named(wanted))
        # A cell further to the right cannot have been split off another.
        wanted = wanted._replace(most=sys.maxsize) if self._is_padded else wanted
        return (rows.block(wanted) for rows in self._blocks)

    def first_values(self, place: int, after: int) -> list[str]:
        if not self.names:
            return super().first_values(place, after)
        key = self._keys[place] if self._are_dicts else place
        with suppress(LookupError, TypeError, ValueError):
            return [field(row[key]) for _, row in self._first]
        return []

    def _batches(self) -> Iterator[tuple[np.ndarray, Sequence[Any]]]:
        kinds = Mapping if self._are_dicts else tuple | list | np.ndarray
        while batch := [*islice(self._rows, _OBJECTS_AT_ONCE)]:
            numbers, rows = zip(*batch, strict=True)
            if not all(issubclass(kind, kinds) for kind in {*map(type, rows)}):
                number, row = next(each for each in batch if not isinstance(each[1], kinds))
                like = "a dict" if self._are_dicts else "a tuple such as (head, relation, tail)"
                raise KgtrainError(
                    f"{self.place} {number}: expected {like}, found {type(row).__name__}"
                )
            yield np.array(numbers), rows

    def _ragged(self) -> Iterator[Ragged]:
        for numbers, rows in self._batches():
            fields = [[*map(field, row)] or [""] for row in rows]
            if self._is_padded:
                self._width = max(self._width, *map(len, fields[:FIRST_ROWS]))
                fields = [row + [""] * (self._width - len(row)) for row in fields]
            yield Ragged(self.place, numbers, self._text(numbers, fields, pa.list_(pa.string())))

    def _named(self, wanted: Wanted) -> Iterator[RowBlock]:
        keys: dict[str, Any] = {**wanted.places}
        if self._are_dicts:
            keys = {role: self._keys[place] for role, place in keys.items()}
            keys = {role: role for role in wanted.sparse} | keys
        for numbers, rows in self._batches():
            columns = {}
            for role, key in keys.items():
                if self._are_dicts:
                    values = [row.get(key) for row in rows]
                else:
                    values = [row[key] if key < len(row) else None for row in rows]
                if (kinds := {*map(type, values)}) & {dict, list}:
                    at = next(k for k, each in enumerate(values) if type(each) in (dict, list))
                    raise KgtrainError(
                        f"{self.place} {numbers[at]}: the {role} is nested: {values[at]!r:.80}"
                    )
                texts = values if kinds == {str} else map(field, values)
                columns[role] = trimmed(self._text(numbers, texts, pa.string()))
            yield RowBlock(self.place, numbers, columns)

    def _text(self, numbers: np.ndarray, values: Iterable[Any], kind: pa.DataType) -> pa.Array:
        try:
            return pa.array(values, kind)
        except UnicodeError as error:
            raise KgtrainError(
                f"{self.place} {numbers[0]} or a later one is no text: {error}"
            ) from error


def _is_dict(row: Any) -> bool:
    return isinstance(row, Mapping)
