"""What every format comes to: a table of text, which is read in blocks of numbered rows."""

import codecs
import gzip
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Ids, first_true
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.strings import are_empty, split_at, trimmed

LONGEST_LINE = 1 << 20  # characters
_WORKBOOK = "a spreadsheet workbook or a zip archive: save the sheet as CSV, or unpack the archive"
# How the files begin that people give in the place of text.
_NOT_TEXT = {
    b"PK\x03\x04": _WORKBOOK,
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"\x1f\x8b": "gzipped: end its name in .gz",
    b"PAR1\x15": "Parquet: end its name in .parquet",
    b"ARROW1\0": "an Arrow or Feather file: save it as Parquet",
    **dict.fromkeys(
        [b"BZh91AY&", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], "packed, but not by gzip: unpack it"
    ),
}
FIRST_ROWS = 100  # by which a table's form is judged
TRIPLE = ("head", "relation", "tail")
ENDS = ("head", "tail")
B = TypeVar("B")
R = TypeVar("R")

# Bad bytes are read as NUL, which is no text either, to be refused with their line.
codecs.register_error("kgtrain", lambda error: ("\0", error.end))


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

    def changed(self, **columns: pa.Array) -> "RowBlock":
        return replace(self, columns={**self.columns, **columns})

    def refuse(self, is_bad: pa.Array | np.ndarray, problem: str) -> None:
        if (index := first_true(is_bad)) is not None:
            row = ", ".join(shown(each[index].as_py(), 40) for each in self.columns.values())
            raise KgtrainError(f"{self.place} {self.numbers[index]}: {problem}: {row}")


class Table(ABC):
    is_text = False

    def __init__(self, name: str, names: list[str] | None = None) -> None:
        self.name, self.place = name, f"{name}, {'line' if self.is_text else 'row'}"
        self.names = names  # of the columns, where the format holds them apart from the rows
        self.first_rows: list[NumberedRow] = []  # where it does not. Blank ones are left out.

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
        """`remedy` is for a row that is too wide."""
        fields = trimmed(self.rows.flatten())
        counts = filled = pc.list_value_length(self.rows).to_numpy()
        starts = counts.cumsum() - counts
        if not (is_filled := ~are_empty(fields)).all():
            ends = np.maximum.reduceat(is_filled * np.arange(1, len(fields) + 1), starts)
            filled = np.maximum(ends - starts, 0)
        is_read = (filled > 0) & (self.numbers > wanted.after)
        is_wide = filled > wanted.most
        if (index := first_true(is_read & ((counts < wanted.least) | is_wide))) is not None:
            row = ", ".join(shown(each, 40) for each in self.rows[index].as_py()[: wanted.most + 1])
            raise KgtrainError(
                f"{self.place} {self.numbers[index]}: expected {wanted.most} fields, found "
                f"{filled[index]}{remedy if is_wide[index] else ''}: {row}"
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


@dataclass(frozen=True)
class Lines:
    path: Path
    text: pa.Array
    numbers: Ids  # from 1

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, keep: pa.Array | np.ndarray) -> "Lines":
        return Lines(self.path, self.text.filter(keep), self.numbers[np.asarray(keep)])

    def error(self, index: int, problem: str) -> KgtrainError:
        text = shown(self.text[index].as_py())
        return KgtrainError(f"{self.path}, line {self.numbers[index]}: {problem}: {text}")

    def refuse(self, is_bad: pa.Array | np.ndarray, problem: str) -> None:
        if (index := first_true(is_bad)) is not None:
            raise self.error(index, problem)


def read_lines(
    path: Path, encoding: str | None = None, remedy: str = "save the file as UTF-8"
) -> Generator[Lines, None, None]:
    """The lines of a file, gzipped if it is named so, but for the blank ones.

    `remedy` is for bytes that are not text in the encoding.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    first, unfinished = 1, ""
    try:
        with opener(path, "rt", encoding=encoding or "utf-8", errors="kgtrain") as file:
            start = file.buffer.peek(8)  # type: ignore[attr-defined]
            for magic, kind in _NOT_TEXT.items():
                require(not start.startswith(magic), f"{path} is {kind}")
            while block := file.read(LONGEST_LINE):
                # Files that were joined each bring their byte-order mark.
                text = (unfinished + block).removeprefix("\ufeff").replace("\n\ufeff", "\n")
                if (at := text.find("\0")) >= 0:
                    number = first + text.count("\n", 0, at)
                    raise KgtrainError(
                        f"{path}, line {number}: not {encoding or 'UTF-8'} text; {remedy}"
                    )
                if len(text) > LONGEST_LINE and text.find("\n", 0, LONGEST_LINE + 1) < 0:
                    raise KgtrainError(
                        f"{path}, line {first}: over the limit of {LONGEST_LINE:,} characters"
                    )
                lines = split_at(pa.array([text]), "\n").flatten()
                yield from _filled(path, lines[:-1], first)
                first, unfinished = first + len(lines) - 1, lines[-1].as_py()
    except EOFError as error:
        raise KgtrainError(f"cannot read {path}: the gzip file is cut short") from error
    except (OSError, zlib.error, LookupError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KgtrainError(f"cannot read {path}: {reason}") from error
    yield from _filled(path, pa.array([unfinished]), first)


def _filled(path: Path, text: pa.Array, first: int) -> Iterator[Lines]:
    lines = Lines(path, text, np.arange(first, first + len(text)))
    if (is_blank := are_empty(trimmed(text))).any():
        lines = lines.where(~is_blank)
    if len(lines):
        yield lines


def shown(text: str, most: int = 80) -> str:
    return repr(text if len(text) <= most else f"{text[: most - 3]}...")
