"""Fitting a network on held-out triples, and judging it on the folds that it has not met."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Side, Triples, best, blocks_of
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Period
from kgtrain.data.known import KnownAnswers, query_keys, split_keys
from kgtrain.heads.rules.graph import directed
from kgtrain.inference import calibration
from kgtrain.inference.reranker.network import (
    FIXED_POINT,
    Examples,
    Network,
    Weights,
    rows_of,
    standardised,
    train,
)
from kgtrain.inference.reranker.shortlists import QUERIES_AT_ONCE, WIDTH, Shortlister
from kgtrain.kernels.buffers import Threads

FOLDS = 4
_Z = 1.645  # for a one-sided test at 5%
_LEAST_LONE = 50  # queries whose anchor has no edge
_MOST_RELATIONS = 512  # directed ones with weights of their own
_MOST_CALIBRATED = 8000  # queries


class HeldOutLists(NamedTuple):
    """For each of some held-out queries, whose shortlists are of one width."""

    features: np.ndarray
    relations: Ids
    is_listed: np.ndarray
    is_answer: np.ndarray
    scores: Floats  # of the shortlist, before reranking
    answers: Ids  # how many it has, listed or not
    is_lone: np.ndarray  # whether its anchor has no edge
    repeats: int = 1  # of each in an epoch


class Gain(NamedTuple):
    """In MRR, on queries that the network has not met."""

    queries: int
    before: float
    after: float
    error: float  # the standard error of the difference

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray, answers: Ids) -> "Gain":
        """From each query's sums of inverse ranks, and its number of answers."""
        total, gaps = answers.sum(), after - before
        error = np.linalg.norm(gaps - gaps.sum() / total * answers) / total
        return cls(len(gaps), float(before.sum() / total), float(after.sum() / total), float(error))

    @property
    def is_clear(self) -> bool:
        return self.after - self.before > _Z * self.error


def held_out_lists(
    lister: Shortlister, triples: Triples, most: int, threads: Threads, period: Period
) -> list[HeldOutLists]:
    """From at most so many queries of triples that neither the scorers nor the graph have.

    A query with a wide shortlist counts as several.
    An entity with no edge is left off every list. It is there only because a held-out triple has
    it, and the network must not learn to look for such.
    """
    graph, random, jobs = lister.evidence.graph, generator(0, Stream.RERANKER), []
    for side in SIDES:
        own = triples[graph.degrees(triples[:, ANSWER_COLUMN[side]]) > 0]
        keys = random.permutation(np.unique(query_keys(own, side)))[: most // 2]
        sizes = lister.widths(side, *split_keys(keys)) // WIDTH
        keys, answers = np.sort(keys[sizes.cumsum() <= most // 2]), KnownAnswers([own], side)
        jobs += [(side, answers, keys[block]) for block in lister.blocks(side, *split_keys(keys))]

    def listed(side: Side, answers: KnownAnswers, keys: Ids) -> HeldOutLists:
        anchors, relations = split_keys(keys)
        ids, features, scores, _ = lister.of(side, anchors, relations)
        is_listed, (rows, true) = (ids >= 0) & (graph.degrees(ids.clip(0)) > 0), answers.of(keys)
        is_answer = np.isin(np.arange(len(ids))[:, None] << 32 | ids, rows << 32 | true)
        examples = features.astype(np.float16), directed(side, relations), is_listed, is_answer
        return HeldOutLists(*examples, scores, np.bincount(rows), graph.degrees(anchors) == 0)

    found: list[HeldOutLists | None] = [None] * len(jobs)
    turns = iter(random.permutation(len(jobs)).tolist())

    def work(_: int) -> None:
        for turn in turns:
            found[turn] = listed(*jobs[turn])
            if period.is_over():
                return

    threads.map(work, threads.numbers)
    return [each for each in found if each]


def fit(parts: Sequence[HeldOutLists], threads: Threads, period: Period) -> tuple[Network, Gain]:
    features, is_listed, is_answer = (
        np.concatenate([_dealt(getattr(part, name)) for part in parts])
        for name in ("features", "is_listed", "is_answer")
    )
    counts = [len(part.answers) for part in parts]
    sizes = np.repeat([part.scores.shape[1] // WIDTH for part in parts], counts)  # in examples
    repeats = np.repeat([part.repeats for part in parts], counts).repeat(sizes)
    relations = np.concatenate([part.relations for part in parts]).repeat(sizes)
    stride = 1 + len(features) // 2000
    sample = features[::stride].astype(np.float32)[is_listed[::stride]]
    centre, spread = sample.mean(axis=0), sample.std(axis=0) + np.float32(0.05)
    for block in blocks_of(features, QUERIES_AT_ONCE):
        block.view(np.int16)[:] = (standardised(block, centre, spread) * FIXED_POINT).round()
    kinds, uses = np.unique(relations, return_counts=True)
    common = np.sort(kinds[best(uses, _MOST_RELATIONS)])
    examples = Examples(features.view(np.int16), rows_of(common, relations), is_listed, is_answer)
    folds = generator(0, Stream.RERANKER, 0).permutation(len(sizes)).repeat(sizes) % FOLDS
    members = [np.empty(0, np.float32)] * FOLDS
    unmet = np.empty(is_listed.shape, np.float32)

    def work(own: range) -> None:
        for done, fold in enumerate(own):
            random, turn = generator(0, Stream.RERANKER, 1, fold), period.share(1 / len(own[done:]))
            rows = np.arange(len(folds)).repeat(repeats * (folds != fold))
            members[fold] = train(examples, rows, len(common) + 1, random, turn.elapsed)
            for rows in blocks_of(np.flatnonzero(folds == fold), QUERIES_AT_ONCE):
                unmet[rows] = examples.forward(Weights(members[fold], len(centre)), rows).logits

    threads.map(work, [range(k, FOLDS, threads.count) for k in threads.numbers])
    ends = np.cumsum([part.scores.size // WIDTH for part in parts])
    logits = [*map(_gathered, np.split(unmet, ends[:-1]), counts)]
    before, after = (
        np.concatenate([*map(_inverse_ranks, each, parts)])
        for each in ([part.scores for part in parts], logits)
    )
    knows_lone_anchors = sum(part.is_lone.sum() for part in parts) >= _LEAST_LONE
    calibrator = calibration.fit(_queries(logits, parts))
    network = Network(centre, spread, common, np.array(members), knows_lone_anchors, calibrator)
    return network, Gain.of(before, after, np.concatenate([part.answers for part in parts]))


def _dealt(values: np.ndarray) -> np.ndarray:
    """A wide shortlist's candidates are dealt in turn to examples of the usual width.

    So each example is a fair sample of it, and all batches have one shape.
    """
    rest = values.shape[2:]
    return values.reshape(len(values), WIDTH, -1, *rest).swapaxes(1, 2).reshape(-1, WIDTH, *rest)


def _gathered(values: Floats, queries: int) -> Floats:
    """The inverse of `_dealt`."""
    return values.reshape(queries, -1, WIDTH).swapaxes(1, 2).reshape(queries, -1)


def _inverse_ranks(scores: Floats, lists: HeldOutLists) -> np.ndarray:
    """Their sum for each query, filtered. An answer that is off the shortlist adds nothing."""
    rows, columns = np.nonzero(lists.is_answer)
    competes = lists.is_listed & ~lists.is_answer
    ahead = ((scores[rows] >= scores[rows, columns, None]) & competes[rows]).sum(axis=1)
    return np.bincount(rows, 1 / (1 + ahead), len(scores))


def _queries(
    logits: Sequence[Floats], parts: Sequence[HeldOutLists]
) -> Iterator[tuple[int, Floats, Ids]]:
    """As `calibration.fit` takes them."""
    random = generator(0, Stream.CALIBRATION)
    queries = [
        (part, row, own[row])
        for own, part in zip(logits, parts, strict=True)
        for row in np.flatnonzero(part.is_listed.any(axis=1))
    ]
    for part, row, own in queries[:: 1 + len(queries) // _MOST_CALIBRATED]:
        facts, listed = (
            np.flatnonzero(part.is_answer[row]),
            np.where(part.is_listed[row], own, -np.inf),
        )
        yield int(part.relations[row]), as_predicted(listed, facts, random), facts


def as_predicted(logits: Floats, facts: Ids, random: np.random.Generator) -> Floats:
    """One query's, with as many other candidates masked as it has facts, if it has several.

    A prediction leaves the validation facts out, which are among the best candidates. To fit on
    lists like that, others must go, and they are drawn by their odds. A lone fact is only the
    reason why its query is here, and tells of no others.
    """
    draws, masked = logits + random.gumbel(size=len(logits)), logits.copy()
    draws[facts] = -np.inf
    if len(facts) > 1:
        masked[best(draws, len(facts))] = -np.inf
    return masked
