"""Metrics from ranks: overall, by side and by relation, each with its uncertainty."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from kgtrain.arrays import SIDES, Ids, runs
from kgtrain.data.graph import Names

Metrics = dict[str, float]

_Z = 1.96  # for 95%


def _values(ranks: Ids) -> dict[str, np.ndarray]:
    return {"MRR": 1 / ranks, "MR": ranks, **{f"HITS@{k}": ranks <= k for k in (1, 3, 10)}}


def metrics_of(ranks: Ids) -> Metrics:
    """A rank of 0 was not asked for."""
    return {name: float(np.mean(values)) for name, values in _values(ranks[ranks > 0]).items()}


def _intervals(ranks: Ids) -> dict[str, list[float]]:
    """From (sides, n) ranks. The two of a triple go together, so triples are the units."""
    units = np.nonzero(ranks)[1]
    found, count = {}, len(np.unique(units))
    for name, values in _values(ranks[ranks > 0]).items():
        mean = float(np.mean(values))
        gaps = np.bincount(units, values - mean)
        variance = float(gaps @ gaps) / len(values) ** 2 * count / max(count - 1, 1)
        if name == "MR":
            found[name] = [max(1.0, mean - _Z * variance**0.5), mean + _Z * variance**0.5]
            continue
        # Wilson's interval, at the number of tosses that would have this variance.
        tosses = mean * (1 - mean) / variance if variance > 1e-20 else count
        pull = _Z**2 / tosses
        half = (pull * mean * (1 - mean) + pull**2 / 4) ** 0.5
        found[name] = [min(max((mean + pull / 2 + h) / (1 + pull), 0), 1) for h in (-half, half)]
    return found


def report(
    ranks: Ids, baselines: Mapping[str, Ids], relations: np.ndarray, names: Names
) -> dict[str, Any]:
    """In types that JSON has. The ranks are (2, n), and `relations` are those of the n triples."""

    def summary(part: Any) -> dict[str, Any]:
        return {
            **metrics_of(ranks[part]),
            "queries": int(np.count_nonzero(ranks[part])),
            "intervals": _intervals(ranks[part]),
            "baselines": {name: metrics_of(theirs[part]) for name, theirs in baselines.items()},
        }

    order = np.argsort(relations, kind="stable")
    groups = [order[start:stop] for start, stop in pairwise(runs(relations[order]))]
    return {
        **summary(np.s_[:]),
        "sides": {side: summary([k]) for k, side in enumerate(SIDES) if ranks[k].any()},
        "relations": {
            names[relations[group[0]]].as_py(): summary(np.s_[:, group])
            for group in sorted(groups, key=len, reverse=True)
        },
    }
