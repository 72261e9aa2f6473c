"""Names that a user gives: lists of them, and what a mistyped one may have been."""

import csv
import difflib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Ids, first_true
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.delimited import ENCLOSED
from kgtrain.data.graph import Names, places_of
from kgtrain.data.strings import shown
from kgtrain.data.text_files import ENCODING_REMEDY, read_lines

_COMPARED, _PIECES, _LONG_NAME = 2000, 8, 200  # bound the search for a like spelling


def as_names(names: Any) -> list[str]:
    """Of one name, or several. A number is named by its digits."""
    names = names.tolist() if hasattr(names, "tolist") else names
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return [str(names)] if is_one else [*map(str, names)]


def listed(source: Any, encoding: str | None, flag: str) -> list[str]:
    """The names themselves, or those of the first column of a file."""
    if not isinstance(source, str | os.PathLike):
        names = as_names(source)
        require(bool(names), f"{flag} has no names")
        return names
    blocks = read_lines(path := Path(source), encoding, ENCODING_REMEDY)
    lines = [line for block in blocks for line in block.text.to_pylist()]
    mark = next((mark for mark in "\t;" if mark in re.sub(ENCLOSED, "", "".join(lines[:1]))), ",")
    rows: Iterable[list[str]] = (line.split("\t") for line in lines)
    if ".csv" in path.name.lower():
        rows = csv.reader(lines, delimiter=mark, strict=True)
    try:
        names = [name for row in rows if (name := row[0].strip())]
    except csv.Error as error:
        raise KgtrainError(f"cannot read {path} as CSV: {error}") from error
    require(bool(names), f"{path} has no names in its first column")
    return names


def ids_of(names: Sequence[str], known: Names, lack: str, labels: pa.Array | None = None) -> Ids:
    """`lack` begins the message for a name that is not known."""
    ids = _ids(names, known)
    if (place := first_true(ids < 0)) is not None:
        raise KgtrainError(f"{lack} {_with_nearest(names[place], known, labels)}")
    return ids


def ids_among(
    names: Sequence[str], known: Names, flag: str, labels: pa.Array | None, says: bool = True
) -> Ids:
    """Sorted. A list often has things that a graph lacks, or a header: those are passed over."""
    ids = _ids(names, known)
    place, is_known = first_true(ids < 0), ids >= 0
    if place is not None and (says or not is_known.any()):
        example = f"such as {_with_nearest(names[place], known, labels)}"
        require(bool(is_known.any()), f"the graph has none of the names of {flag}, {example}")
        log.warning(f"the graph lacks {np.sum(~is_known):,} of the names of {flag}, {example}")
    return np.unique(ids[is_known])


def _ids(names: Sequence[str], known: Names) -> Ids:
    texts = [name.encode(errors="replace") for name in names]  # a shell may give any bytes
    return places_of(pa.array(texts, known.type), known).fill_null(-1).to_numpy().astype(np.int64)


def _with_nearest(name: str, known: Names, labels: pa.Array | None) -> str:
    text = name.encode(errors="replace").decode()[:_LONG_NAME].lower()
    found = [each for names in (known, labels) if names is not None for each in _like(text, names)]
    near = [
        shown(known[id].as_py()) + f" ({shown(label)})" * bool(label)
        for id in [*dict.fromkeys(id for _, id in sorted(found))][:3]
        for label in [labels[id].as_py() if labels is not None else ""]
    ]
    return shown(name, _LONG_NAME) + f"; it has {', '.join(near)}" * bool(near)


def _like(text: str, names: pa.Array) -> list[tuple[float, int]]:
    """(unlikeness, id). Only the names that have most of some pieces of the text are compared."""
    names = pc.utf8_lower(pc.utf8_slice_codeunits(names, 0, _LONG_NAME))
    misses = np.abs(pc.utf8_length(names).to_numpy() - len(text)) / _LONG_NAME
    for start in np.unique(np.linspace(0, max(len(text) - 3, 0), _PIECES).astype(int)).tolist():
        misses += ~np.asarray(pc.match_substring(names, text[start : start + 3]))
    ids = np.argsort(misses, kind="stable")[:_COMPARED]
    found = []
    for id, other in zip(ids.tolist(), names.take(ids).to_pylist(), strict=True):
        share = difflib.SequenceMatcher(None, other, text).ratio()
        if share >= 0.6 or (len(text) > 2 and text in other):
            found.append((-share, id))
    return found
