"""One megabatch, stepped through on a copy, with its gradients held against the full one.

For independent, unbiased A and B, <g - A, g - B> is unbiased for |g - G|². They are the means of a
few fresh batches or, for the exact form, of a pass each, which differ only by their negatives.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kgtrain.config.cost import keeps_gradients
from kgtrain.core.arrays import Floats, Ids
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.edges import EdgeOrder
from kgtrain.heads.link.scsg import ByTable, Snapshot, Total, folded, gradient_bytes
from kgtrain.heads.probes import Point, Probe
from kgtrain.kernels.cpu.variance import inner, squared_gap
from kgtrain.storage.gradients import Gradients, allocate, cleared

# A trial's figures are a row for each of these, and then the last three for each position.
AT_SNAPSHOT = "signal", "variance", "redrawn", "rest", "touched", "recurring"
AT_POSITION = "plain", "corrected", "squared_distance"
_MOST_POSITIONS = 10
_MEGABATCH, _REFERENCE, _SPLIT = range(3)
Key = tuple[int, ...]  # of a random stream


class Trials:
    """Each figure has a column for each of the probe's tables. `beat` is called at every batch."""

    def __init__(self, probe: Probe, beat: Callable[[], None]) -> None:
        self._probe, self._beat, settings = probe, beat, probe.settings
        self._seed, self._is_exact = settings.compute.seed, settings.watching.exact_gradient
        self._pass = -(-len(probe.edges) // probe.triples)  # batches of each turn
        self.megabatch, self._interval = settings.variance.sizes(probe.turns * self._pass)
        spread = np.linspace(0, self._interval - 1, min(self._interval, _MOST_POSITIONS))
        self.positions: list[int] = spread.round().astype(int).tolist()
        self.shape = len(AT_SNAPSHOT) + len(AT_POSITION) * len(self.positions), len(probe.rows)
        self._origin = probe.point()
        self._buffers = [allocate(probe.blocks) for _ in range(2)]
        self._count = probe.turns * (self._pass if self._is_exact else 1)  # batches in A, and in B
        self._references = [Total(probe.blocks, probe.rows, self._count) for _ in range(2)]
        keeps = keeps_gradients(self.megabatch * gradient_bytes(probe.blocks), 0)
        self._snapshot = Snapshot(probe.blocks, probe.rows, self.megabatch, keeps)

    def run(self, number: int, step: int, lr: float) -> np.ndarray:
        key, probe, snapshot = (step, number), self._probe, self._snapshot
        orders = [self._order(*key, _MEGABATCH, turn) for turn in range(probe.turns)]

        def batch(place: int) -> Any:
            """Trials begin with each turn alike, so that a position is not one side's."""
            turn = (place + number) % probe.turns
            edges = self._edges(orders[turn], place // probe.turns)
            return self._batch(turn, edges, *[(*key, _MEGABATCH, place)] * 2)

        snapshot.take(lambda place, out: self._gradient(self._origin, batch(place), out))
        point, total, figures = probe.point(), snapshot.total, []
        for position in range(self._interval):
            place, is_measured = position % self.megabatch, position in self.positions
            if is_measured:
                signal = self._full_gradient(point, (*key, _REFERENCE, position))
                figures += [signal, *self._split(key), *self._recurrence()] if not position else []
            gradients = self._gradient(point, batch(place), self._buffers[0])
            figures += [self._error(folded(gradients)) + signal] if is_measured else []
            snapshot.correct(place, gradients)
            if is_measured:
                pairs = ((point.values[t], self._origin.values[t], t) for t in probe.rows)
                gaps = [squared_gap(now, then, total.sums[t].ids) for now, then, t in pairs]
                figures += [self._error(folded(gradients)) + signal, np.array(gaps)]
            point.move(gradients, lr)
        return np.array(figures)

    def _full_gradient(self, point: Point, key: Key) -> np.ndarray:
        """Make A and B at this point. Returns their product, which is |G|²."""
        for number, total in enumerate(self._references):
            total.clear()
            for turn in range(self._probe.turns):
                order = self._order(*key, number, turn)
                for place in range(self._count // self._probe.turns):
                    own = *key, number, turn, place
                    batch = self._batch(turn, self._edges(order, place, self._is_exact), own, own)
                    total.add(folded(self._gradient(point, batch, self._buffers[1])))
        return self._product(*(total.sums for total in self._references)) / self._count**2

    def _error(self, gradient: ByTable) -> np.ndarray:
        """But for |G|²."""
        shared = sum(self._product(gradient, total.sums) for total in self._references)
        return self._product(gradient, gradient) - shared / self._count

    def _split(self, key: Key) -> np.ndarray:
        """A gradient's variance when all is drawn again, all but the triples, and only the rest.

        Turns are kept apart: no size of batch takes their difference away.
        """
        found = np.zeros((3, len(self._probe.rows)))
        for turn in range(self._probe.turns):
            one, other = ((*key, _SPLIT, turn, k) for k in range(2))
            edges, new = (self._edges(self._order(*own), 0) for own in (one, other))
            gradient = partial(self._gradient, self._origin)
            first = folded(gradient(self._batch(turn, edges, one, one), self._buffers[0]))
            square = self._product(first, first)
            draws = (new, other, other), (edges, other, other), (edges, one, other)
            for row, draw in zip(found, draws, strict=True):
                second = folded(gradient(self._batch(turn, *draw), self._buffers[1]))
                row += (square + self._product(second, second)) / 2 - self._product(first, second)
        return found / self._probe.turns

    def _recurrence(self) -> Iterator[np.ndarray]:
        counts = self._snapshot.total.counts
        for least in (1, 2):
            yield np.array([np.count_nonzero(counts[t] >= least) for t in self._probe.rows])

    def _order(self, *key: int) -> EdgeOrder:
        return EdgeOrder(len(self._probe.edges), self._seed, Stream.DIAGNOSTICS, *key)

    def _edges(self, order: EdgeOrder, place: int, is_pass: bool = False) -> tuple[Ids, Floats]:
        """In a pass, the last batch is filled up with triples of no weight."""
        size, edges = self._probe.triples, self._probe.edges
        triples, weights = edges.draw(order.positions(place * size, size))
        weights = np.ones(size, np.float32) if weights is None else weights
        if is_pass:
            is_new = place * size + np.arange(size) < len(edges)
            weights = weights * is_new * np.float32(self._pass * size / len(edges))
        return triples, weights

    def _batch(self, turn: int, edges: tuple[Ids, Floats], negatives: Key, rest: Key) -> Any:
        stream = partial(generator, self._seed, Stream.DIAGNOSTICS)
        return self._probe.batch(turn, *edges, stream(0, *negatives), stream(1, *rest))

    def _gradient(self, point: Point, batch: Any, out: Gradients) -> Gradients:
        self._beat()
        point.slope(batch, cleared(out))
        return out

    def _product(self, one: ByTable, other: ByTable) -> np.ndarray:
        products = []
        for table in self._probe.rows:
            a, b = one[table], other[table]
            _, of_a, of_b = np.intersect1d(a.ids, b.ids, assume_unique=True, return_indices=True)
            products.append(inner(a.sums, of_a, b.sums, of_b))
        return np.array(products)
