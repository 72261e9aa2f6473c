"""Names for the array types that the package passes around."""

from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
# (n, 3): head, relation, tail. Half the size of Ids, since a graph's edges rival its tables.
Triples = NDArray[np.int32]

# The end of a triple that is asked for: its *answer*. The other end is its *anchor*.
Side = Literal["tail", "head"]
SIDES: tuple[Side, Side] = ("tail", "head")
OTHER_SIDE: dict[Side, Side] = {"tail": "head", "head": "tail"}
ANCHOR_COLUMN: dict[Side, int] = {"tail": 0, "head": 2}
ANSWER_COLUMN: dict[Side, int] = {"tail": 2, "head": 0}
SIDE_OF = {column: side for side, column in ANSWER_COLUMN.items()}
RELATION_COLUMN = 1


class Sliced(Protocol):
    """An array, or a stand-in for one that lies elsewhere, to be read and written by slices."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Any: ...

    def __setitem__(self, rows: slice, values: Any, /) -> None: ...

    def min(self) -> Any: ...

    def max(self) -> Any: ...


class Rows(NamedTuple):
    """Some rows of a table, in place: row i is `table[ids[i]]`."""

    table: Floats
    ids: Ids

    def part(self, positions: slice | Ids) -> "Rows":
        return Rows(self.table, self.ids[positions])


def answered(queries: Triples, column: int, answers: ArrayLike) -> Triples:
    triples = queries.copy()
    triples[:, column] = answers
    return triples


def runs(values: Ids) -> Ids:
    """The bounds of each run of equal values: run k is `values[bounds[k] : bounds[k + 1]]`."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.concatenate([[0], changes, [len(values)]])


def spans(starts: Ids, counts: Ids) -> tuple[Ids, Ids]:
    """Every (k, place) with the place among the `counts[k]` from `starts[k]` on."""
    places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.repeat(np.arange(len(starts)), counts), places


def matches(ordered: Ids, values: Ids) -> tuple[Ids, Ids]:
    """Every (k, place) at which a sorted array has `values[k]`."""
    starts = np.searchsorted(ordered, values)
    return spans(starts, np.searchsorted(ordered, values, "right") - starts)


def scrambled(values: np.ndarray) -> np.ndarray:
    """A hash of each uint64: SplitMix64's. Checkpoints rely on its staying the same."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def find(ordered: Ids, values: Ids) -> tuple[Ids, np.ndarray]:
    """The place of each value in a sorted array, and whether it is there."""
    places = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return places, ordered[places] == values


def first_true(mask: ArrayLike) -> int | None:
    places = np.flatnonzero(np.asarray(mask))
    return int(places[0]) if len(places) else None
