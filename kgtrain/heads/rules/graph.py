"""The facts as rules walk them: each from both of its ends, under a directed relation."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from kgtrain.core.arrays import SIDES, Floats, Ids, Side, Triples, blocks_of
from kgtrain.core.errors import require
from kgtrain.kernels.cpu import paths as kernels
from kgtrain.kernels.cpu.paths import LOW


def directed(side: Side, relations: Ids) -> Ids:
    """The relations that lead from an anchor to its answers on that side."""
    return 2 * relations + SIDES.index(side)


def can_index(entities: int, relations: int) -> bool:
    """An edge is sorted as one number."""
    return 2 * entities.bit_length() + (2 * relations).bit_length() < 64


# Paths, their weights, and their bodies. The thread's next walk overwrites them.
Walk = tuple[Ids, Floats, Ids]


class _Workspace(threading.local):
    def __init__(self, entities: int, relations: int) -> None:
        self.marks = np.zeros((entities, 2), np.int64)  # only the pages that are touched cost
        self.by_relation = np.zeros((2, 2 * relations), np.int64)
        self.bins = np.zeros(kernels.BINS, np.int64)
        self.make_room(0)

    def make_room(self, paths: int) -> None:
        self.walk: Walk = (
            np.empty((paths, 2), np.int64),
            np.empty(paths, np.float32),
            np.empty((paths, 4), int),
        )
        self.onward = np.empty(paths, np.float32)


class RuleGraph:
    """Threads may share it. See `kernels/cpu/paths.py` for its arrays."""

    def __init__(self, parts: Sequence[Triples], entities: int, relations: int) -> None:
        require(can_index(entities, relations), "the graph has too many names for rules")
        self.entities, self.relations = entities, relations
        low, middle = entities.bit_length(), (2 * relations).bit_length()
        keys, at = np.empty(2 * sum(map(len, parts)), np.int64), 0
        for block in (block for part in parts for block in blocks_of(part)):
            heads, kinds, tails = block.astype(np.int64).T
            for back, (one, other) in enumerate([(heads, tails), (tails, heads)]):
                keys[at : (at := at + len(block))] = (
                    one << middle | 2 * kinds + back
                ) << low | other
        keys.sort()
        if (is_repeat := keys[1:] == keys[:-1]).any():
            keys = keys[np.append(True, ~is_repeat)]
        self.starts: Ids = keys.searchsorted(np.arange(entities + 1) << middle + low)
        for block in blocks_of(keys):
            block[:] = (block >> low & (1 << middle) - 1) << 32 | block & (1 << low) - 1
        self.edges: Ids = keys
        self.work = _Workspace(entities, relations)

    @property
    def arrays(self) -> tuple[Ids, Ids]:
        return self.starts, self.edges

    @property
    def base(self) -> int:
        """Of the numbers that stand for bodies."""
        return 2 * self.relations + 1

    def degrees(self, entities: np.ndarray) -> Ids:
        return self.starts[entities + 1] - self.starts[entities]

    def edges_of(self, entity: int) -> Ids:
        return self.edges[self.starts[entity] : self.starts[entity + 1]]

    def answers(self, entity: int, relation: int) -> Ids:
        """Sorted."""
        own = self.edges_of(entity)
        return own[slice(*own.searchsorted([relation << 32, relation + 1 << 32]))] & LOW

    def ends(self, relation: int) -> Iterator[Ids]:
        """Blocks of the entities that a relation leads to, once for each edge."""
        return (block[block >> 32 == relation] & LOW for block in blocks_of(self.edges))

    def walk(self, start: int, budgets: Ids) -> Walk:
        """The paths from an entity that repeat none, and of each length at most its budget."""
        work = self.work
        if len(work.onward) <= (most := sum(budgets.tolist())):
            work.make_room(most + 1)
        scratch = work.onward, work.by_relation, work.bins
        firsts = self.edges_of(start)
        firsts = np.ascontiguousarray(firsts[:: max(len(firsts) - 1, 0) // budgets[0] + 1])
        arguments = *self.arrays, start, firsts, budgets, *work.walk, *scratch
        count = kernels.walk(*arguments)
        return *work.walk[:2], work.walk[2][:count]
