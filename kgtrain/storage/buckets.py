"""For an entity table on disk: which blocks the buffer holds in each round, and for which edges.

Each epoch deals the blocks into partitions anew. Those pass through the buffer, first in and first
out, until every two have been there together. A *state* of the buffer is a run of `ACTIVE` in that
order, and the hubs. Each edge is trained on in a random one of the states that have both its ends.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from kgtrain.config.buffer import ACTIVE, BufferLayout
from kgtrain.core.arrays import Ids, Triples, blocks_of, runs
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.edges import Edges
from kgtrain.distributed.group import Group
from kgtrain.storage.disk import DiskArray

_EDGES_AT_ONCE = 1 << 19
_MOST_IN_A_STAGE = 1 << 20  # edges, which every worker reads
# A state's edges go into buckets at random, so that no stage follows the order of the user's file.
_BUCKETS_A_STATE, _LARGEST_BUCKET = 16, 1 << 18
_FEW_PAIRS = 4  # of rounds in a state


def partition_order(partitions: int) -> Ids:
    """Every two stand within some run of `ACTIVE`, and none stands twice in a run of one more.

    The next is the one that makes the most new pairs, and then the one that has the most to come.
    """
    unmet, order = ~np.eye(partitions, dtype=bool), list[int]()
    left = unmet.sum(axis=1)
    while left.any():
        held = order[1 - ACTIVE :]
        gains = unmet[held].sum(axis=0) * partitions + left
        gains[order[-ACTIVE:]] = -1
        order.append(new := int(gains.argmax()))
        left[held] -= (is_new := unmet[new, held])
        left[new] -= is_new.sum()
        unmet[new, held] = unmet[held, new] = False
    return np.array(order)


@dataclass(frozen=True)
class Stage:
    """Some rounds in one state of the buffer, as one worker sees them."""

    rounds: range
    edges: Edges
    blocks: Ids  # that the buffer must hold, sorted
    upcoming: Ids  # those of the next stage
    layout: BufferLayout
    shares: np.ndarray  # for every block, the share of the stages that hold it

    @property
    def entities(self) -> int:
        """How many are held. Only the graph's last block may be short."""
        size = self.layout.block_rows
        return (len(self.blocks) - 1) * size + min(
            self.layout.entities - self.blocks[-1] * size, size
        )

    def ids(self, places: Ids) -> Ids:
        """Of the entities at these places among those that are held."""
        blocks, rows = np.divmod(places, self.layout.block_rows)
        return self.blocks[blocks] * self.layout.block_rows + rows

    def presence(self, ids: Ids) -> np.ndarray:
        return self.shares[ids // self.layout.block_rows]


class Buckets:
    """Made once for all workers. They sort the edges into its file together, for each epoch."""

    def __init__(self, layout: BufferLayout, edges: Edges, seed: int, folder: Path) -> None:
        self._layout, self._seed, (triples, weights) = layout, seed, edges
        self._sorted = DiskArray.zeros((len(triples), 3 + (weights is not None)), np.int32, folder)
        degrees = np.zeros(layout.blocks, np.int64)
        for block in blocks_of(triples):
            degrees += np.bincount(self._blocks_of(block).ravel(), minlength=layout.blocks)
        # Hubs would bring most of the edges into a few states, and are the hard negatives.
        by_degree = np.argsort(-degrees, kind="stable")
        self._others = np.sort(by_degree[layout.slot_blocks :])
        order = np.lib.stride_tricks.sliding_window_view(partition_order(layout.partitions), ACTIVE)
        # (states, ACTIVE + 1). The hubs' partition has the last number.
        self._states = np.pad(order, [(0, 0), (0, 1)], constant_values=layout.partitions)
        most = -(-len(triples) // (len(order) * _LARGEST_BUCKET))
        self._each = max(most, min(_BUCKETS_A_STATE, 2**16 // len(order)), 1)
        self._epoch = -1

    def stage(self, number: int, edges: Edges, batch: int, group: Group) -> Stage:
        """That of a round. Every worker calls it at the same point, with its part of the edges.

        Two rounds, one for each side, take `batch` edges for each worker.
        """
        pairs = -(-len(self._sorted) // (batch * group.size))
        epoch, pair = divmod(number // 2, pairs)
        if epoch != self._epoch:
            self._begin(epoch, pairs, edges, group)
        place = int(self._bounds.searchsorted(pair, "right"))
        first, end = self._bounds[place - 1 : place + 1].tolist()
        is_held, is_next = (
            np.isin(self._partitions, self._states[state : state + self._span])
            for state in self._state_of[[first, min(end, pairs - 1)]]
        )

        rows = self._sorted[self._firsts[first] : self._firsts[end]]
        # The first and the last may be of other states. Repeats of the rest take their place, which
        # `BufferLayout.least_rows` keeps rare.
        rows = rows[is_held[self._blocks_of(rows)].all(axis=1)]
        rows = rows[group.rank % len(rows) :: group.size]
        weights = rows[:, 3].view(np.float32).copy() if rows.shape[1] > 3 else None
        rounds = range(2 * (epoch * pairs + first), 2 * (epoch * pairs + end))
        blocks, upcoming = np.flatnonzero(is_held), np.flatnonzero(is_next)
        return Stage(rounds, (rows[:, :3], weights), blocks, upcoming, self._layout, self._shares)

    def _begin(self, epoch: int, pairs: int, edges: Edges, group: Group) -> None:
        """Each pair of rounds gets the state of its middle edge. A run of one state is a stage."""
        self._epoch, self._partitions = epoch, self._dealt(epoch)
        self._firsts = np.linspace(0, len(self._sorted), pairs + 1).astype(np.int64)
        middles = (self._firsts[:-1] + self._firsts[1:]) // 2
        buckets = self._sort(edges, group).searchsorted(middles, "right")
        # Where states have few edges, a stage holds two, in the slot that would be reading ahead.
        self._span = 2 if pairs < _FEW_PAIRS * len(self._states) else 1
        count = self._layout.partitions
        self._shares = np.where(self._partitions == count, 1, (ACTIVE + self._span - 1) / count)
        buckets -= (self._span - 1) * self._each // 2
        self._state_of = (buckets // self._each).clip(0, len(self._states) - self._span)
        most = max(1, _MOST_IN_A_STAGE * pairs // len(self._sorted))
        self._bounds = runs(self._state_of + np.arange(pairs) // most)

    def _blocks_of(self, triples: np.ndarray) -> np.ndarray:
        """(n, 2), for the two ends."""
        return triples[:, 0:3:2] // self._layout.block_rows

    def _dealt(self, epoch: int) -> Ids:
        """Each block's partition."""
        count = self._layout.partitions
        partitions = np.full(self._layout.blocks, count)
        turns = generator(self._seed, Stream.BUCKETS, epoch).permutation(len(self._others))
        partitions[self._others] = turns % count
        return partitions

    @cached_property
    def _states_of_pairs(self) -> tuple[Ids, Ids]:
        """(starts, states): pair k of partitions has `states[starts[k] : starts[k + 1]]`."""
        size = self._layout.partitions + 1
        pairs = (self._states[:, :, None] * size + self._states[:, None]).ravel()
        starts = np.append(0, np.bincount(pairs, minlength=size**2).cumsum())
        return starts, np.argsort(pairs, kind="stable") // (ACTIVE + 1) ** 2

    def _buckets(self, triples: Triples, group: Group) -> Iterator[np.ndarray]:
        """Of each edge, a block at a time. Each call gives the same."""
        (starts, states), each = self._states_of_pairs, self._each
        random = generator(self._seed, Stream.BUCKETS, self._epoch, group.rank)
        kind = np.min_scalar_type(len(self._states) * each - 1)  # short ones are sorted sooner
        for block in blocks_of(triples, _EDGES_AT_ONCE):
            group.heartbeat.beat()
            heads, tails = self._partitions[self._blocks_of(block)].T
            firsts = starts[pairs := heads * (self._layout.partitions + 1) + tails]
            drawn = (random.random(len(block)) * (starts[pairs + 1] - firsts) * each).astype(int)
            yield (states[firsts + drawn // each] * each + drawn % each).astype(kind)

    def _sort(self, edges: Edges, group: Group) -> Ids:
        """By counting. Returns where each bucket ends."""
        (triples, weights), count = edges, len(self._states) * self._each
        counts = np.zeros((group.size, count), np.int64)
        for buckets in self._buckets(triples, group):
            counts[group.rank] += np.bincount(buckets, minlength=count)
        group.sum(counts)  # after which no worker still reads the last epoch's
        ends = counts.sum(axis=0).cumsum()
        places = ends - counts[group.rank :].sum(axis=0)
        for number, buckets in enumerate(self._buckets(triples, group)):
            own = slice(number * _EDGES_AT_ONCE, (number + 1) * _EDGES_AT_ONCE)
            more = [] if weights is None else [weights[own, None].view(np.int32)]
            order = np.argsort(buckets, kind="stable")
            rows, bounds = np.hstack([triples[own], *more])[order], runs(buckets[order])
            for start, stop in pairwise(bounds):
                self._sorted.write(places[bucket := buckets[order[start]]], rows[start:stop])
                places[bucket] += stop - start
        group.barrier()
        return ends
