"""A measurement: the trials of all workers as means with standard errors, and what they advise.

A step makes progress as 1 / (1 + variance / |G|²) (McCandlish et al., 2018). A change is worth what
it does to that, over what it does to a step's nominal time.
"""

from collections.abc import Callable, Mapping
from statistics import geometric_mean
from typing import Any

import numpy as np

from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.settings import Settings
from kgtrain.core.errors import require
from kgtrain.diagnostics.trial import AT_POSITION, AT_SNAPSHOT, Trials
from kgtrain.distributed.group import Group
from kgtrain.heads.link.steps import uses_bfloat16
from kgtrain.heads.probes import Probe
from kgtrain.kernels.cpu.jit import nominal_flops

NEGATIVES, BATCH, REDUCTION, NONE = "more negatives", "a larger batch", "variance reduction", "none"
_FACTOR = 4
_WORTHWHILE = 1.5  # a smaller gain is within what the model leaves out
Part = Mapping[str, Any]
Estimate = list[float]  # a value, and its standard error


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
    facts = RunFacts(probe.entities, relations, flops=nominal_flops(uses_bfloat16(settings)))
    return probe.step_seconds(settings.changed(**flags), facts) / probe.step_seconds(
        settings, facts
    )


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
