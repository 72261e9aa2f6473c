"""How an entity table on disk is cut up, so that its parts can take turns in a buffer."""

import math
from dataclasses import dataclass
from typing import Self

# Partitions that are trained on together. The buffer has two more slots: one for the hubs, and one
# that is being written and read. With more, no fewer bytes would move.
ACTIVE = 5
_SLOTS = ACTIVE + 2
_MOST_PARTITIONS = 512
_LEAST_BLOCKS, _MOST_BLOCK_ROWS = 64, 1024  # in a partition, which must be a fair sample
_STATES_A_BATCH = 3.3  # of the buffer. With more, an epoch would miss over a sixth of the edges.
_SPARE_LOADS = 1.3  # of a greedy order, over the fewest that could bring all pairs together


@dataclass(frozen=True)
class BufferLayout:
    """A *block* is a run of rows, and a *partition* a set of blocks that fits in a slot."""

    entities: int
    block_rows: int
    slot_blocks: int

    @classmethod
    def of(cls, entities: int, buffer_rows: int) -> Self:
        slot = max(min(buffer_rows, entities) // _SLOTS, 1)
        rows = min(1 << max(slot // _LEAST_BLOCKS, 1).bit_length() - 1, _MOST_BLOCK_ROWS)
        return cls(entities, rows, slot // rows)

    @staticmethod
    def least_rows(entities: int, negatives: int, batches: float) -> int:
        """Of a buffer that has so many distinct negatives, and edges enough to fill a round.

        The graph has edges for so many `batches` of all workers. The share of those that have both
        ends in the buffer falls with the square of its size.
        """
        # The most partitions p with p * loads <= _STATES_A_BATCH * batches.
        a = _SPARE_LOADS / (2 * (ACTIVE - 1))
        b = 1 - a * ACTIVE
        most = (math.sqrt(b * b + 4 * a * _STATES_A_BATCH * batches) - b) / (2 * a)
        slot = -(-entities // min(max(int(most) + 1, _SLOTS), _MOST_PARTITIONS))
        return _SLOTS * max(-(-negatives // (ACTIVE - 1)), min(slot, entities // _SLOTS), 1)

    @property
    def blocks(self) -> int:
        return -(-self.entities // self.block_rows)

    @property
    def partitions(self) -> int:
        """Those that take turns, as the hubs' does not."""
        return -(-self.blocks // self.slot_blocks) - 1

    @property
    def buffer_blocks(self) -> int:
        return _SLOTS * self.slot_blocks

    @property
    def loads(self) -> float:
        """About how often an epoch reads the whole table, and writes it."""
        return 1 + _SPARE_LOADS * (self.partitions - ACTIVE) / (2 * (ACTIVE - 1))
