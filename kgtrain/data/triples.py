"""Delimited files of triples, to ids."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.arrays import Floats, Triples
from kgtrain.blocks import joined
from kgtrain.data.graph import Graph
from kgtrain.data.lines import Lines, read_lines
from kgtrain.data.vocabularies import GrowingVocabulary, Vocabulary
from kgtrain.errors import KgtrainError, log

_COLUMN_NAMES = {
    "h": "h s head subject subj source src from start",
    "r": "r p relation rel predicate pred property edge metaedge relationship type",
    "t": "t o tail object obj target dst destination to end",
}
_ROLES = {name: role for role, names in _COLUMN_NAMES.items() for name in names.split()}
_QUOTED = '^".*"$'
_NUMBER = r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


class Weights(Enum):
    """What becomes of a fourth column."""

    REFUSED = auto()
    IGNORED = auto()
    READ = auto()  # from the training file, which alone must have it


@dataclass(frozen=True)
class Layout:
    order: str = "hrt"
    delimiter: str = "\t"
    weights: Weights = Weights.REFUSED
    # DGL-KE's reading: a line is trimmed but not its fields, surplus columns are passed over,
    # and there is no header.
    literal: bool = False


def read_graph(
    files: Mapping[str, Path],
    layout: Layout,
    vocabularies: tuple[Vocabulary, Vocabulary] | None = None,
) -> Graph:
    """Read a file for each split, in order, with (entity, relation) vocabularies."""
    entities, relations = vocabularies or (GrowingVocabulary(), GrowingVocabulary())
    splits, weights = {}, None
    headers: dict[Path, str | None] = {}

    def encoded(path: Path, weight_blocks: list[Floats] | None) -> Iterator[Triples]:
        waiting: list[tuple[Lines, list[pa.Array]]] = []
        for lines, header, columns in _read_columns(path, layout, 3 + (weight_blocks is not None)):
            headers[path] = header
            _check_headers(headers)
            waiting.append((lines, [_interleaved(columns[0], columns[2]), columns[1]]))
            # Each encoding hashes the names again, so it waits for enough lines to pay for that.
            if sum(len(lines) for lines, _ in waiting) >= len(entities.names) / 2:
                yield _encode(waiting, entities, relations)
                waiting = []
            if weight_blocks is not None:
                weight_blocks.append(_weights(lines, columns[3]))
        yield _encode(waiting, entities, relations)

    for split, path in files.items():
        weighted = layout.weights is Weights.READ and split == "train"
        weight_blocks: list[Floats] = []
        splits[split] = joined(encoded(path, weight_blocks if weighted else None))
        if split == "train" and not len(splits[split]):
            raise KgtrainError(f"{path} holds no triples")
        if weighted:
            weights = np.concatenate(weight_blocks)
    graph = Graph(entities.names, relations.names, splits, weights)
    quoted = graph.entities.filter(pc.match_substring_regex(graph.entities, _QUOTED))
    if len(quoted):
        log.warning(f"{len(quoted):,} names are in quotes, which are kept: {quoted[0].as_py()!r}")
    return graph


def _check_headers(orders: Mapping[Path, str | None]) -> None:
    bare = [path for path, order in orders.items() if order is None]
    reordered = [path for path, order in orders.items() if order not in (None, "hrt")]
    if bare and reordered:
        raise KgtrainError(
            f"the header of {reordered[0]} changes the order of the columns, and {bare[0]} has "
            "none: give every file a header"
        )


def _read_columns(
    path: Path, layout: Layout, width: int
) -> Iterator[tuple[Lines, str | None, list[pa.Array]]]:
    """Blocks of (head, relation, tail[, weight]) columns, with the order that a header gave."""
    order, is_first = None, True
    for lines in read_lines(path):
        trim = pc.utf8_trim_whitespace if layout.literal else pc.utf8_rtrim_whitespace
        fields = pc.split_pattern(trim(lines.text), layout.delimiter)
        _check_widths(lines, pc.list_value_length(fields).to_numpy(), layout, width)
        columns = [pc.list_element(fields, column) for column in range(width)]
        if not layout.literal:
            columns = _unquoted([pc.utf8_trim_whitespace(column) for column in columns])
        for column in columns:
            lines.refuse(pc.equal(column, ""), "an empty field")
        header = _header_order([column[0].as_py() for column in columns[:3]]) if is_first else None
        is_first = False
        if header and layout.literal:
            log.warning(
                f"{path}: the first line looks like a header, but DGL-KE's formats have none"
            )
        elif header:
            log.info(f"{path}: line {lines.numbers[0]} is a header, not a triple.")
            order, columns = header, [column[1:] for column in columns]
            lines = Lines(path, lines.text[1:], lines.numbers[1:])
        places = map((order or layout.order).index, "hrt")
        yield lines, order, [columns[place] for place in places] + columns[3:]


def _unquoted(columns: list[pa.Array]) -> list[pa.Array]:
    """Quotes around all three names are a writer's, such as R's. Any others are part of a name."""
    is_quoted = [pc.match_substring_regex(column, _QUOTED) for column in columns]
    all_quoted = reduce(pc.and_, is_quoted[:3])
    if not pc.any(all_quoted).as_py():
        return columns
    inner = (pc.replace_substring(pc.utf8_slice_codeunits(c, 1, -1), '""', '"') for c in columns)
    parts = zip(is_quoted, inner, columns, strict=True)
    return [pc.if_else(pc.and_(all_quoted, quoted), new, old) for quoted, new, old in parts]


def _check_widths(lines: Lines, widths: np.ndarray, layout: Layout, width: int) -> None:
    too_many = not layout.literal and widths > (3 if layout.weights is Weights.REFUSED else 4)
    bad = np.flatnonzero((widths < width) | too_many)
    if not len(bad):
        return
    index, found = int(bad[0]), widths[bad[0]]
    separator = "tabs" if layout.delimiter == "\t" else repr(layout.delimiter)
    problem = f"expected {width} fields separated by {separator}, found {found}"
    if found == 1:
        text = lines.text[index].as_py().strip()
        marks = [mark for mark in ",;|\t " if text.count(mark) in (2, 3)]
        fix = "set --delimiter" if layout.literal else "save the file as tab-separated text"
        problem += f" (if {marks[0]!r} separates them, {fix})" if marks else ""
        problem += " (if it is a title, remove it)" if lines.numbers[index] == 1 else ""
    elif found == 4:
        problem += " (remove any row numbers; for a weight, train with --has_edge_importance)"
    elif found == 3:
        problem += " (--has_edge_importance needs a weight in the fourth)"
    raise lines.error(index, problem)


def _header_order(fields: list[str]) -> str | None:
    """The order of columns that these fields name, if they are a header."""
    words = (
        re.sub(r"[ _](id|name|entity|type)$", "", field.lower().strip(' "')) for field in fields
    )
    order = "".join(_ROLES.get(word, "?") for word in words)
    return order if sorted(order) == sorted("hrt") else None


def _encode(
    blocks: Sequence[tuple[Lines, list[pa.Array]]], entities: Vocabulary, relations: Vocabulary
) -> Triples:
    """Each block has its ends, interleaved, and its relations."""
    bounds = np.cumsum([0, *(len(lines) for lines, _ in blocks)])
    triples = np.empty((bounds[-1], 3), np.int32)
    if not len(triples):
        return triples
    ends, kinds = map(_joined, zip(*(columns for _, columns in blocks), strict=True))
    triples[:, ::2] = entities.encode(ends).reshape(-1, 2)
    triples[:, 1] = relations.encode(kinds)
    for (lines, _), part in zip(blocks, np.split(triples, bounds[1:-1]), strict=True):
        lines.refuse(np.minimum(part[:, 0], part[:, 2]) < 0, entities.refusal)
        lines.refuse(part[:, 1] < 0, relations.refusal)
    return triples


def _interleaved(heads: pa.Array, tails: pa.Array) -> pa.Array:
    """Head, tail, head, tail: the order in which DGL-KE numbers entities."""
    return pa.concat_arrays([heads, tails]).take(np.arange(2 * len(heads)).reshape(2, -1).T.ravel())


def _joined(arrays: Sequence[pa.Array]) -> pa.ChunkedArray:
    return pa.chunked_array([array.cast(pa.large_string()) for array in arrays])


def _weights(lines: Lines, fields: pa.Array) -> Floats:
    fields = pc.utf8_trim_whitespace(fields)
    weights = pc.if_else(pc.match_substring_regex(fields, _NUMBER), fields, "0").cast(pa.float32())
    values: Floats = weights.to_numpy()
    lines.refuse(~(np.isfinite(values) & (values > 0)), "the weight must be a number above 0")
    return values
