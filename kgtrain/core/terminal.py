"""Text that leaves the program: the log, rows for a terminal or a pipe, and escapes for names."""

import io
import json
import logging
import os
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO
from urllib.parse import quote

from kgtrain.core.errors import log

_LETTERS = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
# A spreadsheet would run it as a formula, or a CSV reader take it for a quoted field.
_ACTIVE = re.compile(r'[=@"]|[-+](?!\d*\.?\d+$)')
OutputRow = Mapping[str, Any]
BARS: list[Any] = []  # those of tqdm that are on show
_FIGURES = "query", "rank", "score", "probability", "degree", "confidence", "support"


def for_tsv(text: str) -> str:
    text = re.sub(r"[\\\t\n\r]", lambda found: _LETTERS[found[0]], text)
    return "\\" * bool(_ACTIVE.match(text)) + text


def for_word2vec(text: str) -> str:
    return re.sub(r"[%\s]", lambda found: quote(found[0]), text)


def for_terminal(text: str) -> str:
    """So that no name can send it a control code."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook, where a bar can be redrawn."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def write(text: str, file: TextIO) -> None:
    """Print a line above any bar."""
    if BARS:
        BARS[-1].write(text, file)
    else:  # tqdm's lock would start a helper process
        print(text, file=file)
    file.flush()


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = "note: " * (record.levelno >= logging.WARNING) + record.getMessage()
        if getattr(record, "is_urgent", False) and is_watched():
            text = "\n" + textwrap.fill(text, 79)
            text = text if os.environ.get("NO_COLOR") else f"\x1b[1;31m{text}\x1b[0m"
        write(text, sys.stderr)


@contextmanager
def messages(alone: bool = False) -> Iterator[None]:
    """In here the log goes to standard error and, if `alone`, to no handler of the caller's.

    Its debug messages are the details of a run, which `leave_out_details` hides.
    """
    handler, level, propagates = _Messages(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = propagates and not alone
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


def leave_out_details(verbose: bool, flags: Collection[str]) -> None:
    """Within `messages`. A log file keeps them, since it has no bar to show the progress."""
    if is_watched() and not (verbose or "log_interval" in flags):
        log.setLevel(logging.INFO)


class _Labels(NamedTuple):
    entities: Mapping[str, str]
    relations: Mapping[str, str]


_NONE = _Labels({}, {})


def print_rows(
    rows: Iterable[OutputRow],
    columns: Sequence[str],
    as_json: bool,
    labels: Any = None,
    none: str = "No candidate is left.",
) -> None:
    """`labels` gives a dict of those of some entities or relations, for the paths of a table."""
    if as_json:
        lead = "["
        for row in rows:
            print(lead, json.dumps(row), sep="\n", end="")
            lead = ","
        print("[]" if lead == "[" else "\n]")
    elif sys.stdout.isatty():
        print(*_table([*rows], labels, none), sep="\n")
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        print(*columns, sep="\t")
        for row in rows:
            print("\t".join(_field(row, column) for column in columns))


def aligned(rows: Sequence[Sequence[str]], left: Collection[int]) -> Iterator[str]:
    rows = [[*map(for_terminal, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'<' if k in left else '>'}{widths[k]}}" for k, cell in enumerate(row))
        yield "  ".join(cells).rstrip()


def _field(row: OutputRow, column: str) -> str:
    value = row[column]
    if column == "paths":
        value = " | ".join(_spelled(row["head"], path, _NONE) for path in value)
    elif column == "links":
        value = " | ".join(_link(link, _NONE) for link in value)
    elif column == "rules":
        value = " | ".join(map(_rule, value))
    elif column == "support" and isinstance(value, list):
        value = " | ".join(_spelled(fact[0], [fact], _NONE) for fact in value)
    if isinstance(value, str):
        return for_tsv(value)
    return "" if value is None else json.dumps(value)


def _spelled(start: str, path: Sequence[Sequence[str]], labels: _Labels) -> str:
    words = [labels.entities.get(start) or start]
    for head, name, tail in path:
        relation = labels.relations.get(name) or name
        arrow, start = (f"-[{relation}]->", tail) if head == start else (f"<-[{relation}]-", head)
        words += [arrow, labels.entities.get(start) or start]
    return " ".join(words)


def _link(link: OutputRow, labels: _Labels) -> str:
    fact = link["head"], link["relation"], link["tail"]
    kind = f"known, {link['known']}" if link["known"] else f"predicted, {link['score']:.2g}"
    return f"{_spelled(fact[0], [fact], labels)}  [{kind}]"


def _rule(rule: OutputRow) -> str:
    return f"{rule['rule']}  [confidence {rule['confidence']:.2g}, support {rule['support']:,}]"


def _table(rows: Sequence[OutputRow], labels: Any, none: str) -> Iterator[str]:
    """Without the columns that would say nothing."""
    if not rows:
        yield none
        return
    cells = [_cells(row) for row in rows]
    columns = {name: [each[name] for each in cells] for name in cells[0]}
    unused = {name for name, values in columns.items() if not any(values)}
    for name in columns.keys() & {"query", "head", "relation", "tail"}:
        if len({*columns[name]}) == 1 or columns[name] == columns.get("name"):
            unused.add(name)
    names = [name for name in columns if name not in unused]
    if "head_label" in columns:  # so that a fact reads from left to right
        names.sort(key=lambda name: name not in ("rank", "head", "head_label", "relation"))
    left = {place for place, name in enumerate(names) if not name.endswith(_FIGURES)}
    header, *lines = aligned([names, *([each[name] for name in names] for each in cells)], left)
    explained = [row for row in rows if "paths" in row]
    lists = [own for row in explained for own in [*row["paths"], row.get("support", ())]]
    lists += [rule["grounding"] for row in explained for rule in row.get("rules", ())]
    lists += [[(k["head"], k["relation"], k["tail"]) for k in row.get("links", ())] for row in rows]
    ends = {end for facts in lists for fact in facts for end in fact[::2]}
    kinds = {fact[1] for facts in lists for fact in facts}
    known = _Labels(labels([*ends], False), labels([*kinds], True)) if ends and labels else _NONE
    yield header
    for row, line in zip(rows, lines, strict=True):
        yield line
        below = (
            _evidence(row, known)
            if "paths" in row
            else (_link(k, known) for k in row.get("links", ()))
        )
        yield from (f"        {for_terminal(each)}" for each in below)


def _evidence(row: OutputRow, labels: _Labels) -> Iterator[str]:
    if "rules" not in row:
        paths = [_spelled(row["head"], path, labels) for path in row["paths"]]
        yield from paths or ["no path of up to 3 facts"]
    elif not row["rules"]:
        yield "no rule supports it, so it rests on the model's scores alone"
    for rule in row.get("rules", ()):
        facts = rule["grounding"]
        yield _rule(rule)
        yield "    " + _spelled(
            row["head"] if facts in row["paths"] else facts[0][0], facts, labels
        )
    for fact in row.get("support", ()):
        yield f"similar: {_spelled(fact[0], [fact], labels)}"


def _cells(row: OutputRow) -> dict[str, str]:
    split = row.get("known")
    notes = ["known" if split is True else f"known ({split})"] if split else []
    if row.get("known_reversed") and not notes:
        notes.append(f"known reversed ({row['known_reversed']})")
    notes += ["no training facts"] if row.get("untrained") else []
    forms = {"score": ".3f", "probability": ".2g", "degree": ","}
    return {
        name: "" if value is None else format(value, forms.get(name, ""))
        for name, value in row.items()
        if name not in ("known", "known_reversed", "untrained") and not isinstance(value, list)
    } | {"note": ", ".join(notes)}
