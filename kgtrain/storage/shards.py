"""A rank's part of a table: which rows it owns, and buffers for copies of the others'.

Both lie in one array, so a step reads its own rows in place, and kernels cannot tell them apart.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import Floats, Ids, Mask, SharedArray, Side, blocks_of
from kgtrain.data.edges import Edges
from kgtrain.data.partitions import random_owners, turn_of
from kgtrain.storage.tables import EmbeddingTable

# Steps take the first two buffers in turn, so that one fills while the other is read.
_BUFFERS, RANKING_BUFFER = 3, 2


class Route(NamedTuple):
    """Rows that travel between this rank and the others, rank by rank."""

    counts: Ids  # for each rank
    places: Ids  # in their owners' arrays

    @classmethod
    def of(cls, keys: Ids, ranks: int) -> Self:
        """To the owners of the rows with these `Shard.keys`, which are in their order."""
        return cls(np.bincount(keys >> 32, minlength=ranks), keys & 0xFFFFFFFF)


class Placement:
    """Rows go to the ranks at random and evenly, by a rule that takes no memory.

    Under any placement, a rank keeps its rows in the order of their ids.
    """

    def __init__(self, rows: int, ranks: int) -> None:
        self.rows, self.ranks = rows, ranks

    def owners(self, ids: Ids) -> Ids:
        return random_owners(ids, self.ranks)

    def places(self, ids: Ids) -> Ids:
        return ids // self.ranks

    def ids(self, rank: int, places: Ids) -> Ids:
        """Of that rank's rows."""
        return places * self.ranks + (rank - turn_of(places)) % self.ranks

    def count(self, rank: int) -> int:
        whole = self.rows // self.ranks
        return whole + int(self.ids(rank, np.array([whole]))[0] < self.rows)


class ListedPlacement(Placement):
    """By a list of every row's owner."""

    def __init__(self, owners: NDArray[np.int16], ranks: int) -> None:
        super().__init__(len(owners), ranks)
        self._owners, self._places = owners, np.empty(len(owners), np.int32)
        self._counts = np.zeros(ranks, np.int64)
        for block, places in zip(blocks_of(owners), blocks_of(self._places), strict=True):
            counts = np.bincount(block, minlength=ranks)
            offsets = np.repeat(self._counts - (counts.cumsum() - counts), counts)
            places[np.argsort(block, kind="stable")] = np.arange(len(block)) + offsets
            self._counts += counts

    def owners(self, ids: Ids) -> Ids:
        return self._owners[ids].astype(np.int64)

    def places(self, ids: Ids) -> Ids:
        return self._places[ids].astype(np.int64)

    def ids(self, rank: int, places: Ids) -> Ids:
        return np.flatnonzero(self._owners == rank)[places]

    def count(self, rank: int) -> int:
        return int(self._counts[rank])


class Locality(NamedTuple):
    """A rank whose edges are those that have its rows for their answers, on each side.

    Its rows are a random sample of the entities. So they can stand for all as negatives, and since
    the answers are among them too, nothing is gained by learning which rank has a row.
    """

    placement: Placement
    share: float  # of the negatives that are its rows
    edges: Mapping[Side, Edges]
    degrees: Mapping[Side, np.ndarray]  # of the answers in the whole graph, where the loss asks
    all_edges: int


class Shard:
    """The rank's own rows, and then buffers of `buffer_rows` each."""

    def __init__(
        self, spec: TableSpec, placement: Placement, rank: int, row_wise: bool, buffer_rows: int
    ) -> None:
        self.spec, self.placement, self.rank = spec, placement, rank
        self._own, self._buffer_rows = placement.count(rank), buffer_rows
        self._cached = np.zeros(_BUFFERS * buffer_rows, np.int64)  # the copies' keys
        rows = self._height()
        self.is_foreign = np.ones(rows, np.bool_)
        self.is_foreign[self.own_places] = False
        # An update passes over frozen rows, and so leaves the copies to their owners.
        table = EmbeddingTable.zeros(replace(spec, rows=rows), row_wise)
        self.table = replace(table, frozen=SharedArray.copy_of(self.is_foreign))

    def _height(self) -> int:
        return self._own + len(self._cached)

    @property
    def values(self) -> Floats:
        return self.table.values.array

    @property
    def trained(self) -> Floats:
        """A run of rows that has all the rank's own."""
        return self.values[: self._own]

    @property
    def own_ids(self) -> NDArray[np.int32]:
        return self.placement.ids(self.rank, np.arange(self._own)).astype(np.int32)

    @property
    def own_places(self) -> slice | Ids:
        return slice(self._own)

    def places(self, ids: Ids) -> Ids:
        """Where these rows lie in their owners' arrays."""
        return self.placement.places(ids)

    def keys(self, ids: Ids) -> Ids:
        """Each row's owner and its place there, as one number that sorts by them."""
        return self.placement.owners(ids) << 32 | self.places(ids)

    def cache(self, keys: Ids, buffer: int) -> Ids:
        """Places in this array for copies of foreign rows. They evict the buffer's last ones."""
        start = buffer * self._buffer_rows
        self._cached[start : start + self._buffer_rows][: len(keys)] = keys
        return self._own + start + np.arange(len(keys))

    def cached_at(self, places: Ids) -> Ids:
        """The keys of the copies in these places."""
        return self._cached[places - self._own]

    def own_among(self, ids: Ids) -> Ids:
        return ids[self.placement.owners(ids) == self.rank]

    def freeze(self, is_frozen: Callable[[Ids], Mask]) -> None:
        self.table.frozen.array[self.own_places] = is_frozen(self.own_ids.astype(np.int64))


class Replica(Shard):
    """The whole of a small table. A foreign row is as fresh as the last pull that asked for it."""

    def _height(self) -> int:
        return self.spec.rows

    @property
    def trained(self) -> Floats:
        return self.values

    @property
    def own_places(self) -> slice | Ids:
        return self.own_ids.astype(np.int64)

    def places(self, ids: Ids) -> Ids:
        return ids

    def cache(self, keys: Ids, buffer: int) -> Ids:
        return Route.of(keys, self.placement.ranks).places

    def cached_at(self, places: Ids) -> Ids:
        return self.keys(places)


Shards = Mapping[str, Shard]
