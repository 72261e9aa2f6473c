"""A model's probabilities mixed with a memory's, and the fit of that on validation queries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from kgtrain.config.cost import LEAST_VALID
from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Side, Triples, best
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
from kgtrain.inference.ranks import inverse_ranks
from kgtrain.inference.retrievers import (
    LiveMemory,
    LogProbabilities,
    Retriever,
    log_softmax,
    open_retriever,
)

# A flattened base has little probability for any one entity, so even a small weight moves ranks.
WEIGHTS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 0.99)
_LEAST_SHARE = 1e-30  # of the base, which thus orders what the memory has no vote for
_FACTORS = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0)  # of the base's likeliest temperature
_OCTAVES = np.arange(-6, 6, 0.5)  # around the scores' spread, among which that is sought
_SHORTLIST = 100  # of each part. One that neither has so high changes an inverse rank by little.
_FOLDS, _Z = 5, 1.645  # for a one-sided test at 5%
_PILOT, _FEWEST, _MOST = 100, 500, 10_000  # queries of each side
_SCORES = 1.5e8  # of each side, which bound their number


@dataclass(frozen=True)
class Mix:
    weight: float
    base_temperature: float
    knn: KnnSettings

    @classmethod
    def of_json(cls, found: Mapping[str, Any]) -> Self:
        knn = KnnSettings(int(found["neighbours"]), float(found["temperature"]))
        mix = cls(float(found["weight"]), float(found["base_temperature"]), knn)
        is_positive = mix.base_temperature > 0 and knn.temperature > 0
        if not (is_positive and 0 <= mix.weight <= 1 and knn.neighbours >= 0):
            raise ValueError("its mix is out of range")
        return mix

    def to_json(self) -> dict[str, Any]:
        own = {"weight": self.weight, "base_temperature": self.base_temperature}
        return own | self.knn._asdict()

    def scores(self, base: Floats, known: Ids, retrieved: LogProbabilities) -> Floats:
        """The logarithms of one query's mixed probabilities."""
        own = log_softmax(base, self.base_temperature, known)
        if (other := retrieved(self.knn)) is None:
            return own
        own += np.float32(np.log(max(1 - self.weight, _LEAST_SHARE)))
        other += np.float32(np.log(self.weight))
        # np.logaddexp is several times slower.
        return np.maximum(own, other) + np.log1p(np.exp(-np.abs(own - other)))


class ValidationQuery(NamedTuple):
    scores: Floats  # the base's, of every entity
    known: Ids  # that are no part of a sum of probabilities
    answers: Ids  # that are held out
    retrieved: LogProbabilities


def likeliest_temperature(queries: Iterable[ValidationQuery]) -> float:
    """A margin's scores are no logarithms of probabilities, and may have any scale."""
    grid, likelihoods = np.empty(0), np.zeros(len(_OCTAVES))
    for scores, known, answers, _ in queries:
        if not len(grid):
            grid = 2 ** (np.log2(float(scores.std()) or 1.0).round() + _OCTAVES)
        likelihoods += [log_softmax(scores, each, known)[answers].mean() for each in grid]
    return float(grid[likelihoods.argmax()])


def fit(
    queries: Iterable[ValidationQuery],
    temperature: float,
    knn_grid: Sequence[KnnSettings],
    weight: float | None,
) -> tuple[Mix, float]:
    """The mix with the best MRR, and its gain on queries that had no part in its choice.

    Unless the `weight` is given, it is zero if that gain could well be chance.
    """
    temperatures = [float(f"{temperature * factor:.3g}") for factor in _FACTORS]
    weights = WEIGHTS if weight is None else (weight,)
    mixes = [Mix(own, base, knn) for base, knn, own in product(temperatures, knn_grid, weights)]
    found = [
        (_gains(q, temperatures, knn_grid, np.array(weights)), len(q.answers)) for q in queries
    ]
    gains, counts = (np.array(part) for part in zip(*found, strict=True))
    totals, folds = gains.sum(axis=0, dtype=float), np.arange(len(gains)) % _FOLDS
    chosen = np.array([(totals - gains[k::_FOLDS].sum(axis=0)).argmax() for k in range(_FOLDS)])
    fair = gains[np.arange(len(gains)), chosen[folds]]
    gain, mix = float(fair.sum() / counts.sum()), mixes[int(totals.argmax())]
    if weight is None and gain <= _Z * np.linalg.norm(fair - gain * counts) / counts.sum():
        mix = Mix(0.0, mix.base_temperature, knn_grid[0])
    return mix, gain


def _gains(
    query: ValidationQuery,
    temperatures: Sequence[float],
    knn_grid: Sequence[KnnSettings],
    weights: np.ndarray,
) -> Floats:
    """For each mix, what it adds to the inverse ranks of the query's answers."""
    scores, known, answers, retrieved = query
    others = [retrieved(knn) for knn in knn_grid]
    found = [row for row in others if row is not None]
    if not found:
        return np.zeros(len(temperatures) * len(knn_grid) * len(weights), np.float32)
    tops = np.stack([scores, np.max(found, axis=0)])
    tops[:, np.append(known, answers)] = -np.inf
    ids = np.append(answers, np.union1d(*(best(row, _SHORTLIST + len(answers)) for row in tops)))
    own = np.exp([log_softmax(scores, each, known)[ids] for each in temperatures], dtype=float)
    nothing = np.full(len(ids), -np.inf)
    other = np.exp([nothing if row is None else row[ids] for row in others], dtype=float)
    shares = weights[:, None]
    mixed = np.maximum(1 - shares, _LEAST_SHARE) * own[:, None, None] + shares * other[:, None]
    gains = inverse_ranks(mixed, len(answers)) - inverse_ranks(scores[ids], len(answers))
    return gains.astype(np.float32).ravel()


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
        self.model, self.scorer, self.unseen, self._scans = base.model, base.scorer, 0, base._scans
        self.reranker, self._graphs = base.reranker, base._graphs
        self.retriever = retriever = open_retriever(path, base.graph)
        self.graph = replace(base.graph, splits={"train": retriever.facts[0]} | base.graph.splits)
        facts = [*map(TripleIndex, retriever.facts)]
        self._facts = [*base._facts, *(("memory", each) for each in facts)]
        self.learned = [*base.learned, *facts]
        self.unmixed = Context._ranker(self, self.learned)
        self.held_out = base.held_out[~among(self.graph, base.held_out, *retriever.trained)]
        self.mix, self.gain, sidecar = self._fitted(weight)
        self._say(weight)
        if isinstance(retriever, LiveMemory):
            self.support = partial(retriever.support, self.mix.knn)
        if self.mix.weight:  # whose scores have probabilities of their own
            if not self.reranks:
                self.scorer = Interpolation(base.scorer, retriever, self.excluded, self.mix)
            folder = self.model.folder if weight is None else None
            self.model = replace(
                self.model, calibration=sidecar, calibration_file=self._sidecar_name, folder=folder
            )

    def _ranker(self, facts: Sequence[TripleIndex]) -> Scorer:
        """A reranker's log odds take the place of the model's scores in the mix."""
        own = self.unmixed if self.reranks and facts is self.learned else super()._ranker(facts)
        is_mixed = self.reranks and self.mix.weight
        return Interpolation(own, self.retriever, self.excluded, self.mix) if is_mixed else own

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
        return sidecars.MIXTURE.format(self.retriever.identity + "_reranked" * self.reranks)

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
                    is_own = sidecars.is_of(sidecar, model.arrays)
                    if is_own and then == now["additions"][: len(then)]:
                        return Mix.of_json(sidecar["mix"]), float(sidecar["gain"]), sidecar | now
            except KgtrainError as error:
                log.warning(f"the mix is fitted again: {error}")
        valid = self.held_out
        if weight == 0 or (weight and len(valid) < LEAST_VALID):
            return Mix(weight, 1.0, self.retriever.knn_grid[0]), None, {}
        require(
            len(valid) >= LEAST_VALID,
            f"to weigh the {self.retriever.kind} takes {LEAST_VALID} validation triples that "
            f"neither it nor the model has learned, and there are {len(valid)}: give "
            "--memory_weight" + ", or DATA with a valid split" * (not model.graph.splits),
        )
        model.verify()
        log.info(f"Fitting the mix with the {self.retriever.kind} on validation triples.")
        temperature = likeliest_temperature(self._queries(_PILOT))
        count = int(np.clip(_SCORES / len(self.graph.entities), _FEWEST, _MOST))
        mix, gain = fit(self._queries(count), temperature, self.retriever.knn_grid, weight)
        found = {"mix": mix.to_json(), "gain": gain}
        sidecar = sidecars.with_fingerprint(found | now, model.arrays)
        try:
            if path:
                sidecars.write_sidecar(path, sidecar)
        except KgtrainError as error:
            log.warning(f"the mix is not kept for the next time: {error}")
        return mix, gain, sidecar

    def _queries(self, count: int) -> Iterator[ValidationQuery]:
        """The test split has no part in this, not even as a filter."""
        random, facts = generator(0, Stream.MIXING), TripleIndex(valid := self.held_out)
        for side in SIDES:
            _, first = np.unique(query_keys(valid, side), return_index=True)
            picks = np.sort(random.choice(len(first), min(count, len(first)), replace=False))
            queries, column = valid[first[picks]], ANSWER_COLUMN[side]
            rows, answers = facts.answers(column, queries)
            bounds = np.searchsorted(rows, np.arange(len(queries) + 1))
            for part, scores in self.scans(column, queries, self.unmixed):
                excluded = [*map(np.flatnonzero, self.excluded(column, queries[part]))]
                found = self.retriever.retrieve(column, queries[part], excluded)
                for k, row, known, retrieved in zip(part, scores, excluded, found, strict=True):
                    yield ValidationQuery(row, known, answers[bounds[k] : bounds[k + 1]], retrieved)

    def _say(self, weight: float | None) -> None:
        kind = self.retriever.kind
        gain = "" if self.gain is None else f" Its gain in validation MRR is {self.gain:+.4f}."
        if weight is None and not self.mix.weight:
            log.warning(
                f"the {kind} does not help this model beyond chance, so its weight is zero.{gain}"
            )
        else:
            log.info(f"The {kind} has a weight of {self.mix.weight:g}.{gain}")
