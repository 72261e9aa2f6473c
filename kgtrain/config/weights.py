"""A score module's tensors, which lie one after another in a table of weights and one of buffers.

As a table, the weights are shared, sharded, updated and checkpointed like any other rows.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kgtrain.core.errors import require

WEIGHTS, BUFFERS = "module_weights", "module_buffers"
_WIDTH = 1024
_MOST_WHOLE = 2**24  # up to which a float32 holds every whole number
_WHOLE_TYPES = "bool", "uint8", "int8", "int16", "int32", "int64"


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    table: str  # WEIGHTS if it is trained, and else BUFFERS


Layout = tuple[Entry, ...]  # sorted


def rows_for(values: int) -> tuple[int, int]:
    """The shape in which flat values are kept, so that files are written in blocks."""
    return -(-values // _WIDTH), _WIDTH


def tensors_of(module: Any) -> dict[str, Any]:
    """Its state. A tensor that has several names comes under the first."""
    named = reversed(module.state_dict(keep_vars=True).items())
    return dict({id(tensor): (name, tensor) for name, tensor in named}.values())


def layout_of(module: Any) -> Layout:
    entries = []
    for name, tensor in tensors_of(module).items():
        dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
        is_whole = dtype in _WHOLE_TYPES
        is_whole = is_whole and (tensor.is_meta or bool((tensor.long().abs() <= _MOST_WHOLE).all()))
        require(
            dtype == "float32" or is_whole,
            f"score's {name} is {dtype}, but a module may keep only float32 tensors, and whole "
            f"numbers up to {_MOST_WHOLE:,}",
        )
        table = WEIGHTS if tensor.requires_grad else BUFFERS
        entries.append(Entry(name, tuple(tensor.shape), dtype, table))
    return tuple(sorted(entries))


def shapes_of(layout: Layout) -> dict[str, tuple[int, int]]:
    """Of those of the two tables that it needs."""
    sizes = {table: 0 for table in (WEIGHTS, BUFFERS) if any(e.table == table for e in layout)}
    for entry in layout:
        sizes[entry.table] += math.prod(entry.shape)
    return {table: rows_for(max(size, 1)) for table, size in sizes.items()}


def views(layout: Layout, tables: Mapping[str, Any]) -> Iterator[tuple[Entry, Any]]:
    """The float32 part of each entry, for those of the tables that are given."""
    starts = dict.fromkeys(tables, 0)
    for entry in (entry for entry in layout if entry.table in tables):
        start, starts[entry.table] = (
            starts[entry.table],
            starts[entry.table] + math.prod(entry.shape),
        )
        yield (
            entry,
            tables[entry.table].reshape(-1)[start : starts[entry.table]].reshape(entry.shape),
        )


def packed(layout: Layout, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tables, from NumPy arrays by name."""
    import numpy as np

    tables = {name: np.zeros(shape, np.float32) for name, shape in shapes_of(layout).items()}
    for entry, view in views(layout, tables):
        view[...] = tensors[entry.name]
    return tables


def unpacked(layout: Layout, tables: Mapping[str, Any]) -> dict[str, Any]:
    return {entry.name: view.astype(entry.dtype) for entry, view in views(layout, tables)}
