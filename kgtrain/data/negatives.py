"""Triples that each come with the false heads and tails to rank them against."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import SIDES
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import reading
from kgtrain.data.graph import Graph, Negatives
from kgtrain.data.tables import TRIPLE

_FORM = "head, relation and tail, with a list of names in head_neg, in tail_neg or in both"


def read_negatives(source: Any, split: str) -> Graph:
    """From a file of JSON Lines or Parquet, or an object that Arrow takes for a table."""
    is_path = isinstance(source, str | os.PathLike)
    with reading(source if is_path else "the negatives"):
        table = _of_file(Path(source)) if is_path else _of_object(source)
        names = [field.name for field in table.schema if not pa.types.is_null(field.type)]
        for odd in {name for name in names if "neg" in name.lower()} - {"head_neg", "tail_neg"}:
            raise KgtrainError(f"it has {odd!r}, and a row must have {_FORM}")
        sides = [side for side in SIDES if f"{side}_neg" in names]
        require(bool(sides) and {*TRIPLE} <= {*table.column_names}, f"a row must have {_FORM}")
        require(len(table) > 0, "it has no triples")
        heads, relations, tails = (_names(table[name], name) for name in TRIPLE)
        lists = {side: table[f"{side}_neg"] for side in sides}
        for side, own in lists.items():
            is_list = pa.types.is_nested(own.type) and hasattr(own.type, "value_type")
            require(is_list, f"its {side}_neg must be lists of names, and is {own.type}")
        flat = [_names(pc.list_flatten(own), f"{side}_neg") for side, own in lists.items()]
    entities = pa.concat_arrays([heads, tails, *flat]).dictionary_encode()
    ids = np.split(entities.indices.to_numpy(), np.cumsum([*map(len, [heads, tails, *flat])])[:-1])
    kinds, negatives = relations.dictionary_encode(), {}
    for (side, own), listed in zip(lists.items(), ids[2:], strict=True):
        lengths = pc.list_value_length(own).fill_null(0).to_numpy()
        negatives[side] = Negatives(np.append(0, lengths.cumsum()), listed)
    splits = {split: np.stack([ids[0], kinds.indices.to_numpy(), ids[1]], axis=1)}
    return Graph(entities.dictionary, kinds.dictionary, splits, negatives={split: negatives})


def _of_file(path: Path) -> pa.Table:
    from pyarrow import parquet

    if path.suffix.lower() in (".parquet", ".pq"):
        return parquet.read_table(path)
    rows = []
    with open(path, encoding="utf-8-sig") as file:  # Arrow's reader would make dates of some names
        for number, line in enumerate(file, 1):
            with reading(f"line {number:,} as JSON Lines"):
                rows += [json.loads(line)] if line.strip() else []
    return _of_object(rows)


def _of_object(source: Any) -> pa.Table:
    if isinstance(source, Mapping):  # whose negatives may be matrices
        require(not isinstance(source.get("head"), str | int), "give a list of rows, not one row")
        return pa.table({name: [*own] for name, own in source.items()})
    if type(source) is not list:
        return pa.table(source)
    require({*map(type, source)} == {dict}, f"it must have rows, each with {_FORM}")
    return pa.Table.from_struct_array(pa.array(source))


def _names(column: pa.ChunkedArray, name: str) -> pa.Array:
    require(not column.null_count, f"some {name} is missing")
    is_number = pa.types.is_floating(column.type) or pa.types.is_temporal(column.type)
    require(
        not (is_number or pa.types.is_nested(column.type)),
        f"its {name} is {column.type}, not names",
    )
    return column.cast(pa.large_string()).combine_chunks()
