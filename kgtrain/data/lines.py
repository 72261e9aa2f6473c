"""Text files as blocks of numbered lines."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.arrays import Ids
from kgtrain.errors import KgtrainError

LONGEST_LINE = 1 << 20  # characters


@dataclass(frozen=True)
class Lines:
    path: Path
    text: pa.Array
    numbers: Ids  # from 1

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, keep: pa.Array) -> "Lines":
        return Lines(self.path, self.text.filter(keep), self.numbers[np.asarray(keep)])

    def error(self, index: int, problem: str) -> KgtrainError:
        shown = self.text[index].as_py()
        shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
        return KgtrainError(f"{self.path}, line {self.numbers[index]}: {problem}: {shown!r}")

    def refuse(self, is_bad: pa.Array | np.ndarray, problem: str) -> None:
        bad = np.flatnonzero(np.asarray(is_bad))
        if len(bad):
            raise self.error(int(bad[0]), problem)


def read_lines(path: Path) -> Iterator[Lines]:
    """The lines of a UTF-8 file, gzipped if it is named so, but for the blank ones."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    first, unfinished = 1, ""
    try:
        # Bad bytes are let through here, to be refused below with their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            while block := file.read(LONGEST_LINE):
                lines = (unfinished + block).split("\n")
                if len(lines[0]) > LONGEST_LINE:
                    raise KgtrainError(
                        f"{path}, line {first}: over the limit of {LONGEST_LINE:,} characters"
                    )
                unfinished = lines.pop()
                yield from _filled(path, lines, first)
                first += len(lines)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise KgtrainError(f"cannot read {path}: {reason}") from error
    yield from _filled(path, [unfinished], first)


def _filled(path: Path, lines: list[str], first: int) -> Iterator[Lines]:
    try:
        text = pa.array(lines, pa.string())
    except UnicodeEncodeError as error:
        number = first + lines.index(error.object)
        raise KgtrainError(
            f"{path}, line {number}: not UTF-8 text; save the file as UTF-8"
        ) from None
    block = Lines(path, text, np.arange(first, first + len(lines)))
    block.refuse(pc.match_substring(text, "\0"), "a NUL character; save the file as UTF-8 text")
    block = block.where(pc.not_equal(pc.utf8_trim_whitespace(text), ""))
    if len(block):
        yield block
