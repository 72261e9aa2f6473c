"""The gradients of one step: for each block, distinct ids and their summed gradients."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Mask, Rows
from kgtrain.kernels.buffers import matrix
from kgtrain.kernels.cpu import rows as kernels
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty


@dataclass(frozen=True)
class GradientSpec:
    table: str
    capacity: int  # the most distinct rows in a step
    width: int
    # Row-wise Adagrad sees a row once, not once for each time that it occurs.
    once: bool = False
    damping: float = 0.0  # of row-wise Adagrad's steps, where other workers' come at the same time


class GradientBlock:
    """Gradients of one table that Adagrad takes as one update.

    Beside each sum stands the sum of mean(g²) over the row's occurrences. That is what DGL-KE's
    Adagrad accumulates, so its published learning rates keep their meaning.
    """

    def __init__(self, spec: GradientSpec) -> None:
        self.spec = spec
        self._allocate(spec.capacity)

    def _allocate(self, capacity: int) -> None:
        self._count = np.zeros(1, np.int64)
        self.sums = matrix(capacity, self.spec.width)
        self.squares = np.zeros(capacity, np.float32)
        self._ids = np.zeros(capacity, np.int64)
        self._claimed = np.zeros(capacity, np.bool_)
        self._buckets = np.full(4 << capacity.bit_length(), -1, np.int64)

    def grow(self, more: int) -> None:
        """To hold so many more rows. What the other ranks will push has no useful bound."""
        ids, sums, squares = self.ids, self.sums, self.squares
        if len(ids) + more > len(self._ids):
            self._allocate(2 * (len(ids) + more))
            self.claim(ids)
            self.sums[: len(ids)], self.squares[: len(ids)] = sums[: len(ids)], squares[: len(ids)]

    @property
    def ids(self) -> Ids:
        """Indices into the table that the store opened, one for each row of `sums` in use."""
        return self._ids[: self._count[0]]

    def clear(self) -> None:
        self._count[0] = 0
        self._buckets.fill(-1)

    def claim(self, ids: Ids) -> tuple[Ids, Mask]:
        """Each id's row of `sums`, and whether it is the first there and so must overwrite it."""
        slots, first = np.empty(len(ids), np.int64), np.empty(len(ids), np.bool_)
        kernels.claim_slots(ids, self._buckets, self._ids, self._count, self._claimed, slots, first)
        return slots, first

    def reserve(self, ids: Ids) -> None:
        """Give rows to ids that will all be added. Threads may then do so, each for its own."""
        slots, first = self.claim(ids)
        self._claimed[slots[first]] = False

    def add(self, rows: Rows, gradients: Floats, penalty: Penalty = NO_PENALTY) -> float:
        """Add one gradient for each of `rows`, with that of a penalty, which is returned."""
        (table, ids), (slots, first) = rows, self.claim(rows.ids)
        return kernels.merge(gradients, table, ids, *penalty, slots, first, self.sums, self.squares)

    def absorb(self, other: "GradientBlock") -> Ids:
        """Add each of its sums, as one occurrence. Returns the rows of `sums` that they went to."""
        (slots, first), sums = self.claim(other.ids), other.sums
        places = np.arange(len(slots))
        kernels.merge(sums, sums, places, *NO_PENALTY, slots, first, self.sums, self.squares)
        return slots


# By name, in the order in which they are applied.
Gradients = dict[str, GradientBlock]
GradientSpecs = Mapping[str, GradientSpec]


def allocate(blocks: GradientSpecs) -> Gradients:
    return {name: GradientBlock(spec) for name, spec in blocks.items()}


def cleared(gradients: Gradients) -> Gradients:
    for block in gradients.values():
        block.clear()
    return gradients
