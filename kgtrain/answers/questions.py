"""What `predict` is asked: names for the parts of a triple, or a table of such queries."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.arrays import Ids, Triples, first_true
from kgtrain.data.formats import open_table
from kgtrain.data.frames import table_in_memory
from kgtrain.data.graph import Graph, places_of
from kgtrain.data.headers import role_of
from kgtrain.data.lines import shown
from kgtrain.data.name_lists import ids_of
from kgtrain.data.reading import Reading
from kgtrain.data.tables import TRIPLE, Block, Table, Wanted
from kgtrain.sections import require

WHOLE = 3  # in the place of a missing column: the triple is to be judged
MOST_POOLED = 1_000_000
_MISSING = "?"


class Questions(NamedTuple):
    """Each is a pool of queries that lack one column. What stands there is 0."""

    pools: Triples  # (questions, queries of each, 3)
    columns: Ids


def _ids(graph: Graph, column: int, names: Sequence[str], place: str = "") -> Ids:
    if column == 1:
        return ids_of(names, graph.relations, f"{place}the model has no relation")
    return ids_of(names, graph.entities, f"{place}the model has no entity", graph.labels)


def pooled(graph: Graph, parts: Sequence[Sequence[str] | None]) -> Questions:
    """Every combination of these heads, relations and tails, of which one may be None."""
    missing = [column for column, names in enumerate(parts) if names is None]
    require(len(missing) < 2, "give two or three of --head, --relation and --tail, or --queries")
    ids = [
        [0] if names is None else _ids(graph, column, [*dict.fromkeys(names)])
        for column, names in enumerate(parts)
    ]
    count = len(ids[0]) * len(ids[1]) * len(ids[2])
    require(0 < count <= MOST_POOLED, f"the names must make 1 to {MOST_POOLED:,} combinations")
    triples = np.stack(np.meshgrid(*ids, indexing="ij"), -1, dtype=np.int32).reshape(-1, 3)
    if missing:
        return Questions(triples[None], np.array(missing))
    return Questions(triples[:, None], np.full(count, WHOLE))


def tabled(graph: Graph, source: Any, reading: Reading) -> Questions:
    """A question for each row of a file, or of a table in memory."""
    if isinstance(source, str | os.PathLike):
        table = open_table(Path(source), reading, lambda row: bool(_places(row)))
    else:
        table = table_in_memory("the queries", source)
    blocks = [_encoded(graph, block) for block in table.read(_wanted(graph, table, reading))]
    require(any(map(len, blocks)), f"{table.name} holds no queries")
    triples = np.concatenate(blocks)
    columns = np.where((triples < 0).any(axis=1), triples.argmin(axis=1), WHOLE)
    return Questions(triples.clip(min=0)[:, None], columns)


def _places(header: list[str]) -> dict[str, int]:
    roles = [*map(role_of, header)]
    named = [role for role in roles if role]
    is_header = len(named) == len({*named}) >= 2
    return {role: roles.index(role) for role in named} if is_header else {}


def _wanted(graph: Graph, table: Table, reading: Reading) -> Wanted:
    if table.names:
        header, after = table.names, -1
    else:
        require(bool(table.first_rows), f"{table.name} holds no queries")
        rows = table.first_rows
        after, header = first = next((row for row in rows if row.width > 1), rows[0])
        # An entity may be called "source", but then it is the model's.
        is_query = places_of(pa.array(header, graph.entities.type), graph.entities).is_valid()
        is_header = bool(_places(header)) and not is_query.true_count
        if not (is_header if reading.header is None else reading.header):
            require(
                len(header) >= 3 >= first.width,
                f"{table.name}: a query is a head, a relation and a tail, with ? for the one that "
                "is asked for. Other columns need a header, such as head,relation: "
                + ", ".join(shown(field, 40) for field in header[:6]),
            )
            return Wanted(dict(zip(TRIPLE, range(3), strict=True)), -1, 3, 3)
    places = _places(header)
    require(
        bool(places) or len(header) == 3,
        f"{table.name}: call two or three of its columns head, relation and tail",
    )
    places = places or dict(zip(TRIPLE, range(3), strict=True))
    return Wanted(places, after, max(places.values()) + 1, len(header))


def _encoded(graph: Graph, block: Block) -> Triples:
    """With -1 for what is asked."""
    triples = np.full((len(block), 3), -1, np.int32)
    for role, fields in block.columns.items():
        column = TRIPLE.index(role)
        known = graph.relations if column == 1 else graph.entities
        ids = places_of(fields.cast(known.type), known).fill_null(-1).to_numpy()
        is_asked = np.asarray(pc.is_in(fields, pa.array(["", _MISSING])))
        if (index := first_true((ids < 0) & ~is_asked)) is not None:
            _ids(graph, column, [fields[index].as_py()], f"{block.place} {block.numbers[index]}: ")
        triples[:, column] = ids
    block.refuse((triples < 0).sum(axis=1) > 1, "only one part of a query can be missing")
    return triples
