"""The short paths of training facts that join two entities."""

from collections.abc import Iterator

import numpy as np

from kgtrain.core.arrays import Ids, Triples, best, blocks_of, find
from kgtrain.data.graph import Graph
from kgtrain.data.known import Adjacency


class Paths:
    """Between the ends of some triples. It holds only the facts that a path of three can use."""

    def __init__(self, graph: Graph, triples: Triples) -> None:
        train = graph.splits["train"]
        is_end, is_near = np.zeros((2, len(graph.entities)), bool)
        is_end[triples[:, ::2]] = is_near[triples[:, ::2]] = True
        for block in blocks_of(train):
            is_near[block[is_end[block[:, 0]] | is_end[block[:, 2]], ::2]] = True
        near = (block[is_near[block[:, 0]] & is_near[block[:, 2]]] for block in blocks_of(train))
        self._facts = np.concatenate([*near])
        self._neighbours = Adjacency(self._facts, len(graph.entities))
        self._degrees = graph.degrees

    def of(self, triple: Triples, count: int) -> list[list[list[int]]]:
        """Lists of facts, from its head to its tail. The triple itself is no path.

        They are in the order of the product of the degrees on the way.
        """
        head, relation, tail = triple.tolist()
        direct = [fact for fact in self._between(head, tail) if fact != [head, relation, tail]]
        paths = [[fact] for fact in direct[:count]]
        for stops in self._stops(head, tail, count - len(paths)) if len(paths) < count else ():
            steps = zip([head, *stops], [*stops, tail], strict=True)
            # Of several facts between two entities, one of the relation in question says the most.
            paths.append([min(self._between(*s), key=lambda f: f[1] != relation) for s in steps])
        return paths

    def _places(self, entity: int) -> slice:
        return slice(*self._neighbours.starts[entity : entity + 2])

    def _between(self, one: int, other: int) -> list[list[int]]:
        places = self._places(one)
        edges = self._neighbours.edges[places][self._neighbours.others[places] == other]
        return np.unique(self._facts[edges], axis=0).tolist()

    def _stops(self, head: int, tail: int, count: int) -> Iterator[list[int]]:
        graph = self._neighbours
        firsts, lasts = (
            np.setdiff1d(graph.others[self._places(end)], [head, tail]) for end in (head, tail)
        )
        if head == tail or not (len(firsts) and len(lasts)):
            return
        shared = np.intersect1d(firsts, lasts, assume_unique=True)
        if graph.counts(firsts).sum() <= graph.counts(lasts).sum():
            ones, twos = self._joined(firsts, lasts)
        else:
            twos, ones = self._joined(lasts, firsts)
        pairs = np.unique(ones << 32 | twos)
        ones, twos = pairs >> 32, pairs & 0xFFFFFFFF
        weights = np.append(self._degrees[shared], self._degrees[ones] * self._degrees[twos])
        for place in best(-weights.astype(float), count).tolist():
            stops = [shared[place]] if (k := place - len(shared)) < 0 else [ones[k], twos[k]]
            yield [*map(int, stops)]

    def _joined(self, starts: Ids, goals: Ids) -> tuple[Ids, Ids]:
        rows, places = self._neighbours.around(starts)
        starts, reached = starts[rows], self._neighbours.others[places]
        is_path = find(goals, reached)[1] & (starts != reached)
        return starts[is_path], reached[is_path]
