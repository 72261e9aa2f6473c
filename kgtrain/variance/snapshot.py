"""A megabatch's gradients at one point, and the correction that they give to later ones."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from kgtrain.arrays import Ids
from kgtrain.kernels.variance import correct
from kgtrain.store.gradients import Block, BlockSpec, Gradients, allocate, cleared

ByTable = dict[str, Block]
# Adds the gradients of the megabatch's batch of that number.
Slope = Callable[[int, Gradients], object]


def folded(gradients: Gradients) -> ByTable:
    """Move all of each table's gradients into its last block."""
    last = {block.spec.table: block for block in gradients.values()}
    for block in gradients.values():
        if block is not last[block.spec.table]:
            last[block.spec.table].absorb(block)
            block.clear()
    return last


def _last(blocks: Mapping[str, BlockSpec]) -> dict[str, BlockSpec]:
    return {spec.table: spec for spec in blocks.values()}


def gradient_bytes(blocks: Mapping[str, BlockSpec]) -> int:
    return sum(4 * spec.capacity * spec.width for spec in _last(blocks).values())


class Total:
    """The sum of up to `count` gradients, for tables of so many `rows`."""

    def __init__(
        self, blocks: Mapping[str, BlockSpec], rows: Mapping[str, int], count: int
    ) -> None:
        self.sums: ByTable = {
            table: Block(replace(spec, capacity=min(rows[table], count * spec.capacity)))
            for table, spec in _last(blocks).items()
        }
        # Of the gradients that touch each row of the sums.
        self.counts = {t: np.zeros(b.spec.capacity, np.float32) for t, b in self.sums.items()}

    def clear(self) -> None:
        for table, block in self.sums.items():
            block.clear()
            self.counts[table].fill(0)

    def add(self, gradient: ByTable) -> None:
        for table, block in gradient.items():
            self.counts[table][self.sums[table].absorb(block)] += 1

    def slots(self, table: str, ids: Ids) -> Ids:
        return self.sums[table].claim(ids)[0]


class Snapshot:
    """v = g(x) - g(snapshot) + the mean of g(snapshot) over the batches that touch the row.

    Unless it `keeps` each batch's gradient, it computes that again when it is needed.
    """

    def __init__(
        self, blocks: dict[str, BlockSpec], rows: Mapping[str, int], count: int, keeps: bool
    ) -> None:
        self.total, self._count, self._keeps = Total(blocks, rows, count), count, keeps
        spare, last = allocate(blocks), {spec.table: name for name, spec in blocks.items()}
        self._rooms = [
            spare | {name: Block(blocks[name]) for name in last.values()}
            for _ in range(count if keeps else 1)
        ]

    def take(self, slope: Slope) -> None:
        """Unless it keeps them, `slope` must give the same gradients until the next call."""
        self._slope, self._kept = slope, []
        self.total.clear()
        for number in range(self._count):
            self._kept.append(self._computed(number))
            self.total.add(self._kept[-1])

    def _computed(self, number: int) -> ByTable:
        self._slope(number, room := cleared(self._rooms[number * self._keeps]))
        return folded(room)

    def correct(self, number: int, gradients: Gradients) -> None:
        """Those of the batch of that number, in place."""
        if self._count == 1:  # nothing would change, but that a row's updates became one
            return
        then = self._kept[number] if self._keeps else self._computed(number)
        for table, block in folded(gradients).items():
            assert np.array_equal(block.ids, then[table].ids), "a batch meets its rows in one order"
            sums, slots = self.total.sums[table].sums, self.total.slots(table, block.ids)
            counts = self.total.counts[table]
            correct(block.sums, block.squares, then[table].sums, sums, slots, counts)
