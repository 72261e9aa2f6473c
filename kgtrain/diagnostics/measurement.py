"""A megabatch stepped through on a copy, the means of all workers' trials, and what they advise.

For independent, unbiased A and B, <g - A, g - B> is unbiased for |g - G|². They are the means of a
few fresh batches or, for the exact form, of a pass each, which differ only by their negatives.

A step makes progress as 1 / (1 + variance / |G|²) (McCandlish et al., 2018). A change is worth what
it does to that, over what it does to a step's nominal time.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

from kgtrain.config import cost
from kgtrain.config.cost import RunFacts, keeps_gradients
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, Ids
from kgtrain.core.errors import require
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.edges import EdgeOrder
from kgtrain.distributed.group import Group
from kgtrain.heads.link.scsg import ByTable, Snapshot, Total, gradient_bytes
from kgtrain.heads.steps import Point, Probe
from kgtrain.kernels.cpu.precision import nominal_flops, precision_of
from kgtrain.kernels.cpu.variance import inner, squared_gap
from kgtrain.storage.tables import Gradients, allocate, cleared, folded

# A trial's figures are a row for each of these, and then the last three for each position.
AT_SNAPSHOT = "signal", "variance", "redrawn", "rest", "touched", "recurring"
AT_POSITION = "plain", "corrected", "squared_distance"
_MOST_POSITIONS = 10
_MEGABATCH, _REFERENCE, _SPLIT = range(3)
Key = tuple[int, ...]  # of a random stream
NEGATIVES, BATCH, REDUCTION, NONE = "more negatives", "a larger batch", "variance reduction", "none"
_FACTOR = 4
_WORTHWHILE = 1.5  # a smaller gain is within what the model leaves out
Part = Mapping[str, Any]
Estimate = list[float]  # a value, and its standard error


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
            point.update(gradients, lr)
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
        point.add_gradients(batch, cleared(out))
        return out

    def _product(self, one: ByTable, other: ByTable) -> np.ndarray:
        products = []
        for table in self._probe.rows:
            a, b = one[table], other[table]
            _, of_a, of_b = np.intersect1d(a.ids, b.ids, assume_unique=True, return_indices=True)
            products.append(inner(a.sums, of_a, b.sums, of_b))
        return np.array(products)


def measure(
    probe: Probe, step: int, lr: float, group: Group, is_cancelled: Callable[[], bool] = bool
) -> dict[str, Any] | None:
    """Every worker calls it, while the tables stand still.

    None if one of them was cancelled, or no row is trained.
    """
    if not probe.parts:
        return None

    def beat() -> None:
        group.heartbeat.beat()
        if is_cancelled():
            raise _Cancelled

    trials, repeats = Trials(probe, beat), probe.settings.watching.diagnostics_repeats
    figures, cancelled = np.zeros((repeats, *trials.shape)), np.zeros(1, np.int64)
    try:
        for number in range(group.rank, repeats, group.size):
            figures[number] = trials.run(number, step, lr)
    except _Cancelled:
        cancelled[0] = 1
    group.sum(figures)
    group.sum(cancelled)
    if cancelled[0]:
        return None
    require(np.isfinite(figures).all().item(), "the gradients are not finite: lower --lr")
    names = np.array([probe.parts.get(table, "") for table in probe.rows])
    parts = {
        part: _summary(figures[..., names == part].sum(axis=2).T, probe.triples)
        for part in dict.fromkeys(probe.parts.values())
    }
    found = {
        "head": probe.head,
        "lr": lr,
        "batch_size": probe.triples,
        "megabatch_size": trials.megabatch,
        "repeats": repeats,
        "exact": probe.settings.watching.exact_gradient,
        "positions": trials.positions,
        "parts": parts,
    }
    return found | {"advice": advise(probe, found)}


class _Cancelled(Exception):
    pass


def _summary(figures: np.ndarray, triples: int) -> dict[str, Any]:
    """From one part's (figures, repeats)."""
    (signal, variance, redrawn, rest, touched, recurring), later = np.split(
        figures, [len(AT_SNAPSHOT)]
    )
    plain, corrected, gaps = later.reshape(-1, len(AT_POSITION), figures.shape[1]).swapaxes(0, 1)
    strength, error = _mean(signal)
    # A full gradient that is lost in the noise gives no more than a bound.
    is_seen, ceiling = strength > 2 * error, max(strength, 0) + 2 * error
    return {
        "plain_error": [*map(_mean, plain)],
        "corrected_error": [*map(_mean, corrected)],
        "ratio": [*map(_ratio, corrected, plain)],
        "distance": [*map(_mean, np.sqrt(gaps))],
        "mean_ratio": _ratio(corrected.mean(axis=0), plain.mean(axis=0)),
        "full_gradient": [strength, error],
        "variance": _mean(variance),
        "from_triples": _ratio(variance - redrawn, variance),
        "from_negatives": _ratio(redrawn - rest, variance),
        "from_rest": _ratio(rest, variance),
        "recurring": _ratio(recurring, touched),
        "noise_scale": _ratio(triples * variance, signal) if is_seen else None,
        "least_noise_scale": triples * float(variance.mean()) / ceiling if ceiling else 0.0,
    }


def _mean(values: np.ndarray) -> Estimate:
    return [float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5)]


def _ratio(above: np.ndarray, below: np.ndarray) -> Estimate:
    """Of their means, with the delta method's error. It is 0 where there is nothing to share."""
    if (whole := float(below.mean())) <= 0:
        return [0.0, 0.0]
    ratio = float(above.mean()) / whole
    return [ratio, _mean(above - ratio * below)[1] / whole]


def advise(probe: Probe, found: Mapping[str, Any]) -> dict[str, Any]:
    """Its `options` are the changes that are open, each with what it would come to."""
    parts = found["parts"].values()
    options: dict[str, Any] = {}

    def weigh(name: str, flags: dict[str, Any], left: Callable[[Part], float], time: float) -> None:
        """Adagrad and Adam give each part a rate of its own, so each counts alike."""
        noises = [(_noise(part) / probe.triples, left(part)) for part in parts]
        progress = geometric_mean((1 + noise) / (1 + noise * share) for noise, share in noises)
        variance = geometric_mean(max(share, 1e-9) for _, share in noises)
        gain = progress / time
        options[name] = {"flags": flags, "variance": variance, "time": time, "gain": gain}

    settings = probe.settings.changed(variance_reduction="none")
    ((batch, size), (negatives, count)), is_sampled = probe.sizes.items(), probe.is_sampled
    fixed = {"chunk_size": settings.batch.chunk} if probe.has_chunks else {}
    if count > 0 and not (is_sampled and count >= probe.entities):
        more, whole = _FACTOR * count, 1 / probe.entities if is_sampled else 0
        saved = 1 - max(1 / more - whole, 0) / (1 / count - whole)
        flags = {negatives: more if more * whole < 1 else -1} | fixed
        time = _slowdown(probe, settings, flags)
        weigh(NEGATIVES, flags, lambda part: 1 - saved * _share(part, "from_negatives"), time)
    if _FACTOR * probe.triples <= len(probe.edges):
        flags = {batch: _FACTOR * size} | fixed
        weigh(BATCH, flags, lambda _: 1 / _FACTOR, _slowdown(probe, settings, flags))
    if probe.has_chunks and not settings.compute.gpus:
        seen = min(1, found["megabatch_size"] * probe.triples / (probe.turns * len(probe.edges)))

        def left(part: Part) -> float:
            """Corrections sum to zero, so the noise of the megabatch's own mean remains."""
            return max(part["mean_ratio"][0], 1 - seen * _share(part, "from_triples"))

        weigh(REDUCTION, {"variance_reduction": "scsg"}, left, cost.SCSG_SLOWDOWN)
    best = max(options, key=lambda name: options[name]["gain"], default=NONE)
    change = best if options and options[best]["gain"] >= _WORTHWHILE else NONE
    return {"change": change, "text": _text(change, best, options), "options": options}


def _noise(part: Part) -> float:
    return part["noise_scale"][0] if part["noise_scale"] else part["least_noise_scale"]


def _share(part: Part, name: str) -> float:
    return min(max(part[name][0], 0.0), 1.0)


def _slowdown(probe: Probe, settings: Settings, flags: Mapping[str, Any]) -> float:
    relations = min(probe.rows.values())
    facts = RunFacts(probe.entities, relations, flops=nominal_flops(precision_of(settings)))
    changed = probe.step_seconds(settings.changed(**flags), facts)
    return changed / probe.step_seconds(settings, facts)


def _text(change: str, best: str, options: Mapping[str, Any]) -> str:
    if change == NONE:
        if not options:
            return "Leave the settings as they are: there are no more negatives or triples to take."
        return (
            f"Leave the settings as they are. The best change, {best}, would give about "
            f"{options[best]['gain']:.1f} times the progress a second, and that is too little."
        )
    own = options[change]
    flags = " ".join(f"--{name} {value}" for name, value in own["flags"].items())
    return (
        f"Try {change}: {flags}. That should leave {own['variance']:.0%} of a step's variance, in "
        f"{own['time']:.1f} times its time, for about {own['gain']:.1f} times the progress a "
        "second."
    )
