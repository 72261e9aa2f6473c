"""Text files as blocks of numbered lines."""

import codecs
import gzip
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.arrays import Ids, first_true
from kgtrain.errors import KgtrainError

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
# Bad bytes are read as NUL, which is no text either, to be refused with their line.
codecs.register_error("kgtrain", lambda error: ("\0", error.end))


def shown(text: str, most: int = 80) -> str:
    return repr(text if len(text) <= most else f"{text[: most - 3]}...")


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


def may_hold(text: pa.Array, mark: str) -> bool:
    """False if no string has the mark. One search of them all is far faster than one of each."""
    return len(text) > 0 and mark.encode() in text.buffers()[2].to_pybytes()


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
            _refuse_other_kinds(path, file.buffer.peek(8))  # type: ignore[attr-defined]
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
                lines = pc.split_pattern(pa.array([text]), "\n").flatten()
                yield from _filled(path, lines[:-1], first)
                first, unfinished = first + len(lines) - 1, lines[-1].as_py()
    except EOFError as error:
        raise KgtrainError(f"cannot read {path}: the gzip file is cut short") from error
    except (OSError, zlib.error, LookupError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KgtrainError(f"cannot read {path}: {reason}") from error
    yield from _filled(path, pa.array([unfinished]), first)


def _refuse_other_kinds(path: Path, start: bytes) -> None:
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise KgtrainError(f"{path} is {kind}")


def _filled(path: Path, text: pa.Array, first: int) -> Iterator[Lines]:
    lines = Lines(path, text, np.arange(first, first + len(text)))
    is_blank = pc.equal(pc.binary_length(pc.utf8_ltrim_whitespace(text)), 0)
    if is_blank.true_count:
        lines = lines.where(pc.invert(is_blank))
    if len(lines):
        yield lines
