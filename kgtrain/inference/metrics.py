"""Metrics from ranks, each with its uncertainty, and those of telling true triples from false."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from kgtrain.core.arrays import ANCHOR_COLUMN, SIDES, Floats, Ids, Mask, Triples, runs
from kgtrain.core.scorer import Scorer
from kgtrain.data.graph import Graph, Names

Metrics = dict[str, float]
_Z = 1.96  # for 95%
_BATCHES = 30
SPARSE = 10  # training triples, or fewer, of a query's own entity
# Student's t for a one-sided 1%, shared among a dozen comparisons: their best owes a part to luck.
_T_OF_BEST = 3.47


def _values(ranks: Ids) -> dict[str, np.ndarray]:
    return {"MRR": 1 / ranks, "MR": ranks, **{f"HITS@{k}": ranks <= k for k in (1, 3, 10)}}


def metrics_of(ranks: Ids) -> Metrics:
    """A rank of 0 was not asked for."""
    return {name: float(np.mean(values)) for name, values in _values(ranks[ranks > 0]).items()}


def _variance(values: np.ndarray, ranks: Ids) -> float:
    """Of the mean of a value for each of (sides, n) ranks. The two of a triple go together."""
    units = np.nonzero(ranks)[1]
    gaps, count = np.bincount(units, values - np.mean(values)), len(np.unique(units))
    return float(gaps @ gaps) / len(values) ** 2 * count / max(count - 1, 1)


def summary_of_runs(runs: Sequence[Ids]) -> dict[str, Any]:
    """The mean metrics of runs that differ in their seeds, with standard deviations if they can."""
    each = [metrics_of(ranks) for ranks in runs]
    means = {name: float(np.mean([own[name] for own in each])) for name in each[0]}
    if len(runs) == 1:
        return means | {"intervals": _intervals(runs[0]), "deviations": None}
    deviations = {name: float(np.std([own[name] for own in each], ddof=1)) for name in means}
    intervals = {
        name: np.clip(ends, *((1, np.inf) if name == "MR" else (0, 1))).tolist()
        for name, ends in difference(runs, [])["intervals"].items()
    }
    return means | {"intervals": intervals, "deviations": deviations}


def difference(runs: Sequence[Ids], others: Sequence[Ids]) -> dict[str, Any]:
    """Of the mean metrics of two groups of runs, or of one from nothing, paired by query.

    An interval allows for other queries of the same kind and, given several runs, for other seeds.
    """
    found: dict[str, Any] = {"intervals": {}}
    groups = [[_values(ranks[ranks > 0]) for ranks in group] for group in (runs, others) if group]
    for name in groups[0][0]:
        values = [np.array([each[name] for each in group], float) for group in groups]
        gaps = values[0].mean(axis=0) - sum(own.mean(axis=0) for own in values[1:])
        half = _Z**2 * _variance(gaps, runs[0]) + sum(_of_seeds(own, runs[0]) for own in values)
        found[name] = mean = float(gaps.mean())
        found["intervals"][name] = [mean - half**0.5, mean + half**0.5]
    return found


def _of_seeds(values: np.ndarray, ranks: Ids) -> float:
    """What the seeds add to an interval's squared half width, from (runs, queries) values.

    That is the spread of the runs' means, less the part that the queries' variance has already.
    """
    if (count := len(values)) == 1:
        return 0.0
    from scipy.special import stdtrit

    by_queries = sum(_variance(own, ranks) for own in values - values.mean(axis=0)) / (count - 1)
    spread = max(float(values.mean(axis=1).var(ddof=1)) - by_queries, 0.0)
    return float(stdtrit(count - 1, 0.975)) ** 2 * spread / count


def paired(ranks: Ids, base: Ids) -> dict[str, Any] | None:
    """Two rankings of the same queries, with the interval of their difference in MRR."""
    if not ranks.any():
        return None
    own, theirs = 1 / ranks[ranks > 0], 1 / base[ranks > 0]
    gain = difference([ranks], [base * (ranks > 0)])
    both = {"queries": len(own), "base_MRR": float(theirs.mean()), "MRR": float(own.mean())}
    return both | {"gain": gain["MRR"], "interval": gain["intervals"]["MRR"]}


def sparse_only(graph: Graph, triples: Triples, ranks: Ids) -> Ids:
    anchors = triples[:, [ANCHOR_COLUMN[side] for side in SIDES]].T
    return ranks * (graph.degrees[anchors] <= SPARSE)


def batch_means(ranks: Ids, triples: Triples) -> list[float]:
    """The MRR of each of some even parts of the triples, which is enough for a paired test.

    Like queries are lucky together, as when unknown facts outrank their answers. So they share one.
    """
    order = np.lexsort((triples[:, 0], triples[:, 1]))
    parts = np.array_split(order, min(_BATCHES, len(order)))
    return [metrics_of(ranks[:, part])["MRR"] for part in parts]


def is_significantly_worse(batches: Sequence[float], best: Sequence[float]) -> bool:
    """By a paired test on the `batch_means` of two rankings of the same queries."""
    if len(batches) != len(best) or len(best) < 2:  # no test can be made, so the best stands
        return True
    gaps = np.subtract(best, batches)
    return bool(gaps.mean() > _T_OF_BEST * gaps.std(ddof=1) / len(gaps) ** 0.5)


def _intervals(ranks: Ids) -> dict[str, list[float]]:
    found, count = {}, np.count_nonzero(ranks.any(axis=0))
    for name, values in _values(ranks[ranks > 0]).items():
        mean, variance = float(np.mean(values)), _variance(values, ranks)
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


class Judged(NamedTuple):
    relations: np.ndarray
    scores: Floats
    is_true: Mask

    @classmethod
    def of(cls, scorer: Scorer, true: Triples, false: Triples) -> "Judged":
        triples = np.concatenate([true, false])
        return cls(triples[:, 1], scorer.exact(triples), np.arange(len(triples)) < len(true))

    @property
    def unopposed(self) -> float:
        """The share of the true triples whose relation has no false one."""
        true, false = self.relations[self.is_true], self.relations[~self.is_true]
        return float(np.mean(~np.isin(true, false)))


def threshold(scores: Floats, is_true: Mask, near: float) -> float:
    """The one above which calling triples true is right most often, and of those the nearest."""
    levels, places = np.unique(scores.astype(float), return_inverse=True)
    gains = np.append(0, np.bincount(places, np.where(is_true, -1, 1)).cumsum())
    below = np.nextafter(levels[0], -np.inf)
    cuts = np.array([min(near, below), *(levels[1:] + levels[:-1]) / 2, max(near, levels[-1])])
    cuts = cuts[gains == gains.max()]
    return float(cuts[np.abs(cuts - near).argmin()])


def roc_auc(scores: Floats, is_true: Mask) -> float:
    false = np.sort(scores[~is_true])
    beaten = sum(np.searchsorted(false, scores[is_true], side) for side in ("left", "right"))
    return float(np.mean(beaten) / 2 / len(false))


def classify(judged: Judged, valid: Judged | None) -> dict[str, Any]:
    """Each relation's threshold is fitted on `valid`. One that is not there takes that of all."""
    is_true = judged.is_true
    found = {"true_triples": int(is_true.sum()), "false_triples": int(np.sum(~is_true))}
    if valid is None:
        return found | {"accuracy": None, "F1": None, "ROC_AUC": roc_auc(judged.scores, is_true)}
    common = threshold(valid.scores, valid.is_true, float(np.median(valid.scores)))
    cuts = np.full(max(judged.relations.max(), valid.relations.max()) + 1, common)
    for relation in np.unique(valid.relations):
        own = valid.relations == relation
        cuts[relation] = threshold(valid.scores[own], valid.is_true[own], common)
    is_called = judged.scores > cuts[judged.relations]
    return found | {
        "accuracy": float(np.mean(is_called == is_true)),
        "F1": float(2 * np.sum(is_called & is_true) / (is_called.sum() + is_true.sum())),
        "ROC_AUC": roc_auc(judged.scores, is_true),
    }
