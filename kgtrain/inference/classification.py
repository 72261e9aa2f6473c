"""Telling true triples from false ones by a threshold on the score."""

from typing import Any, NamedTuple

import numpy as np

from kgtrain.core.arrays import Floats, Mask, Triples
from kgtrain.core.scorer import Scorer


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
