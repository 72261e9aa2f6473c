"""A table in parts: for each rank a file of its rows, and one of their ids."""

from collections.abc import Collection
from itertools import count, pairwise, takewhile
from pathlib import Path

import numpy as np

from kgtrain.core import files
from kgtrain.core.arrays import Floats, Readable, mapped, runs
from kgtrain.core.errors import require
from kgtrain.storage.shards import ListedPlacement

_LARGEST = 1e11  # a score sums products of three values, which beyond this may overflow


def part_names(table: str, rank: int) -> tuple[str, str]:
    """Of the files of a rank's rows, and of their ids."""
    return f"{table}.{rank}.npy", f"{table}.{rank}.ids.npy"


def parts_among(names: Collection[str], table: str) -> list[tuple[str, str]]:
    """The table's, by rank. It has none if it is in one file."""
    return [*takewhile(lambda own: own[0] in names, (part_names(table, k) for k in count()))]


class JoinedTable:
    """Read by slices, from files that have been verified."""

    dtype = np.dtype(np.float32)

    def __init__(self, folder: Path, parts: list[tuple[str, str]]) -> None:
        self._paths, self._headers, lengths = [folder / rows for rows, _ in parts], [], []
        for path in self._paths:
            with files.reading(path):
                rows = np.lib.format.open_memmap(path, mode="r")
            self._headers.append(rows.offset)
            lengths.append(len(rows))
        self.shape: tuple[int, ...] = sum(lengths), *rows.shape[1:]
        owners = np.full(len(self), -1, np.int16)
        for rank, (_, name) in enumerate(parts):
            with files.reading(folder / name):
                ids = mapped(folder / name)
                is_inside = len(ids) == lengths[rank] and ((ids >= 0) & (ids < len(self))).all()
                require(is_inside and (owners[ids] < 0).all(), "it has another part's ids")
                owners[ids] = rank
        self._placement = ListedPlacement(owners, len(parts))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Floats:
        ids = np.arange(*rows.indices(len(self)))
        owners, places = self._placement.owners(ids), self._placement.places(ids)
        out, order = (
            np.empty((len(ids), *self.shape[1:]), self.dtype),
            owners.argsort(kind="stable"),
        )
        row = np.dtype((self.dtype, self.shape[1:]))
        for start, stop in pairwise(runs(owners[order])):
            rank, place = owners[order[start]], places[order[start]]
            offset = self._headers[rank] + place * row.itemsize
            with files.reading(path := self._paths[rank]):  # a map would count as memory in use
                out[order[start:stop]] = np.fromfile(path, row, stop - start, offset=offset)
        return out


class Bounded:
    """A table whose rows are checked as they are read, since it may take long to read again."""

    def __init__(self, name: str, table: Readable) -> None:
        self._name, self._table, self.shape, self.dtype = name, table, table.shape, table.dtype

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, rows: slice) -> Floats:
        block = self._table[rows]
        require(
            -_LARGEST < block.min() <= block.max() < _LARGEST,  # a NaN fails too
            f"training diverged: the model's {self._name} are too large to score; lower --lr",
        )
        return block
