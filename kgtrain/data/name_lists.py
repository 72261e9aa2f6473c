"""Names that a user gives: lists of them, and what a mistyped one may have been."""

import csv
import difflib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Ids, first_true
from kgtrain.core.errors import KgtrainError, UnknownName, log, require
from kgtrain.data.delimited import ENCLOSED
from kgtrain.data.graph import Graph, Names, places_of
from kgtrain.data.strings import are_empty, shown
from kgtrain.data.text_files import ENCODING_REMEDY, read_lines

_COMPARED, _PIECES, _LONG_NAME = 2000, 8, 200  # bound the search for a like spelling
_SHARING = 10  # names of one label, that a message gives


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
    ids = looked_up(_as_array(names, known), known, labels)
    if (place := first_true(ids < 0)) is not None:
        text, near = _with_nearest(names[place], known, labels)
        raise UnknownName(f"{lack} {text}", near)
    return ids


def ids_among(
    names: Sequence[str], known: Names, flag: str, labels: pa.Array | None, says: bool = True
) -> Ids:
    """Sorted. A list often has things that a graph lacks, or a header: those are passed over."""
    ids = looked_up(_as_array(names, known), known, labels)
    place, is_known = first_true(ids < 0), ids >= 0
    if place is not None and (says or not is_known.any()):
        example = f"such as {_with_nearest(names[place], known, labels)[0]}"
        require(bool(is_known.any()), f"the graph has none of the names of {flag}, {example}")
        log.warning(f"the graph lacks {np.sum(~is_known):,} of the names of {flag}, {example}")
    return np.unique(ids[is_known])


def looked_up(names: pa.Array, known: Names, labels: pa.Array | None) -> Ids:
    """The id of each name, or else of the one thing that has it for a label, or else -1."""
    ids = (
        places_of(names := names.cast(known.type), known).fill_null(-1).to_numpy().astype(np.int64)
    )
    if labels is not None and len(missing := np.flatnonzero(ids < 0)):
        asked, labels = names.take(missing), labels.cast(known.type)
        owners = np.flatnonzero(places_of(labels, asked).is_valid())
        firsts = places_of(asked, own := labels.take(owners)).fill_null(-1).to_numpy()
        counts = np.bincount(places_of(own, own).to_numpy(), minlength=len(own) + 1)
        is_one = (counts[firsts] == 1) & ~are_empty(asked)
        ids[missing[is_one]] = owners[firsts[is_one]]
    return ids


def by_names(data: Graph, known: Graph) -> Graph:
    """With the names of `known` in the place of its labels."""
    found = {}
    for kind, labels in {"entities": known.labels, "relations": known.relation_labels}.items():
        ours, theirs = getattr(data, kind), getattr(known, kind)
        if labels is not None:
            ids = looked_up(ours, theirs, labels)
            found[kind] = pc.coalesce(theirs.take(pa.array(ids, mask=ids < 0)), ours)
    return replace(data, **found)


def _as_array(names: Sequence[str], known: Names) -> pa.Array:
    texts = [name.encode(errors="replace") for name in names]  # a shell may give any bytes
    return pa.array(texts, known.type)


def _with_nearest(name: str, known: Names, labels: pa.Array | None) -> tuple[str, list[str]]:
    """For a message, and the nearest names themselves."""
    text = name.encode(errors="replace").decode()[:_LONG_NAME]
    ids = [] if labels is None else np.flatnonzero(pc.equal(labels, text)).tolist()
    if text and ids:
        lead, ids = f"that is the label of {len(ids):,}, so give a name, such as", ids[:_SHARING]
    else:
        ids = like(text, known, labels)[:3]
        lead = "the nearest is" if len(ids) == 1 else "the nearest are"
    near = [
        shown(known[id].as_py()) + f" ({shown(label)})" * bool(label)
        for id in ids
        for label in [labels[id].as_py() if labels is not None else ""]
    ]
    said = shown(name, _LONG_NAME) + f"; {lead} {', '.join(near)}" * bool(near)
    return said, [known[id].as_py() for id in ids]


def like(text: str, known: Names, labels: pa.Array | None) -> list[int]:
    """The ids of those whose name or label is spelled much as the text is, the nearest first."""
    found = (_like(text.lower(), each) for each in (known, labels) if each is not None)
    return [*dict.fromkeys(id for _, id in sorted(chain(*found)))]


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
