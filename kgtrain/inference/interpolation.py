"""A model's probabilities mixed with a memory's, and the fit of that on validation queries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from kgtrain.config.cost import LEAST_VALID
from kgtrain.core.arrays import (
    ANSWER_COLUMN,
    RELATION_COLUMN,
    SIDE_OF,
    SIDES,
    Floats,
    Ids,
    Triples,
    blocks_of,
    find,
)
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import reading
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.holdout import among
from kgtrain.data.known import TripleIndex, query_keys
from kgtrain.heads.link.scorer import Links
from kgtrain.heads.memory.datastore import KnnSettings
from kgtrain.inference import sidecars
from kgtrain.inference.context import Grounds
from kgtrain.inference.retrievers import Opinion, Retriever, log_softmax, open_retriever
from kgtrain.inference.source import Source
from kgtrain.kernels.top import best

# A flattened base has little chance for any one entity, so even a small weight moves ranks.
WEIGHTS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 0.99)
_LEAST_SHARE = 1e-30  # of the base, which thus orders what the memory has no vote for
_FACTORS = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0)  # of the base's likeliest temperature
_RIVALS = 100  # of each part. One that neither has so high could change a rank's inverse by little.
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


class ValidationQuery(NamedTuple):
    """A validation query."""

    scores: Floats  # the base's, of every entity
    known: Ids  # that are no part of a sum of chances
    barred: Ids  # and no rivals. The other held-out answers are here alone.
    answers: Ids
    opinion: Opinion


def likeliest_temperature(contests: Iterable[ValidationQuery]) -> float:
    """A margin's scores are no logarithms of chances, and may have any scale."""
    heats, likelihoods = np.empty(0), np.empty(0)
    for scores, known, _, answers, _ in contests:
        if not len(heats):
            heats = 2 ** (np.log2(float(scores.std()) or 1.0).round() + np.arange(-6, 6, 0.5))
            likelihoods = np.zeros(len(heats))
        likelihoods += [log_softmax(scores, heat, known)[answers].mean() for heat in heats]
    return float(heats[likelihoods.argmax()])


def fit(
    contests: Iterable[ValidationQuery],
    heat: float,
    reaches: Sequence[KnnSettings],
    weight: float | None,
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
    contest: ValidationQuery,
    heats: Sequence[float],
    reaches: Sequence[KnnSettings],
    weights: np.ndarray,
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


class Voices:
    """The two parts of a mixture."""

    def __init__(self, base: Grounds, recall: Retriever) -> None:
        self.base, self._recall = base, recall
        self.learned = [*base.learned, *map(TripleIndex, recall.facts)]

    def of(self, column: int, queries: Triples) -> Iterator[tuple[Floats, Ids, Opinion]]:
        """For each query: the base's scores, what is no answer to it, and the memory's opinion.

        Held-out answers stay in, or their labels would shift the chances of the others.
        """
        for part, scores in self.base.scans(column, queries):
            barred = np.zeros_like(scores)
            self.base.hold_to_types(column, queries[part], barred)
            for facts in self.learned:
                barred[facts.answers(column, queries[part])] = -np.inf
            known = [np.flatnonzero(row < 0) for row in barred]
            opinions = self._recall.opinions(column, queries[part], known)
            yield from zip(scores, known, opinions, strict=True)


class MemoryLinks(Links):
    """A score takes a query's whole row, in float32. Relations and triples keep the base's."""

    def __init__(self, voices: Voices, mix: Mix) -> None:
        self._voices, self._mix, self._base = voices, mix, voices.base.links
        self.spec, self.is_search = self._base.spec, False
        self._last: tuple[int, Ids, Floats] | None = None  # a column, its keys, and their rows

    def count(self, column: int) -> int:
        return self._base.count(column)

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        if column == RELATION_COLUMN:
            return self._base.scores(column, queries, candidates)
        ids = slice(None) if candidates is None else candidates
        return np.array([row[ids] for row in self._rows(column, queries)], np.float32)

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        if column == RELATION_COLUMN:
            return self._base.exact(triples)
        pairs = zip(self._rows(column, triples), triples[:, column], strict=True)
        return np.array([row[answer] for row, answer in pairs], np.float32)

    def _rows(self, column: int, queries: Triples) -> Iterator[Floats]:
        """The answers to one question are asked for several times over, so the last rows stay."""
        keys, last = query_keys(queries, SIDE_OF[column]), self._last
        if last and last[0] == column and (found := find(last[1], keys))[1].all():
            yield from (last[2][place] for place in found[0])
            return
        for part in blocks_of(np.arange(len(keys)), self._voices.base.queries_at_once(column)):
            distinct, first, places = np.unique(keys[part], return_index=True, return_inverse=True)
            rows = np.empty((len(distinct), self.count(column)), np.float32)
            for row, voices in zip(
                rows, self._voices.of(column, queries[part[first]]), strict=True
            ):
                row[:] = self._mix.scores(*voices)
            self._last = column, distinct, rows
            yield from (rows[place] for place in places)


class Remembering(Source):
    def __init__(self, base: Source, path: Path, weight: float | None) -> None:
        """Without a `weight`, that is fitted too."""
        require(not base.strangers, "a memory has no queries like a text: drop --memory")
        self.model, self.strangers, self.recall = base.model, 0, open_retriever(path, base.graph)
        self.graph = replace(base.graph, splits={"train": self.recall.facts[0]} | base.graph.splits)
        self._facts = [*base._facts, *(("memory", TripleIndex(part)) for part in self.recall.facts)]
        self._voices = Voices(base, self.recall)
        self.learned, train = self._voices.learned, self.graph.splits["train"]
        self.unseen = base.unseen[~among(self.graph, base.unseen, train, *self.recall.trained)]
        self.mix, self.gain, note = self._fitted(weight)
        self._say(weight)
        self.links = MemoryLinks(self._voices, self.mix) if self.mix.weight else base.links
        if self.mix.weight:  # whose scores have probabilities of their own
            folder = self.model.folder if weight is None else None
            self.model = replace(
                self.model, calibration=note, calibration_file=self._note_name, folder=folder
            )

    @property
    def _note_name(self) -> str:
        return sidecars.MIXTURE.format(self.recall.identity)

    def _fitted(self, weight: float | None) -> tuple[Mix, float | None, dict[str, Any]]:
        model, path = self.model, None
        # What was fitted stays when facts are added, but goes with any that it was fitted with.
        now = {"additions": self.recall.additions}
        if weight is None and model.folder and model.is_in_folder and model.graph.splits:
            path = model.folder / self._note_name
            try:
                note = sidecars.read_sidecar(path)
                with reading(path):
                    then = note.get("additions", [])
                    is_own = note.get("stamp") == sidecars.fingerprint(model.arrays)
                    if is_own and then == now["additions"][: len(then)]:
                        return Mix.of_json(note["mix"]), float(note["gain"]), note | now
            except KgtrainError as error:
                log.warning(f"the mix is fitted again: {error}")
        valid = self.unseen
        if weight == 0 or (weight and len(valid) < LEAST_VALID):
            return Mix(weight, 1.0, self.recall.reaches[0]), None, {}
        require(
            len(valid) >= LEAST_VALID,
            f"to weigh the {self.recall.kind} takes {LEAST_VALID} validation triples that neither "
            f"it nor the model has learned, and there are {len(valid)}: give --memory_weight"
            + ", or DATA with a valid split"
            * (not model.graph.splits),
        )
        model.verify()
        log.info(f"Fitting the mix with the {self.recall.kind} on validation triples.")
        heat = likeliest_temperature(self._contests(valid, _PILOT))
        count = int(np.clip(_SCORES / len(self.graph.entities), _FEWEST, _MOST))
        mix, gain = fit(self._contests(valid, count), heat, self.recall.reaches, weight)
        note = sidecars.with_fingerprint({"mix": mix.to_json(), "gain": gain} | now, model.arrays)
        try:
            if path:
                sidecars.write_sidecar(path, note)
        except KgtrainError as error:
            log.warning(f"the mix is not kept for the next time: {error}")
        return mix, gain, note

    def _contests(self, valid: Triples, count: int) -> Iterator[ValidationQuery]:
        """The test split has no part in this, not even as a filter."""
        random, facts = generator(0, Stream.MIXING), TripleIndex(valid)
        for side in SIDES:
            _, first = np.unique(query_keys(valid, side), return_index=True)
            picks = np.sort(random.choice(len(first), min(count, len(first)), replace=False))
            queries, column = valid[first[picks]], ANSWER_COLUMN[side]
            rows, answers = facts.answers(column, queries)
            bounds = np.searchsorted(rows, np.arange(len(queries) + 1))
            for k, (scores, known, opinion) in enumerate(self._voices.of(column, queries)):
                own = answers[bounds[k] : bounds[k + 1]]
                yield ValidationQuery(scores, known, np.append(known, own), own, opinion)

    def _say(self, weight: float | None) -> None:
        kind = self.recall.kind
        gain = "" if self.gain is None else f" Its gain in validation MRR is {self.gain:+.4f}."
        if weight is None and not self.mix.weight:
            log.warning(
                f"the {kind} does not help this model beyond chance, so its weight is zero.{gain}"
            )
        else:
            log.info(f"The {kind} has a weight of {self.mix.weight:g}.{gain}")
