"""A rank's part of a table: which rows it owns, and room for copies of the others'.

Both lie in one array, so a step reads its own rows in place, and kernels cannot tell them apart.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import ROWS_AT_ONCE, Floats, Ids, SharedArray, blocks_of
from kgtrain.storage.tables import EmbeddingTable

# Rooms for copies. Steps take the first two in turn, so that one fills while the other is read.
ROOMS, RANKING_ROOM = 3, 2


class Placement:
    """Rows are dealt out in turn, which takes no memory and spreads the frequent ones.

    Under any placement, a rank keeps its rows in the order of their ids.
    """

    def __init__(self, rows: int, ranks: int) -> None:
        self.rows, self.ranks = rows, ranks

    def owners(self, ids: Ids) -> Ids:
        return ids % self.ranks

    def places(self, ids: Ids) -> Ids:
        return ids // self.ranks

    def count(self, rank: int) -> int:
        return len(range(rank, self.rows, self.ranks))


class ListedPlacement(Placement):
    """By a list of every row's owner."""

    def __init__(self, owners: NDArray[np.int16], ranks: int) -> None:
        super().__init__(len(owners), ranks)
        self._owners, self._places = owners, np.empty(len(owners), np.int32)
        self._counts = np.zeros(ranks, np.int64)
        for block, places in zip(blocks_of(owners), blocks_of(self._places), strict=True):
            counts = np.bincount(block, minlength=ranks)
            shifts = np.repeat(self._counts - (counts.cumsum() - counts), counts)
            places[np.argsort(block, kind="stable")] = np.arange(len(block)) + shifts
            self._counts += counts

    def owners(self, ids: Ids) -> Ids:
        return self._owners[ids].astype(np.int64)

    def places(self, ids: Ids) -> Ids:
        return self._places[ids].astype(np.int64)

    def count(self, rank: int) -> int:
        return int(self._counts[rank])


class Shard:
    """The rank's own rows, and then rooms of `room` rows each."""

    def __init__(
        self, spec: TableSpec, placement: Placement, rank: int, row_wise: bool, room: int
    ) -> None:
        self.spec, self.placement, self.rank = spec, placement, rank
        self._own, self._room = placement.count(rank), room
        self._copied = np.zeros(ROOMS * room, np.int64)
        rows = self._height()
        self.is_foreign = np.ones(rows, np.bool_)
        for ids in self._own_ids():
            self.is_foreign[self.places(ids)] = False
        # An update passes over frozen rows, and so leaves the copies to their owners.
        frozen = SharedArray.copy_of(self.is_foreign)
        self.table = replace(
            EmbeddingTable.zeros(replace(spec, rows=rows), row_wise), frozen=frozen
        )

    def _height(self) -> int:
        return self._own + len(self._copied)

    @property
    def values(self) -> Floats:
        return self.table.values.array

    @property
    def trained(self) -> Floats:
        """A run of rows that has all the rank's own."""
        return self.values[: self._own]

    def places(self, ids: Ids) -> Ids:
        """Where these rows lie in their owners' arrays."""
        return self.placement.places(ids)

    def lodge(self, ids: Ids, room: int) -> Ids:
        """Places in this array for copies of foreign rows. They evict the room's last ones."""
        start = room * self._room
        self._copied[start : start + self._room][: len(ids)] = ids
        return self._own + start + np.arange(len(ids))

    def copied_at(self, places: Ids) -> Ids:
        """The ids of the copies in these places."""
        return self._copied[places - self._own]

    def own_among(self, ids: Ids) -> Ids:
        return ids[self.placement.owners(ids) == self.rank]

    def freeze(self, is_frozen: Callable[[Ids], NDArray[np.bool_]]) -> None:
        for ids in self._own_ids():
            self.table.frozen.array[self.places(ids)] = is_frozen(ids)

    def _own_ids(self) -> "map[Ids]":
        rows = self.spec.rows
        starts = range(0, rows, ROWS_AT_ONCE)
        return map(self.own_among, (np.arange(k, min(k + ROWS_AT_ONCE, rows)) for k in starts))


class Replica(Shard):
    """The whole of a small table. A foreign row is as fresh as the last pull that asked for it."""

    def _height(self) -> int:
        return self.spec.rows

    @property
    def trained(self) -> Floats:
        return self.values

    def places(self, ids: Ids) -> Ids:
        return ids

    def lodge(self, ids: Ids, room: int) -> Ids:
        return ids

    def copied_at(self, places: Ids) -> Ids:
        return places
