"""Which rank owns each row of a table, and where among its own rows it keeps it."""

import numpy as np
from numpy.typing import NDArray

from kgtrain.arrays import Ids
from kgtrain.blocks import blocks_of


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
