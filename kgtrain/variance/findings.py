"""A measurement: the trials of all workers, as means with standard errors, and the advice."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.sections import require
from kgtrain.variance.advice import advise
from kgtrain.variance.probes import Probe
from kgtrain.variance.trial import AT_POSITION, AT_SNAPSHOT, Trials

Estimate = list[float]  # a value, and its standard error


class _Cancelled(Exception):
    pass


def measure(
    probe: Probe, step: int, lr: float, group: Group, is_cancelled: Callable[[], bool] = bool
) -> dict[str, Any] | None:
    """Every worker calls it, while the tables stand still.

    None if one of them was cancelled, or no row is trained.
    """
    if not probe.parts:
        return None

    def beat() -> None:
        group.pulse.beat()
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


def _mean(values: np.ndarray) -> Estimate:
    return [float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5)]


def _ratio(above: np.ndarray, below: np.ndarray) -> Estimate:
    """Of their means, with the delta method's error. It is 0 where there is nothing to share."""
    if (whole := float(below.mean())) <= 0:
        return [0.0, 0.0]
    ratio = float(above.mean()) / whole
    return [ratio, _mean(above - ratio * below)[1] / whole]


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
