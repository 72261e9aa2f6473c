"""Double quotes in delimited text. They are held to the rules, since a stray one swallows rows."""

import csv
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.lines import LONGEST_LINE, Lines, may_hold

ENCLOSED = r'"(?:[^"]|"")*"'
QUOTE_REMEDY = "if quotes belong to the names, add --no_quoted"
_UNCLOSED = f"a quote is never closed; {QUOTE_REMEDY}"


def records(blocks: Iterable[Lines], delimiter: str) -> Iterator[Lines]:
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


def split_quoted(text: pa.Array, delimiter: str) -> pa.Array:
    """The fields of whole records. Those whose quotes hold no quote and no delimiter are fast."""
    rows = pc.split_pattern(text, delimiter)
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
