"""Delimited text: which mark parts its fields, and whether its quotes enclose them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import FOR_TEXT, Reading
from kgtrain.core.arrays import first_true
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.strings import may_hold, shown, split_at
from kgtrain.data.tables import (
    FIRST_ROWS,
    TRIPLE,
    NumberedRow,
    Ragged,
    RowBlock,
    Table,
    Wanted,
    ahead,
)
from kgtrain.data.text_files import ENCODING_REMEDY, LONGEST_LINE, Lines, read_lines

ENCLOSED = r'"(?:[^"]|"")*"'
QUOTE_REMEDY = "if quotes belong to the names, add --no_quoted"
_UNCLOSED = f"a quote is never closed; {QUOTE_REMEDY}"
_MARKS = ",;|"
_STATEMENT = r"\s*(<[^>]*>|_:\S+)\s*<[^>]*>\s*[<_\"].*\.\s*$"
_TUPLE = r"""\s*(\[?[(\[]\s*['"].*,.*[)\]]|\([^()]*,[^()]*\)),?\s*$"""
# How the first line of another format begins, and what to do with it.
_OTHER_FORMATS = {
    r"(?i)@(prefix|base)\s|(prefix\s+\S*:|base)\s*<": "Turtle: add --data_format trig",
    r"<\?xml|<rdf:RDF": "RDF/XML: add --data_format rdf",
    r'\[?\s*\{\s*"@': "JSON-LD: add --data_format jsonld",
    r'\{\s*".*\}$|\[\s*".*\]$': "JSON Lines: add --data_format jsonl",
    r'\[\s*[\["{]|\{\s*"|[\[{]$': "JSON: save it as JSON Lines, or for JSON-LD add --data_format "
    "jsonld",
}
IsHeader = Callable[[list[str]], bool]


class DelimitedText(Table):
    """Where several marks could be the delimiter, one that gives a header wins."""

    is_text, uses = True, FOR_TEXT

    def __init__(self, path: Path, reading: Reading, is_header: IsHeader) -> None:
        super().__init__(str(path), unit="line")
        self.first_comment, self.comments = 0, 0  # of the lines that are read, and begin with #
        self._marked: list[np.ndarray] = []  # the numbers of such lines, until they are counted
        self._lines = read_lines(path, reading.encoding, ENCODING_REMEDY)
        blocks: Iterator[Lines] = self._lines
        if skipped := reading.skip_rows:
            blocks = (lines.where(lines.numbers > skipped) for lines in blocks)
        if reading.comments:
            blocks = (lines.where(~_are_comments(lines.text)) for lines in blocks)
        blocks, sample = ahead(blocks, lambda lines: lines.text[:FIRST_ROWS].to_pylist())
        if sample and not reading.data_format:
            self._refuse_other_formats(sample, reading)
        self.delimiter = reading.delimiter or self._find_delimiter(sample, is_header)
        self._is_quoted = self._has_quotes(sample) if reading.quoted is None else reading.quoted
        self._checks_quotes = reading.quoted is None and not self._is_quoted
        self._checks_breaks = reading.quoted is None and self._is_quoted
        blocks = _records(blocks, self.delimiter) if self._is_quoted else blocks
        self._rows, self.first_rows = ahead(map(self._split, blocks), Ragged.first_rows)

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        remedy = " (a name with the delimiter in it needs quotes around it)"
        if not self._is_quoted:
            remedy = " (if quotes enclose a name with the delimiter in it, add --quoted)"
        for rows in self._rows:
            block = rows.block(wanted, remedy)
            while self._marked:
                numbers = self._marked.pop(0)
                if len(numbers := numbers[numbers > wanted.after]):
                    self.first_comment = self.first_comment or int(numbers[0])
                    self.comments += len(numbers)
            if not wanted.has_literals:
                self._warn_of_quotes(block)
            yield block

    def close(self) -> None:
        """Let go of a file that is not read to its end."""
        self._lines.close()

    def _refuse_other_formats(self, sample: list[str], reading: Reading) -> None:
        lines = [line.strip() for line in sample if not line.startswith("#")] or sample

        def most_are(pattern: str) -> bool:
            return 2 * sum(bool(re.match(pattern, line)) for line in lines) > len(lines)

        kind = next((k for mark, k in _OTHER_FORMATS.items() if re.match(mark, lines[0])), "")
        if not kind and most_are(_TUPLE):
            kind = "Python's tuples or lists: remove their brackets and quotes"
        kind = "" if reading.delimiter else kind
        # --columns passes over a closing dot that is a field of its own.
        has_own_dot = reading.columns and lines[0].endswith((reading.delimiter or "\t") + ".")
        if not (kind or has_own_dot) and most_are(_STATEMENT):
            kind = "N-Triples or N-Quads: add --data_format nq"
        require(
            not kind,
            f"{self.name} looks like {kind}. If it is delimited text, add --data_format text: "
            + shown(lines[0]),
        )

    def _find_delimiter(self, sample: list[str], is_header: IsHeader) -> str:
        if not sample:
            return "\t"
        first = shown(sample[0])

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
        words = [line.split() for line in bare]
        if marks and all(len(own) == 3 and not {*own[1]} & {*marks} for own in words):
            marks.insert(0, " ")  # a word between two spaces may be the relation
        if len(marks) == 1:
            return marks[0]
        if marks:
            both = " and ".join(map(repr, marks))
            raise KgtrainError(
                f"{self.name} has both {both}: give its --delimiter, as in --delimiter "
                f"{marks[0]!r}: {first}"
            )
        raise KgtrainError(
            f"{self.name}: no tab, comma, semicolon or pipe parts most of its lines; give its "
            f"--delimiter, as in --delimiter ' ', or --skip_rows to pass over a title: {first}"
        )

    def _has_quotes(self, sample: list[str]) -> bool:
        """Tab-separated text has no quoting, but for a writer's around every word, such as R's."""
        if self.delimiter != "\t":
            return True
        rows = [NumberedRow(0, [field.strip() for field in line.split("\t")]) for line in sample]
        fields = next((row.fields for row in rows if row.width > 1), [])
        words = [field for field in fields if not re.fullmatch(r"[-+.\deE]*", field)]
        return len(words) > 1 and all(re.fullmatch(ENCLOSED, word) for word in words)

    def _warn_of_quotes(self, block: RowBlock) -> None:
        for column in (block.columns[role] for role in TRIPLE if role in block.columns):
            if not (self._checks_quotes and may_hold(column, '"')):
                continue
            if (index := first_true(pc.match_substring_regex(column, '^".*"$'))) is not None:
                self._checks_quotes = False
                log.warning(
                    f"{self.name} has names in quotes, which are kept unless you add "
                    f"--quoted: {shown(column[index].as_py())}"
                )

    def _split(self, lines: Lines) -> Ragged:
        split = _split_quoted if self._is_quoted else split_at
        if may_hold(text := lines.text, "#"):
            self._marked.append(lines.numbers[_are_comments(text)])
        if self.delimiter == " ":  # of which aligned columns have runs
            kept = '"[^"]*"' if self._is_quoted else "$^"
            text = pc.replace_substring_regex(pc.ascii_ltrim(text, " "), f"({kept})| +( )", r"\1\2")
        rows = split(text, self.delimiter)
        if self._checks_breaks and may_hold(lines.text, "\n"):
            self._warn_of_joined_rows(lines, pc.list_value_length(rows).to_numpy())
        return Ragged(self.place, lines.numbers, rows)

    def _warn_of_joined_rows(self, lines: Lines, widths: np.ndarray) -> None:
        """Two misplaced quotes make one field of the rows between them, and break no rule."""
        breaks, marks = (
            pc.count_substring(lines.text, mark).to_numpy() for mark in ("\n", self.delimiter)
        )
        index = first_true((breaks > 0) & (marks >= (breaks + 1) * (widths - 1)))
        if index is not None:
            self._checks_breaks = False
            log.warning(
                f"{self.place} {lines.numbers[index]}: quotes make one field of lines that "
                f"look like rows; {QUOTE_REMEDY}"
            )


def _are_comments(text: pa.Array) -> np.ndarray:
    return np.asarray(pc.starts_with(pc.ascii_ltrim(text, " "), "#"))


def _records(blocks: Iterable[Lines], delimiter: str) -> Iterator[Lines]:
    """With the lines of a quoted field joined."""
    mark, space = f"\\x{{{ord(delimiter):x}}}", " *" * (delimiter != " ")
    field = f'{space}(?:{ENCLOSED}{space}|[^" {mark}][^{mark}\\n]*)?'
    whole = f"^{field}(?:{mark}{field})*\\s*$"
    unclosed: Lines | None = None
    for lines in blocks:
        if unclosed:
            text = pa.concat_arrays([unclosed.text, lines.text])
            lines = Lines(lines.path, text, np.append(unclosed.numbers, lines.numbers))
        if may_hold(lines.text, '"'):
            lines, unclosed = _joined(lines, whole)
        yield lines
    if unclosed:
        raise unclosed.error(0, _UNCLOSED)


def _joined(lines: Lines, whole: str) -> tuple[Lines, Lines | None]:
    """Whole records, and any last one whose quote is still open."""
    starts = np.flatnonzero(~np.asarray(pc.match_substring_regex(lines.text, whole)))
    if not len(starts):
        return lines, None
    text, is_start = lines.text.to_pylist(), np.ones(len(lines), bool)
    # A line with an odd number of quotes opens a field, and the next such line closes it.
    odd = np.flatnonzero(pc.count_substring(lines.text, '"').to_numpy() % 2).tolist()
    closers, unclosed = dict(zip(odd, [*odd[1:], None], strict=False)), None
    for start in starts.tolist():
        if is_start[start] and start in closers:
            last = closers[start]
            stop = len(text) if last is None else last + 1
            text[start] = "\n".join(text[start:stop])
            if len(text[start]) > LONGEST_LINE:
                raise lines.error(start, _UNCLOSED)
            is_start[start + 1 : stop] = False
            if last is None:
                is_start[start] = False
                unclosed = Lines(lines.path, pa.array([text[start]]), lines.numbers[[start]])
    joined = Lines(lines.path, pa.array(text), lines.numbers).where(is_start)
    is_whole = pc.match_substring_regex(joined.text, whole)
    joined.refuse(pc.invert(is_whole), f"a quote is out of place; {QUOTE_REMEDY}")
    return joined, unclosed


def _split_quoted(text: pa.Array, delimiter: str) -> pa.Array:
    """The fields of whole records. Those whose quotes hold no quote and no delimiter are fast."""
    rows = split_at(text, delimiter)
    if not may_hold(text, '"'):
        return rows
    pieces = rows.flatten()
    is_enclosed = pc.and_(pc.starts_with(pieces, '"'), pc.ends_with(pieces, '"'))
    is_simple = pc.count_substring(pieces, '"').to_numpy() == 2 * np.asarray(is_enclosed)
    hard = np.unique(pc.list_parent_indices(rows).to_numpy()[~is_simple])
    rows = pa.ListArray.from_arrays(rows.offsets, pc.ascii_trim(pieces, '"'))
    quoted, limit = text.take(hard).to_pylist(), csv.field_size_limit(LONGEST_LINE)
    try:
        parsed = list(csv.reader(quoted, delimiter=delimiter, skipinitialspace=delimiter != " "))
    finally:
        csv.field_size_limit(limit)
    order = np.arange(len(rows))
    order[hard] = len(rows) + np.arange(len(parsed))
    return pa.concat_arrays([rows, pa.array(parsed, rows.type)]).take(order)
