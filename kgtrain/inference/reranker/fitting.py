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
from kgtrain.inference.reranker.shortlists import QUERIES_AT_ONCE, Shortlister
from kgtrain.kernels.buffers import Threads

FOLDS = 4
_Z = 1.645  # for a one-sided test at 5%
_LEAST_LONE = 50  # queries whose anchor has no edge
_MOST_RELATIONS = 512  # directed ones with weights of their own
_MOST_CALIBRATED = 8000  # queries


class HeldOutLists(NamedTuple):
    """For each held-out query. The first four are `Examples`, but for standardising."""

    features: np.ndarray
    relations: Ids
    is_listed: np.ndarray
    is_answer: np.ndarray
    scores: Floats  # of the shortlist, before reranking
    answers: Ids  # how many it has, listed or not
    is_lone: np.ndarray  # whether its anchor has no edge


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

    An entity with no edge is left off every list. It is there only because a held-out triple has
    it, and the network must not learn to look for such.
    """
    graph, random, jobs = lister.evidence.graph, generator(0, Stream.RERANKER), []
    for side in SIDES:
        own = triples[graph.degrees(triples[:, ANSWER_COLUMN[side]]) > 0]
        keys = np.sort(random.permutation(np.unique(query_keys(own, side)))[: most // 2])
        answers = KnownAnswers([own], side)
        jobs += [(side, answers, block) for block in blocks_of(keys, QUERIES_AT_ONCE)]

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
    lists = HeldOutLists(*map(np.concatenate, zip(*parts, strict=True)))
    features, count = lists.features, len(lists.features)
    sample = features[:: 1 + count // 2000].astype(np.float32)
    sample = sample[lists.is_listed[:: 1 + count // 2000]]
    centre, spread = sample.mean(axis=0), sample.std(axis=0) + np.float32(0.05)
    for block in blocks_of(features, QUERIES_AT_ONCE):
        block.view(np.int16)[:] = (standardised(block, centre, spread) * FIXED_POINT).round()
    relations, sizes = np.unique(lists.relations, return_counts=True)
    common = np.sort(relations[best(sizes, _MOST_RELATIONS)])
    examples = Examples(features.view(np.int16), rows_of(common, lists.relations), *lists[2:4])
    folds = generator(0, Stream.RERANKER, 0).permutation(count) % FOLDS
    members = [np.empty(0, np.float32)] * FOLDS
    unmet = np.empty(lists.scores.shape, np.float32)

    def work(own: range) -> None:
        for done, fold in enumerate(own):
            random, turn = generator(0, Stream.RERANKER, 1, fold), period.share(1 / len(own[done:]))
            rows = np.flatnonzero(folds != fold)
            members[fold] = train(examples, rows, len(common) + 1, random, turn.elapsed)
            for rows in blocks_of(np.flatnonzero(folds == fold), QUERIES_AT_ONCE):
                unmet[rows] = examples.forward(Weights(members[fold], len(centre)), rows).logits

    threads.map(work, [range(k, FOLDS, threads.count) for k in threads.numbers])
    before, after = (_inverse_ranks(each, lists) for each in (lists.scores, unmet))
    calibrator = calibration.fit(_queries(unmet, lists))
    network = Network(
        centre, spread, common, np.array(members), lists.is_lone.sum() >= _LEAST_LONE, calibrator
    )
    return network, Gain.of(before, after, lists.answers)


def _inverse_ranks(scores: Floats, lists: HeldOutLists) -> np.ndarray:
    """Their sum for each query, filtered. An answer that is off the shortlist adds nothing."""
    rows, columns = np.nonzero(lists.is_answer)
    competes = lists.is_listed & ~lists.is_answer
    ahead = ((scores[rows] >= scores[rows, columns, None]) & competes[rows]).sum(axis=1)
    return np.bincount(rows, 1 / (1 + ahead), len(scores))


def _queries(logits: Floats, lists: HeldOutLists) -> Iterator[tuple[int, Floats, Ids]]:
    """As `calibration.fit` takes them."""
    rows, random = np.flatnonzero(lists.is_listed.any(axis=1)), generator(0, Stream.CALIBRATION)
    for row in rows[:: 1 + len(rows) // _MOST_CALIBRATED]:
        own = np.where(lists.is_listed[row], logits[row], -np.inf)
        facts = np.flatnonzero(lists.is_answer[row])
        yield int(lists.relations[row]), as_predicted(own, facts, random), facts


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
