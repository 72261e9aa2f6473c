"""A model's probabilities mixed with a memory's, and the fit of that on validation queries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from kgtrain.config.cost import LEAST_VALID
from kgtrain.core.arrays import (
    ANSWER_COLUMN,
    SIDES,
    Floats,
    Ids,
    Side,
    Triples,
    best,
)
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import reading
from kgtrain.core.scorer import Scorer
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.holdout import among
from kgtrain.data.known import TripleIndex, query_keys
from kgtrain.heads.memory.datastore import KnnSettings
from kgtrain.inference import sidecars
from kgtrain.inference.context import Context
from kgtrain.inference.metrics import paired, sparse_only
from kgtrain.inference.mixtures import Excluded, Mixture
from kgtrain.inference.retrievers import LogProbabilities, Retriever, log_softmax, open_retriever

# A flattened base has little probability for any one entity, so even a small weight moves ranks.
WEIGHTS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 0.99)
_LEAST_SHARE = 1e-30  # of the base, which thus orders what the memory has no vote for
_FACTORS = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0)  # of the base's likeliest temperature
_SHORTLIST = (
    100  # of each part. One that neither has so high could change a rank's inverse by little.
)
_FOLDS, _Z = 5, 1.645  # for a one-sided test at 5%
_PILOT, _FEWEST, _MOST = 100, 500, 10_000  # queries of each side
_SCORES = 1.5e8  # of each side, which bound their number


@dataclass(frozen=True)
class Mix:
    weight: float
    base_temperature: float
    reach: KnnSettings

    @classmethod
    def of_json(cls, found: Mapping[str, Any]) -> Self:
        reach = KnnSettings(int(found["neighbours"]), float(found["temperature"]))
        mix = cls(float(found["weight"]), float(found["base_temperature"]), reach)
        temperatures = mix.base_temperature, reach.temperature
        if not (
            0 <= mix.weight <= 1 and reach.neighbours >= 0 and all(h > 0 for h in temperatures)
        ):
            raise ValueError("its mix is out of range")
        return mix

    def to_json(self) -> dict[str, Any]:
        own = {"weight": self.weight, "base_temperature": self.base_temperature}
        return own | self.reach._asdict()

    def scores(self, base: Floats, known: Ids, retrieved: LogProbabilities) -> Floats:
        """The logarithms of one query's mixed probabilities."""
        own = log_softmax(base, self.base_temperature, known)
        if (other := retrieved(self.reach)) is None:
            return own
        own += np.float32(np.log(max(1 - self.weight, _LEAST_SHARE)))
        other += np.float32(np.log(self.weight))
        # np.logaddexp is several times slower.
        return np.maximum(own, other) + np.log1p(np.exp(-np.abs(own - other)))


class ValidationQuery(NamedTuple):
    """A validation query."""

    scores: Floats  # the base's, of every entity
    known: Ids  # that are no part of a sum of probabilities
    masked: Ids  # and no candidates. The other held-out answers are here alone.
    answers: Ids
    retrieved: LogProbabilities


def likeliest_temperature(queries: Iterable[ValidationQuery]) -> float:
    """A margin's scores are no logarithms of probabilities, and may have any scale."""
    temperatures, likelihoods = np.empty(0), np.empty(0)
    for scores, known, _, answers, _ in queries:
        if not len(temperatures):
            temperatures = 2 ** (
                np.log2(float(scores.std()) or 1.0).round() + np.arange(-6, 6, 0.5)
            )
            likelihoods = np.zeros(len(temperatures))
        likelihoods += [
            log_softmax(scores, temperature, known)[answers].mean() for temperature in temperatures
        ]
    return float(temperatures[likelihoods.argmax()])


def fit(
    queries: Iterable[ValidationQuery],
    temperature: float,
    reaches: Sequence[KnnSettings],
    weight: float | None,
) -> tuple[Mix, float]:
    """The mix with the best MRR, and its gain on queries that had no part in its choice.

    Unless the `weight` is given, it is zero if that gain could well be chance.
    """
    temperatures = [float(f"{temperature * factor:.3g}") for factor in _FACTORS]
    weights = WEIGHTS if weight is None else (weight,)
    mixes = [
        Mix(own, temperature, reach)
        for temperature in temperatures
        for reach in reaches
        for own in weights
    ]
    found = [
        (_gains(each, temperatures, reaches, np.array(weights)), each.answers) for each in queries
    ]
    gains, counts = np.array([each[0] for each in found]), np.array([len(e[1]) for e in found])
    totals, folds = gains.sum(axis=0, dtype=float), np.arange(len(gains)) % _FOLDS
    chosen = np.array([(totals - gains[k::_FOLDS].sum(axis=0)).argmax() for k in range(_FOLDS)])
    fair = gains[np.arange(len(gains)), chosen[folds]]
    gain, mix = float(fair.sum() / counts.sum()), mixes[int(totals.argmax())]
    if weight is None and gain <= _Z * np.linalg.norm(fair - gain * counts) / counts.sum():
        mix = Mix(0.0, mix.base_temperature, reaches[0])
    return mix, gain


def _gains(
    query: ValidationQuery,
    temperatures: Sequence[float],
    reaches: Sequence[KnnSettings],
    weights: np.ndarray,
) -> Floats:
    """For each mix, what it adds to the inverse ranks of the query's answers."""
    scores, known, masked, answers, retrieved = query
    others = [retrieved(reach) for reach in reaches]
    found = [row for row in others if row is not None]
    if not found:
        return np.zeros(len(temperatures) * len(reaches) * len(weights), np.float32)
    tops = np.stack([scores, np.max(found, axis=0)])
    tops[:, masked] = -np.inf
    ids = np.append(answers, np.union1d(*(best(row, _SHORTLIST + len(answers)) for row in tops)))
    own = np.exp(
        [log_softmax(scores, temperature, known)[ids] for temperature in temperatures], dtype=float
    )
    other = np.exp(
        [np.full(len(ids), -np.inf) if r is None else r[ids] for r in others], dtype=float
    )
    shares = weights[:, None]
    mixed = np.maximum(1 - shares, _LEAST_SHARE) * own[:, None, None] + shares * other[:, None]

    gains = _inverse_ranks(mixed, len(answers)) - _inverse_ranks(scores[ids], len(answers))
    return gains.astype(np.float32).ravel()


def _inverse_ranks(values: np.ndarray, answers: int) -> np.ndarray:
    """Their sum, for the first `answers` of each row among the rest.

    Some of those are facts that we do not know of, such as the test split's. To count them would
    hide any harm to queries with many answers. So one is left out per answer ahead.
    """
    total = np.zeros(values.shape[:-1])
    for k in range(answers):
        own = values[..., k, None]
        candidates = np.count_nonzero(values[..., answers:] >= own, axis=-1)
        ahead = np.count_nonzero(values[..., :answers] > own, axis=-1)
        total += 1 / (1 + np.maximum(candidates - ahead, 0))
    return total


class Interpolation(Mixture):
    """Relations and whole triples keep the base's scores."""

    def __init__(self, base: Scorer, retriever: Retriever, excluded: Excluded, mix: Mix) -> None:
        super().__init__([base])
        self._retriever, self._excluded, self._mix = retriever, excluded, mix

    def combine(self, scores: list[Floats], side: Side, queries: Triples, answers: Any) -> Floats:
        column, (rows,) = ANSWER_COLUMN[side], scores
        known = [*map(np.flatnonzero, self._excluded(column, queries))]
        retrieved = self._retriever.retrieve(column, queries, known)
        for row, own, other in zip(rows, known, retrieved, strict=True):
            row[:] = self._mix.scores(row, own, other)
        return rows


class MemoryContext(Context):
    """A model with a memory or a decoder. Their mix is fitted once, and kept with the model."""

    def __init__(self, base: Context, path: Path, weight: float | None) -> None:
        """Without a `weight`, that is fitted too."""
        require(not base.unseen, "a memory has no queries like a text: drop --memory")
        self.model, self.scorer, self.unseen = base.model, base.scorer, 0
        self.retriever = retriever = open_retriever(path, base.graph)
        self.graph = replace(base.graph, splits={"train": retriever.facts[0]} | base.graph.splits)
        self._facts = [*base._facts, *(("memory", TripleIndex(part)) for part in retriever.facts)]
        self.learned = [*base.learned, *map(TripleIndex, retriever.facts)]
        train = self.graph.splits["train"]
        self.held_out = base.held_out[~among(self.graph, base.held_out, train, *retriever.trained)]
        self.mix, self.gain, sidecar = self._fitted(weight)
        self._say(weight)
        if self.mix.weight:  # whose scores have probabilities of their own
            self.scorer = Interpolation(base.scorer, retriever, self.excluded, self.mix)
            folder = self.model.folder if weight is None else None
            self.model = replace(
                self.model, calibration=sidecar, calibration_file=self._sidecar_name, folder=folder
            )

    def comparison(self, triples: Triples, ranks: Ids, base: Ids) -> dict[str, Any]:
        """Its ranks beside those of the model alone, in types that JSON has."""
        return {
            "kind": self.retriever.kind,
            **self.mix.to_json(),
            "all": paired(ranks, base),
            "sparse": paired(sparse_only(self.graph, triples, ranks), base),
        }

    @property
    def _sidecar_name(self) -> str:
        return sidecars.MIXTURE.format(self.retriever.identity)

    def _fitted(self, weight: float | None) -> tuple[Mix, float | None, dict[str, Any]]:
        model, path = self.model, None
        # What was fitted stays when facts are added, but goes with any that it was fitted with.
        now = {"additions": self.retriever.additions}
        if weight is None and model.folder and model.is_in_folder and model.graph.splits:
            path = model.folder / self._sidecar_name
            try:
                sidecar = sidecars.read_sidecar(path)
                with reading(path):
                    then = sidecar.get("additions", [])
                    is_own = sidecar.get("stamp") == sidecars.fingerprint(model.arrays)
                    if is_own and then == now["additions"][: len(then)]:
                        return Mix.of_json(sidecar["mix"]), float(sidecar["gain"]), sidecar | now
            except KgtrainError as error:
                log.warning(f"the mix is fitted again: {error}")
        valid = self.held_out
        if weight == 0 or (weight and len(valid) < LEAST_VALID):
            return Mix(weight, 1.0, self.retriever.reaches[0]), None, {}
        require(
            len(valid) >= LEAST_VALID,
            f"to weigh the {self.retriever.kind} takes {LEAST_VALID} validation triples that "
            f"neither it nor the model has learned, and there are {len(valid)}: give "
            "--memory_weight" + ", or DATA with a valid split" * (not model.graph.splits),
        )
        model.verify()
        log.info(f"Fitting the mix with the {self.retriever.kind} on validation triples.")
        temperature = likeliest_temperature(self._validation_queries(valid, _PILOT))
        count = int(np.clip(_SCORES / len(self.graph.entities), _FEWEST, _MOST))
        mix, gain = fit(
            self._validation_queries(valid, count), temperature, self.retriever.reaches, weight
        )
        sidecar = sidecars.with_fingerprint(
            {"mix": mix.to_json(), "gain": gain} | now, model.arrays
        )
        try:
            if path:
                sidecars.write_sidecar(path, sidecar)
        except KgtrainError as error:
            log.warning(f"the mix is not kept for the next time: {error}")
        return mix, gain, sidecar

    def _validation_queries(self, valid: Triples, count: int) -> Iterator[ValidationQuery]:
        """The test split has no part in this, not even as a filter."""
        random, facts = generator(0, Stream.MIXING), TripleIndex(valid)
        for side in SIDES:
            _, first = np.unique(query_keys(valid, side), return_index=True)
            picks = np.sort(random.choice(len(first), min(count, len(first)), replace=False))
            queries, column = valid[first[picks]], ANSWER_COLUMN[side]
            rows, answers = facts.answers(column, queries)
            bounds = np.searchsorted(rows, np.arange(len(queries) + 1))
            for part, scores in self.scans(column, queries):
                excluded = [*map(np.flatnonzero, self.excluded(column, queries[part]))]
                found = self.retriever.retrieve(column, queries[part], excluded)
                for k, row, known, retrieved in zip(part, scores, excluded, found, strict=True):
                    own = answers[bounds[k] : bounds[k + 1]]
                    yield ValidationQuery(row, known, np.append(known, own), own, retrieved)

    def _say(self, weight: float | None) -> None:
        kind = self.retriever.kind
        gain = "" if self.gain is None else f" Its gain in validation MRR is {self.gain:+.4f}."
        if weight is None and not self.mix.weight:
            log.warning(
                f"the {kind} does not help this model beyond chance, so its weight is zero.{gain}"
            )
        else:
            log.info(f"The {kind} has a weight of {self.mix.weight:g}.{gain}")
