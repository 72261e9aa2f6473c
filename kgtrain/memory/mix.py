"""How a model's chances are mixed with a memory's, and the choice of that on validation queries."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from kgtrain.arrays import Floats, Ids
from kgtrain.memory.recall import Opinion, log_softmax
from kgtrain.memory.votes import Reach
from kgtrain.search.top import best

# A flattened base has little chance for any one entity, so even a small weight moves ranks.
WEIGHTS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 0.99)
_LEAST_SHARE = 1e-30  # of the base, which thus orders what the memory has no vote for
_FACTORS = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0)  # of the base's likeliest temperature
_RIVALS = 100  # of each part. One that neither has so high could change a rank's inverse by little.
_FOLDS, _Z = 5, 1.645  # for a one-sided test at 5%


@dataclass(frozen=True)
class Mix:
    weight: float
    base_temperature: float
    reach: Reach

    @classmethod
    def of_json(cls, found: Mapping[str, Any]) -> Self:
        reach = Reach(int(found["neighbours"]), float(found["temperature"]))
        mix = cls(float(found["weight"]), float(found["base_temperature"]), reach)
        heats = mix.base_temperature, reach.temperature
        if not (0 <= mix.weight <= 1 and reach.neighbours >= 0 and all(h > 0 for h in heats)):
            raise ValueError("its mix is out of range")
        return mix

    def to_json(self) -> dict[str, Any]:
        own = {"weight": self.weight, "base_temperature": self.base_temperature}
        return own | self.reach._asdict()

    def scores(self, base: Floats, known: Ids, opinion: Opinion) -> Floats:
        """The logarithms of one query's mixed chances."""
        own = log_softmax(base, self.base_temperature, known)
        if (other := opinion(self.reach)) is None:
            return own
        own += np.float32(np.log(max(1 - self.weight, _LEAST_SHARE)))
        other += np.float32(np.log(self.weight))
        # np.logaddexp is several times slower.
        return np.maximum(own, other) + np.log1p(np.exp(-np.abs(own - other)))


class Contest(NamedTuple):
    """A validation query."""

    scores: Floats  # the base's, of every entity
    known: Ids  # that are no part of a sum of chances
    barred: Ids  # and no rivals. The other held-out answers are here alone.
    answers: Ids
    opinion: Opinion


def likeliest_temperature(contests: Iterable[Contest]) -> float:
    """A margin's scores are no logarithms of chances, and may have any scale."""
    heats, likelihoods = np.empty(0), np.empty(0)
    for scores, known, _, answers, _ in contests:
        if not len(heats):
            heats = 2 ** (np.log2(float(scores.std()) or 1.0).round() + np.arange(-6, 6, 0.5))
            likelihoods = np.zeros(len(heats))
        likelihoods += [log_softmax(scores, heat, known)[answers].mean() for heat in heats]
    return float(heats[likelihoods.argmax()])


def fit(
    contests: Iterable[Contest], heat: float, reaches: Sequence[Reach], weight: float | None
) -> tuple[Mix, float]:
    """The mix with the best MRR, and its gain on queries that had no part in its choice.

    Unless the `weight` is given, it is zero if that gain could well be chance.
    """
    heats = [float(f"{heat * factor:.3g}") for factor in _FACTORS]
    weights = WEIGHTS if weight is None else (weight,)
    mixes = [Mix(own, heat, reach) for heat in heats for reach in reaches for own in weights]
    found = [(_gains(each, heats, reaches, np.array(weights)), each.answers) for each in contests]
    gains, counts = np.array([each[0] for each in found]), np.array([len(e[1]) for e in found])
    totals, folds = gains.sum(axis=0, dtype=float), np.arange(len(gains)) % _FOLDS
    chosen = np.array([(totals - gains[k::_FOLDS].sum(axis=0)).argmax() for k in range(_FOLDS)])
    fair = gains[np.arange(len(gains)), chosen[folds]]
    gain, mix = float(fair.sum() / counts.sum()), mixes[int(totals.argmax())]
    if weight is None and gain <= _Z * np.linalg.norm(fair - gain * counts) / counts.sum():
        mix = Mix(0.0, mix.base_temperature, reaches[0])
    return mix, gain


def _gains(
    contest: Contest, heats: Sequence[float], reaches: Sequence[Reach], weights: np.ndarray
) -> Floats:
    """For each mix, what it adds to the inverse ranks of the query's answers."""
    scores, known, barred, answers, opinion = contest
    others = [opinion(reach) for reach in reaches]
    voiced = [row for row in others if row is not None]
    if not voiced:
        return np.zeros(len(heats) * len(reaches) * len(weights), np.float32)
    tops = np.stack([scores, np.max(voiced, axis=0)])
    tops[:, barred] = -np.inf
    ids = np.append(answers, np.union1d(*(best(row, _RIVALS + len(answers)) for row in tops)))
    own = np.exp([log_softmax(scores, heat, known)[ids] for heat in heats], dtype=float)
    other = np.exp(
        [np.full(len(ids), -np.inf) if r is None else r[ids] for r in others], dtype=float
    )
    shares = weights[:, None]
    mixed = np.maximum(1 - shares, _LEAST_SHARE) * own[:, None, None] + shares * other[:, None]

    gains = _inverse_ranks(mixed, len(answers)) - _inverse_ranks(scores[ids], len(answers))
    return gains.astype(np.float32).ravel()


def _inverse_ranks(values: np.ndarray, answers: int) -> np.ndarray:
    """Their sum, for the first `answers` of each row among the rest.

    Some rivals are facts that nobody has told us of, such as the test split's. To count them would
    hide any harm to queries with many answers. So each answer that is ahead excuses one rival.
    """
    total = np.zeros(values.shape[:-1])
    for k in range(answers):
        own = values[..., k, None]
        rivals = np.count_nonzero(values[..., answers:] >= own, axis=-1)
        excused = np.count_nonzero(values[..., :answers] > own, axis=-1)
        total += 1 / (1 + np.maximum(rivals - excused, 0))
    return total
