"""A file, compressed or not, as blocks of text or of numbered lines."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.core.arrays import Ids, first_true
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.strings import are_empty, shown, split_at, trimmed

LONGEST_LINE = 1 << 20  # characters
ENCODING_REMEDY = "save the file as UTF-8, or give its --encoding, such as cp1252 or utf-16"
COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
}
# The files that people give in the place of text, by where their mark stands and what it is.
_NOT_TEXT = {
    (0, b"PK\x03\x04"): "a workbook or a zip archive: end its name in .xlsx or .zip",
    (0, b"\xd0\xcf\x11\xe0"): "a workbook in Excel's old format: save it as .xlsx or CSV",
    (0, b"\x1f\x8b"): "compressed by gzip: end its name in .gz",
    (4, b"1AY&SY"): "compressed by bzip2: end its name in .bz2",
    (0, b"\xfd7zXZ"): "compressed by xz: end its name in .xz",
    (0, b"\x28\xb5\x2f\xfd"): "compressed by zstd: end its name in .zst",
    (257, b"ustar\0"): "a tar archive: put .tar at the end of its name, before any .gz",
    (257, b"ustar  \0"): "a tar archive: put .tar at the end of its name, before any .gz",
    (0, b"PAR1\x15"): "Parquet: end its name in .parquet",
    (0, b"ARROW1\0"): "an Arrow or Feather file: save it as Parquet",
    (0, b"SQLite format 3\0"): "a SQLite database: end its name in .sqlite",
    (8, b"DUCK@"): "a DuckDB database: end its name in .duckdb",
}

# Bad bytes are read as NUL, which is no text either, to be refused with their line.
codecs.register_error("kgtrain", lambda error: ("\0", error.end))


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Its bytes, decompressed if it is named so."""
    try:
        with open(path, "rb") as file:
            yield COMPRESSIONS.get(path.suffix.lower(), lambda same: same)(file)
    except EOFError as error:
        raise KgtrainError(f"cannot read {path}: the compressed file is cut short") from error
    except (OSError, zlib.error, lzma.LZMAError, LookupError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KgtrainError(f"cannot read {path}: {reason}") from error


def read_text(path: Path, encoding: str | None, remedy: str) -> Iterator[str]:
    """`remedy` is for bytes that are not text in the encoding."""
    with opened(path) as raw:
        start, number, last = raw.peek(1), 1, "\n"
        for (offset, mark), kind in _NOT_TEXT.items():
            require(not start.startswith(mark, offset), f"{path} is {kind}")
        with io.TextIOWrapper(raw, encoding or "utf-8", "kgtrain") as file:
            while text := file.read(LONGEST_LINE):
                if (at := text.find("\0")) >= 0:
                    number += text.count("\n", 0, at)
                    raise KgtrainError(
                        f"{path}, line {number}: not {encoding or 'UTF-8'} text; {remedy}"
                    )
                # Files that were joined each bring their byte-order mark.
                text = text.removeprefix("\ufeff" * (last == "\n")).replace("\n\ufeff", "\n")
                number, last = number + text.count("\n"), text[-1:]
                yield text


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
    """Those that are not blank."""
    first, unfinished = 1, ""
    for block in read_text(path, encoding, remedy):
        text = unfinished + block
        if len(text) > LONGEST_LINE and text.find("\n", 0, LONGEST_LINE + 1) < 0:
            raise KgtrainError(
                f"{path}, line {first}: over the limit of {LONGEST_LINE:,} characters"
            )
        lines = split_at(pa.array([text]), "\n").flatten()
        yield from _filled(path, lines[:-1], first)
        first, unfinished = first + len(lines) - 1, lines[-1].as_py()
    yield from _filled(path, pa.array([unfinished]), first)


def _filled(path: Path, text: pa.Array, first: int) -> Iterator[Lines]:
    lines = Lines(path, text, np.arange(first, first + len(text)))
    if (is_blank := are_empty(trimmed(text))).any():
        lines = lines.where(~is_blank)
    if len(lines):
        yield lines
