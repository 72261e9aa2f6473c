"""What every format comes to: a table of text, which is read in blocks of numbered rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Ids, first_true
from kgtrain.core.errors import KgtrainError
from kgtrain.data.strings import are_empty, shown, trimmed

ROWS_AT_ONCE = 1 << 16
FIRST_ROWS = 100  # by which a table's form is judged
TRIPLE = ("head", "relation", "tail")
ENDS = ("head", "tail")
B = TypeVar("B")
R = TypeVar("R")


class NumberedRow(NamedTuple):
    number: int
    fields: list[str]

    @property
    def width(self) -> int:
        """Up to its last field that is not empty."""
        return max((place + 1 for place, field in enumerate(self.fields) if field), default=0)


class Wanted(NamedTuple):
    """The part of a table that is to be read."""

    places: Mapping[str, int]  # of the columns, by role
    after: int  # the number of the header's row, or -1
    least: int  # fields that a row must have
    most: int  # past which they must be empty
    has_literals: bool = False  # whose quotes are their own
    sparse: tuple[str, ...] = ()  # keys to read from dicts, though none of the first may have them


@dataclass(frozen=True)
class RowBlock:
    """Some rows of the columns that are wanted, each under its role."""

    place: str  # such as "train.tsv, line", which a row's number completes
    numbers: Ids
    columns: Mapping[str, pa.Array]

    def __len__(self) -> int:
        return len(self.numbers)

    def without(self, is_dropped: pa.Array | np.ndarray) -> "RowBlock":
        if (keep := ~np.asarray(is_dropped)).all():
            return self
        columns = {role: column.filter(keep) for role, column in self.columns.items()}
        return RowBlock(self.place, self.numbers[keep], columns)

    def only(self, *roles: str) -> "RowBlock":
        return replace(self, columns={r: own for r, own in self.columns.items() if r in roles})

    def changed(self, **columns: pa.Array) -> "RowBlock":
        return replace(self, columns={**self.columns, **columns})

    def refuse(self, is_bad: pa.Array | np.ndarray, problem: str) -> None:
        if (index := first_true(is_bad)) is not None:
            row = ", ".join(shown(each[index].as_py(), 40) for each in self.columns.values())
            raise KgtrainError(f"{self.place} {self.numbers[index]}: {problem}: {row}")


class Table(ABC):
    is_text = False  # whose rows are lines, and may begin with a title
    uses: tuple[str, ...] = ()  # of the flags that only some formats have a use for

    def __init__(self, name: str, names: list[str] | None = None, unit: str = "row") -> None:
        self.name, self.place = name, f"{name}, {unit}"
        self.triple: dict[str, int] = {}  # its places, where the source itself tells them
        self.names = names  # of the columns, where the format holds them apart from the rows
        self.first_rows: list[NumberedRow] = []  # where it does not. Blank ones are left out.

    def first_values(self, place: int, after: int) -> list[str]:
        """Of a column, in the first rows whose numbers are `after` that."""
        rows = (row.fields for row in self.first_rows if row.number > after)
        return ["".join(row[place : place + 1]) for row in rows]

    @abstractmethod
    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        """With no blank rows, and no spaces around fields. Call it once."""


@dataclass(frozen=True)
class Ragged:
    """Rows that may differ in their numbers of fields."""

    place: str
    numbers: Ids
    rows: pa.Array  # a list of one or more strings for each

    def first_rows(self) -> list[NumberedRow]:
        rows = zip(self.numbers, self.rows, strict=True)
        bare = (NumberedRow(int(number), [*map(str.strip, row.as_py())]) for number, row in rows)
        return [*islice((row for row in bare if row.width), FIRST_ROWS)]

    def block(self, wanted: Wanted, remedy: str = "") -> RowBlock:
        """`remedy` is for a line of text that is too wide."""
        fields = trimmed(self.rows.flatten())
        counts = filled = pc.list_value_length(self.rows).to_numpy()
        starts = counts.cumsum() - counts
        if not (is_filled := ~are_empty(fields)).all():
            ends = np.maximum.reduceat(is_filled * np.arange(1, len(fields) + 1), starts)
            filled = np.maximum(ends - starts, 0)
        is_read = (filled > 0) & (self.numbers > wanted.after)
        is_wide = filled > wanted.most
        if (index := first_true(is_read & ((counts < wanted.least) | is_wide))) is not None:
            row = self.rows[index].as_py()[: wanted.most + 1]
            if is_comment := bool(remedy and row[0].startswith("#")):
                remedy = " (if it is a comment, add --comments)"
            raise KgtrainError(
                f"{self.place} {self.numbers[index]}: expected {wanted.most} fields, found "
                f"{filled[index]}{remedy if is_wide[index] or is_comment else ''}: "
                + ", ".join(shown(each, 40) for each in row)
            )
        starts = starts[is_read]
        columns = {role: fields.take(starts + place) for role, place in wanted.places.items()}
        return RowBlock(self.place, self.numbers[is_read], columns)


def ahead(blocks: Iterator[B], rows_of: Callable[[B], list[R]]) -> tuple[Iterator[B], list[R]]:
    """The same blocks, and a look at their first rows. A pipe cannot be read twice."""
    held: list[B] = []
    rows: list[R] = []
    while len(rows) < FIRST_ROWS and (block := next(blocks, None)) is not None:
        if found := rows_of(block):
            held.append(block)
            rows += found
    return chain(held, blocks), rows[:FIRST_ROWS]
