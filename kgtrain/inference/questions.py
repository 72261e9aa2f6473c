"""What is asked: names for the parts of a triple or a table of such queries, and the candidates."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import Column, Reading
from kgtrain.core.arrays import Ids, Triples, first_true
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.formats import open_table
from kgtrain.data.frames import table_in_memory
from kgtrain.data.graph import Graph, Names, places_of
from kgtrain.data.headers import role_of
from kgtrain.data.name_lists import ids_among, ids_of, looked_up
from kgtrain.data.strings import shown
from kgtrain.data.tables import TRIPLE, RowBlock, Table, Wanted

WHOLE = 3  # in the place of a missing column: the triple is to be judged
MOST_POOLED = 1_000_000
_MISSING, _UNKNOWN = "?", -2
_SAY_HOW = (
    "give --columns HEAD RELATION TAIL, by name or position and with ? for one that is not there, "
    "or call the columns so"
)


def names_and_labels(graph: Graph, are_relations: bool) -> tuple[Names, pa.Array | None]:
    if are_relations:
        return graph.relations, graph.relation_labels
    return graph.entities, graph.labels


def ids_named(graph: Graph, names: Sequence[str], are_relations: bool) -> Ids:
    known, labels = names_and_labels(graph, are_relations)
    kind = "relation" if are_relations else "entity"
    return ids_of(names, known, f"the model has no {kind}", labels)


def candidates_of(
    graph: Graph, names: Sequence[str] | None, types: Sequence[str] | None, are_relations: bool
) -> Ids | None:
    """Sorted, or None for all."""
    if are_relations:
        require(types is None, "--type is for entities, and a relation is asked for")
    known, labels = names_and_labels(graph, are_relations)
    ids = None if names is None else ids_among(names, known, "--candidates", labels)
    if types is None:
        return ids
    if graph.types is None:
        raise KgtrainError(
            "--type needs the entities' types: give --entity_types or --type_separator"
        )
    ids_of(types, graph.types.unique(), "the model has no type")
    is_typed = np.asarray(pc.is_in(graph.types, pa.array(types, graph.types.type)))
    ids = np.flatnonzero(is_typed) if ids is None else ids[is_typed[ids]]
    require(len(ids) > 0, "none of --candidates is of that --type")
    return ids


def described(graph: Graph, ids: np.ndarray, are_relations: bool) -> dict[str, list[Any]]:
    """By column. A relation's degree is its training triples. Without those, there is none."""
    texts = {"name": graph.entities, "label": graph.labels, "type": graph.types}
    if are_relations:
        texts = {"name": graph.relations, "label": graph.relation_labels, "type": None}
    found = {k: [""] * len(ids) if v is None else v.take(ids).to_pylist() for k, v in texts.items()}
    if "train" not in graph.splits:
        return {**found, "degree": [None] * len(ids)}
    return found | {"degree": (graph.sizes if are_relations else graph.degrees)[ids].tolist()}


def names_of(graph: Graph, triples: Triples) -> list[list[str]]:
    """Of the heads, of the relations, and of the tails."""
    names = graph.entities, graph.relations, graph.entities
    return [known.take(ids).to_pylist() for known, ids in zip(names, triples.T, strict=True)]


def labels_of(graph: Graph, names: Sequence[str], are_relations: bool) -> dict[str, str]:
    """Of those that have one."""
    _, labels = names_and_labels(graph, are_relations)
    if labels is None or not names:
        return {}
    found = labels.take(ids_named(graph, names, are_relations)).to_pylist()
    return {name: label for name, label in zip(names, found, strict=True) if label}


def as_rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def shortest(scores: np.ndarray) -> list[float]:
    """float32 values, without the digits that float64 would add."""
    return [float(str(score)) for score in scores.astype(np.float32)]


class Questions(NamedTuple):
    """Each is a pool of queries that lack one column. What stands there is 0."""

    pools: Triples  # (questions, queries of each, 3)
    columns: Ids
    numbers: Ids | None = None  # of their rows, from 1, if some of those were passed over
    is_whole_graph: bool = False  # so there is one list, of the likeliest answers to any of them


def pooled(graph: Graph, parts: Sequence[Sequence[str] | None]) -> Questions:
    """Every combination of these heads, relations and tails, of which one may be None."""
    missing = [column for column, names in enumerate(parts) if names is None]
    require(
        len(missing) < 2,
        "give two or three of --head, --relation and --tail, or --relation alone, or --queries",
    )
    ids = [
        [0] if names is None else ids_named(graph, [*dict.fromkeys(names)], column == 1)
        for column, names in enumerate(parts)
    ]
    count = len(ids[0]) * len(ids[1]) * len(ids[2])
    require(0 < count <= MOST_POOLED, f"the names must make 1 to {MOST_POOLED:,} combinations")
    triples = np.stack(np.meshgrid(*ids, indexing="ij"), -1, dtype=np.int32).reshape(-1, 3)
    if missing:
        return Questions(triples[None], np.array(missing))
    return Questions(triples[:, None], np.full(count, WHOLE))


def whole_triples(graph: Graph, rows: Sequence[Sequence[str]]) -> Questions:
    ids = [ids_named(graph, names, k == 1) for k, names in enumerate(zip(*rows, strict=True))]
    return Questions(np.stack(ids, -1, dtype=np.int32)[:, None], np.full(len(rows), WHOLE))


def of_relations(graph: Graph, names: Sequence[str]) -> Questions:
    """Those of every head that training has met."""
    require("train" in graph.splits, "--relation alone needs the known facts: give them as --data")
    relations = np.unique(ids_named(graph, names, are_relations=True))
    heads = np.flatnonzero(graph.degrees)
    triples = np.stack(np.broadcast_arrays(heads, relations[:, None], 0), -1, dtype=np.int32)
    return Questions(triples.reshape(-1, 1, 3), np.full(triples.size // 3, 2), is_whole_graph=True)


def tabled(graph: Graph, source: Any, reading: Reading, skips_unknown: bool = False) -> Questions:
    """A question for each row of a file, or of a table in memory."""
    require(len(reading.columns or TRIPLE) == 3, f"for queries, {_SAY_HOW}")
    if isinstance(source, str | os.PathLike):
        with open_table(Path(source), reading, lambda row: _is_header(row, reading)) as table:
            return _of_table(graph, table, reading, skips_unknown)
    return _of_table(graph, table_in_memory("the queries", source), reading, skips_unknown)


def _of_table(graph: Graph, table: Table, reading: Reading, skips_unknown: bool) -> Questions:
    blocks: list[Triples] = []
    wanted = _wanted(graph, table, reading)
    is_unsure = reading.header is None and table.is_text and wanted.after < 0
    for block in filter(len, table.read(wanted)):
        blocks.append(_encoded(graph, block, skips_unknown, is_unsure and not blocks))
        if len(blocks) == 1:
            first = {role: fields[0].as_py() for role, fields in block.columns.items()}
            parts = (f"{role} {shown(first.get(role) or _MISSING, 50)}" for role in TRIPLE)
            log.info(f"{block.place} {block.numbers[0]} is read as {', '.join(parts)}.")
    require(bool(blocks), f"{table.name} holds no queries")
    triples = np.concatenate(blocks)
    numbers = 1 + np.flatnonzero(is_known := triples.min(axis=1) > _UNKNOWN)
    if (first_unknown := first_true(~is_known)) is not None:
        log.warning(
            f"{np.sum(~is_known):,} of the {len(triples):,} queries have a name that the model "
            f"lacks, and get no rows; the first is query {first_unknown + 1:,}"
        )
        triples = triples[is_known]
    columns = np.where((triples < 0).any(axis=1), triples.argmin(axis=1), WHOLE)
    return Questions(triples.clip(min=0)[:, None], columns, numbers)


def _by_words(header: list[str]) -> dict[str, int]:
    """A column that is called head wins over one that is called source."""
    places: dict[str, int] = {}
    for role in TRIPLE:
        found = [place for place, name in enumerate(header) if name.lower() == role]
        found = found or [place for place, name in enumerate(header) if role_of(name) == role]
        places |= {role: found[0]} if len(found) == 1 else {}
    return places if len(places) > 1 else {}


def _is_header(row: list[str], reading: Reading) -> bool:
    return bool(_by_words(row) or {*row} & {c for c in reading.columns or () if _is_name(c)})


def _is_name(column: Column) -> bool:
    return isinstance(column, str) and not column.isdecimal() and column != _MISSING


def _wanted(graph: Graph, table: Table, reading: Reading) -> Wanted:
    fields, after, width = table.names or [], -1, len(table.names or [])
    if not (is_header := bool(fields)):
        require(bool(rows := table.first_rows), f"{table.name} holds no queries")
        number, fields = first = next((row for row in rows if row.width > 1), rows[0])
        # An entity may be called "source", but then it is the model's.
        is_query = places_of(pa.array(fields, graph.entities.type), graph.entities).is_valid()
        is_header = _is_header(fields, reading) and not is_query.true_count
        is_header = is_header if reading.header is None else reading.header
        after, width = number if is_header else -1, first.width
    advice = f"{table.name} has {', '.join(shown(field, 40) for field in fields[:20])}: {_SAY_HOW}"
    if reading.columns:
        places = {}
        for role, column in zip(TRIPLE, reading.columns, strict=True):
            if _is_name(column):
                require(is_header and column in fields, f"no column is called {column!r}; {advice}")
                places[role] = fields.index(str(column))
            elif column != _MISSING:
                places[role] = int(column) - isinstance(column, str)
        require(len(places) > 1 and {*places.values()} <= {*range(len(fields))}, advice)
    elif is_header and (places := _by_words(fields)):
        require(len(places) in (3, width), advice)  # another column may hold the third part
    else:
        require(len(fields) >= 3 >= width, advice)
        places = dict(zip(TRIPLE, range(3), strict=True))
    return Wanted(places, after, max(places.values()) + 1, len(fields))


def _encoded(graph: Graph, block: RowBlock, skips_unknown: bool, may_have_header: bool) -> Triples:
    """With -1 for what is asked."""
    triples = np.full((len(block), 3), -1, np.int32)
    for role, fields in block.only(*TRIPLE).columns.items():
        column = TRIPLE.index(role)
        ids = looked_up(fields, *names_and_labels(graph, column == 1))
        is_unknown = (ids < 0) & ~np.asarray(pc.is_in(fields, pa.array(["", _MISSING])))
        if (index := first_true(is_unknown)) is not None and not skips_unknown:
            try:
                ids_named(graph, [fields[index].as_py()], column == 1)
            except KgtrainError as error:
                place = f"{block.place} {block.numbers[index]}"
                advice = "--skip_unknown passes over it"
                if may_have_header and index == 0:
                    advice = f"If this row is a header, add --header. Otherwise {advice}"
                raise KgtrainError(f"{place}: {error}. {advice}") from None
        triples[:, column] = np.where(is_unknown, _UNKNOWN, ids)
    block.refuse((triples == -1).sum(axis=1) > 1, "only one part of a query can be missing")
    return triples
