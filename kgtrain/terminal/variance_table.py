"""The figures of `kgtrain diagnose`, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from kgtrain.terminal.rows import aligned
from kgtrain.variance import tables


def lines(found: Mapping[str, Any], by_position: bool = True) -> Iterator[str]:
    yield tables.title(found)
    positions = [tables.by_position(found, part) for part in found["parts"] if by_position]
    for rows in [*positions, tables.by_part(found), tables.by_change(found)]:
        yield ""
        yield from aligned([*rows], left={0})
    yield ""
    yield found["advice"]["text"]
