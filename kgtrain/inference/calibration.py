"""From an answer's score and rank to the probability that it is a held-out fact.

The log odds are linear in the score, the logarithm of the rank, and its inverse. A score alone
would not do: a softmax leaves each query free to shift all of its scores.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kgtrain.config.cost import LEAST_VALID
from kgtrain.core.arrays import SIDE_OF, Floats, Ids, answered
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.files import reading
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.known import TripleIndex
from kgtrain.data.tables import TRIPLE
from kgtrain.inference import sidecars

if TYPE_CHECKING:
    from kgtrain.inference.context import Context

_BANDS = 60  # of ranks, each of which stands as one weighted candidate. The first hold one each.
# The precisions of the priors on the intercept, the score and the two of the rank: of the common
# weights, and of a relation's departure from those.
_COMMON, _OWN = np.array([0.01, 0.1, 0.1, 1.0]), np.array([2.0, 8.0, 8.0, 8.0])
_ROUNDS = 25
_FEWEST, _MOST = 200, 1000  # queries that a calibrator is fitted on
_WORK = 1e11  # multiplications, which bound their number: about three seconds
_FITTING = threading.Lock()  # one for all, since a model's contexts share its calibration


@dataclass(frozen=True)
class Calibrator:
    common: list[float]
    by_relation: Mapping[int, list[float]]

    @classmethod
    def of_json(cls, found: Mapping[str, Any]) -> Self:
        weights = np.array([found["common"], *found["by_relation"].values()], float)
        if weights.shape[1:] not in [(3,), (4,)] or not np.isfinite(weights).all():
            raise ValueError("a calibrator has three or four finite weights")
        common, *own = np.pad(weights, [(0, 0), (0, 4 - weights.shape[1])]).tolist()
        return cls(common, dict(zip(map(int, found["by_relation"]), own, strict=True)))

    def probabilities(self, relations: np.ndarray, scores: Floats, ranks: Ids) -> np.ndarray:
        weights = np.array([self.by_relation.get(each, self.common) for each in relations.tolist()])
        return logistic((weights.reshape(-1, 4) * _features(scores, ranks)).sum(axis=1))


def _features(scores: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    return np.stack([np.ones(len(scores)), scores, np.log(ranks), 1 / ranks], axis=1)


def fit(queries: Iterable[tuple[int, Floats, Ids]]) -> Calibrator:
    """Each query has a relation, its candidates' scores, and the places of its facts.

    Those that are no candidates score minus infinity.
    """
    relations, scores, ranks, counts, facts = np.concatenate([_bands(*q) for q in queries], axis=1)
    centre, spread = scores.mean(), scores.std() or 1.0
    features = _features((scores - centre) / spread, ranks)
    (common,) = _regression(features, counts, facts, np.zeros(len(scores), int), 0, _COMMON)
    ids, groups = np.unique(relations.astype(int), return_inverse=True)
    weights = np.vstack([common, _regression(features, counts, facts, groups, common, _OWN)])
    weights[:, 1] /= spread
    weights[:, 0] -= centre * weights[:, 1]
    first, *own = ([float(f"{each:.7g}") for each in row] for row in weights)
    return Calibrator(first, dict(zip(ids.tolist(), own, strict=True)))


def _bands(relation: int, scores: Floats, facts: Ids) -> np.ndarray:
    """(5, bands): the relation, the middle score and rank, the candidates, and the facts."""
    falling = np.sort(-scores[scores > -np.inf])
    edges = np.unique(np.geomspace(1, len(falling) + 1, _BANDS).round().astype(int)) - 1
    middles, counts = (edges[:-1] + edges[1:] - 1) // 2, np.diff(edges)
    # Facts that tie with others are spread evenly over those places.
    starts, stops = (np.searchsorted(falling, -scores[facts], side) for side in ("left", "right"))
    passed = ((edges[:, None] - starts) / np.maximum(stops - starts, 1)).clip(0, 1)
    hits = np.diff(passed[:, stops > starts].sum(axis=1))
    return np.stack([np.full(len(counts), relation), -falling[middles], middles + 1, counts, hits])


def logistic(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _regression(
    features: np.ndarray,
    counts: np.ndarray,
    facts: np.ndarray,
    groups: Ids,
    prior: Any,
    precision: np.ndarray,
) -> np.ndarray:
    """(groups, 4) weights, by Newton's method. A step that does not gain is halved."""
    count = groups.max() + 1

    def summed(values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(groups, each, count) for each in values.T], axis=1)

    weights = np.zeros((count, 4)) + prior
    steps, losses = np.zeros((count, 4)), np.full(count, np.inf)
    squares = (features[:, :, None] * features[:, None]).reshape(-1, 16)
    for _ in range(_ROUNDS):
        tried = weights + steps
        logits = np.einsum("ij,ij->i", features, tried[groups])
        loss = np.bincount(groups, counts * np.logaddexp(0, logits) - facts * logits, count)
        loss += (tried - prior) ** 2 @ precision / 2
        probabilities, gains = logistic(logits), loss < losses
        gradients = summed(features * (facts - counts * probabilities)[:, None])
        gradients -= (tried - prior) * precision
        variances = counts * probabilities * (1 - probabilities)
        hessians = summed(squares * variances[:, None]).reshape(-1, 4, 4)
        newton = np.linalg.solve(hessians + np.diag(precision), gradients[..., None])[..., 0]
        weights[gains], losses[gains] = tried[gains], loss[gains]
        if np.abs(steps := np.where(gains[:, None], newton, steps / 2)).max() < 1e-4:
            break
    return weights


class Calibration:
    def __init__(self, context: "Context") -> None:
        self._context, model = context, context.model
        is_own = sidecars.is_of(model.calibration, model.arrays)
        self._calibrators: dict[int, Calibrator | None] = {}
        for column, side in SIDE_OF.items():
            if is_own and side in model.calibration:
                with reading(f"the model's {model.calibration_file}"):
                    self._calibrators[column] = Calibrator.of_json(model.calibration[side])

    def calibrator(self, column: int) -> Calibrator | None:
        """None if there is too little to fit one on."""
        if column not in self._calibrators:
            with _FITTING:
                if column not in self._calibrators:  # or another thread has fitted it meanwhile
                    self._find(column)
        return self._calibrators[column]

    def _find(self, column: int) -> None:
        if not self._can_fit:
            self._calibrators[column] = None
            log.warning(
                f"there are no probabilities: they take {LEAST_VALID} validation triples that "
                "were not trained on"
            )
            return
        log.debug(f"Calibrating the probability of a {TRIPLE[column]}.")
        self._fit(column)

    def prepare(self) -> None:
        """Fit those of heads and tails now, if that is quick."""
        for column in SIDE_OF:
            is_due = self._can_fit and column not in self._calibrators
            if is_due and self._afforded(column) >= _FEWEST:
                self._fit(column)

    @property
    def _can_fit(self) -> bool:
        return bool(self._context.learned) and len(self._context.held_out) >= LEAST_VALID

    def _afforded(self, column: int) -> int:
        """Going by how much slower than a matrix product each way of scoring is."""
        scorer = self._context.scorer
        return int(_WORK / (scorer.candidates(column) * scorer.dimension * scorer.slowness))

    def _fit(self, column: int) -> None:
        self._context.model.verify()
        self._calibrators[column] = fit(self._queries(column))
        if not (model := self._context.model).graph.splits:  # but DATA, which may change
            return
        fitted = {TRIPLE[column]: vars(each) for column, each in self._calibrators.items() if each}
        model.calibration.update(sidecars.with_fingerprint(fitted, model.arrays))
        if model.folder and model.is_in_folder and not model.is_read_only:
            try:
                sidecars.write_sidecar(model.folder / model.calibration_file, model.calibration)
            except (KgtrainError, OSError) as error:
                log.warning(f"the calibration is not kept for the next time: {error}")

    def _queries(self, column: int) -> Iterator[tuple[int, Floats, Ids]]:
        """The test split has no part in this, not even as a filter."""
        context, valid = self._context, TripleIndex(self._context.held_out)
        queries = np.unique(answered(context.held_out, column, 0), axis=0)
        count = min(max(self._afforded(column), _FEWEST), _MOST)
        queries = generator(0, Stream.CALIBRATION).permutation(queries)[:count]
        has_loops = context.loops_among([*context.learned, valid])
        for part, scores in context.scans(column, queries, context.judged):
            for learned in context.learned:
                scores[learned.answers(column, queries[part])] = -np.inf
            context.mask(column, queries[part], scores, has_loops)
            rows, answers = valid.answers(column, queries[part])
            for row, relation in enumerate(queries[part, 1].tolist()):
                yield relation, scores[row], np.unique(answers[rows == row])
