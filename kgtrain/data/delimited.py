"""Delimited text: which mark parts its fields, and whether its quotes enclose them."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from kgtrain.arrays import first_true
from kgtrain.data.lines import Lines, may_hold, read_lines, shown
from kgtrain.data.quoting import ENCLOSED, QUOTE_REMEDY, records, split_quoted
from kgtrain.data.reading import Reading
from kgtrain.data.tables import FIRST_ROWS, TRIPLE, Block, Ragged, Row, Wanted, ahead, place_in
from kgtrain.errors import KgtrainError, log

ENCODING_REMEDY = "save the file as UTF-8, or give its --encoding, such as cp1252 or utf-16"
_MARKS = ",;|"

IsHeader = Callable[[list[str]], bool]


class DelimitedText:
    """A `Table`. Where several marks could be the delimiter, one that gives a header wins."""

    def __init__(self, path: Path, reading: Reading, is_header: IsHeader) -> None:
        self.name, self.is_text, skipped = str(path), True, reading.skip_rows or 0
        self.names: list[str] | None = None
        self._lines = read_lines(path, reading.encoding, ENCODING_REMEDY)
        blocks: Iterator[Lines] = self._lines
        if skipped:
            blocks = (lines.where(lines.numbers > skipped) for lines in blocks)
        blocks, sample = ahead(blocks, lambda lines: lines.text[:FIRST_ROWS].to_pylist())
        self.delimiter = reading.delimiter or self._find_delimiter(sample, is_header)
        self._is_quoted = self._has_quotes(sample) if reading.quoted is None else reading.quoted
        self._doubts_quotes = reading.quoted is None and not self._is_quoted
        self._doubts_breaks = reading.quoted is None and self._is_quoted
        blocks = records(blocks, self.delimiter) if self._is_quoted else blocks
        self._rows, self.first_rows = ahead(map(self._split, blocks), Ragged.first_rows)

    def read(self, wanted: Wanted) -> Iterator[Block]:
        remedy = " (a name with the delimiter in it needs quotes around it)"
        if not self._is_quoted:
            remedy = " (if quotes enclose a name with the delimiter in it, add --quoted)"
        for rows in self._rows:
            block = rows.block(wanted, remedy)
            self._note_quotes(block)
            yield block

    def close(self) -> None:
        """Let go of a file that is not read to its end."""
        self._lines.close()

    def _find_delimiter(self, sample: list[str], is_header: IsHeader) -> str:
        if not sample:
            return "\t"
        first = shown(sample[0])
        opening = next((line for line in sample if not line.startswith("#")), "")
        if re.match(r'\s*(\[\s*[\["{]|\{\s*"|<\?xml|@prefix\s|[\[{]\s*$)', opening):
            raise KgtrainError(
                f"{self.name} looks like JSON, XML or Turtle: convert it to delimited text, "
                f"Parquet or N-Triples; if it is delimited, give its --delimiter: {first}"
            )
        if re.match(r"\s*(<[^>]*>|_:\S+) <[^>]*> .*\.$", sample[-1].rstrip()):
            raise KgtrainError(f"{self.name} looks like N-Triples: end its name in .nt")

        def parts_most(pattern: str, lines: Iterable[str]) -> bool:
            return 2 * sum(bool(re.search(pattern, line.strip())) for line in lines) >= len(sample)

        # Names seldom hold a tab, but one may pad another mark.
        if parts_most(rf"[^{_MARKS}\s] *\t", sample):
            return "\t"
        for mark in "\t" + _MARKS:
            if any(is_header([f.strip().strip('"') for f in line.split(mark)]) for line in sample):
                return mark
        bare = [re.sub(ENCLOSED, "x", line) for line in sample]
        marks = [mark for mark in _MARKS if parts_most(re.escape(mark), bare)]
        if len(marks) == 1:
            return marks[0]
        if marks:
            both = " and ".join(map(repr, marks))
            raise KgtrainError(f"{self.name} has both {both}: give its --delimiter: {first}")
        raise KgtrainError(
            f"{self.name}: no tab, comma, semicolon or pipe parts most of its lines; give its "
            f"--delimiter, such as ' ', or --skip_rows to pass over a title: {first}"
        )

    def _has_quotes(self, sample: list[str]) -> bool:
        """Tab-separated text has no quoting, but for a writer's around every word, such as R's."""
        if self.delimiter != "\t":
            return True
        rows = [Row(0, [field.strip() for field in line.split("\t")]) for line in sample]
        fields = next((row.fields for row in rows if row.width > 1), [])
        words = [field for field in fields if not re.fullmatch(r"[-+.\deE]*", field)]
        return len(words) > 1 and all(re.fullmatch(ENCLOSED, word) for word in words)

    def _note_quotes(self, block: Block) -> None:
        for column in (block.columns[role] for role in TRIPLE if role in block.columns):
            if not (self._doubts_quotes and may_hold(column, '"')):
                continue
            if (index := first_true(pc.match_substring_regex(column, '^".*"$'))) is not None:
                self._doubts_quotes = False
                log.warning(
                    f"{self.name} has names in quotes, which are kept unless you add "
                    f"--quoted: {shown(column[index].as_py())}"
                )

    def _split(self, lines: Lines) -> Ragged:
        split = split_quoted if self._is_quoted else pc.split_pattern
        rows = split(lines.text, self.delimiter)
        if self._doubts_breaks and may_hold(lines.text, "\n"):
            self._note_swallowed(lines, pc.list_value_length(rows).to_numpy())
        return Ragged(place_in(self), lines.numbers, rows)

    def _note_swallowed(self, lines: Lines, widths: np.ndarray) -> None:
        """Two stray quotes make one field of the rows between them, and break no rule."""
        breaks, marks = (
            pc.count_substring(lines.text, mark).to_numpy() for mark in ("\n", self.delimiter)
        )
        index = first_true((breaks > 0) & (marks >= (breaks + 1) * (widths - 1)))
        if index is not None:
            self._doubts_breaks = False
            log.warning(
                f"{place_in(self)} {lines.numbers[index]}: quotes make one field of lines that "
                f"look like rows; {QUOTE_REMEDY}"
            )
