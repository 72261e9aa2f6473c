"""The two things that are found from scores: the ranks of true answers, and the best answers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import NO_IDS, Floats, Ids, best, find, runs
from kgtrain.core.errors import require
from kgtrain.core.scorer import NOT_FINITE, Block, Prepared, Ties, finite

SPARE = 32  # more than are wanted go on to exact scoring, which may put them in another order
NO_PAIRS = NO_IDS, NO_IDS
_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 1 << 22, 1 << 12
_LONG_ROW = 1 << 11


def rank(
    prepared: Prepared,
    queries: Ids,
    answers: Ids,
    masked: tuple[Ids, Ids],
    blocks: Iterable[Ids],
    ties: Ties,
) -> Ids:
    """1 + the other candidates that beat each answer, and none, half or all of those that tie.

    Answer i belongs to query `queries[i]`. `masked` lists the (queries, entities) pairs that do not
    compete. Each block of candidates is sorted, and no candidate comes twice.
    """
    from kgtrain.kernels.cpu import ranking as kernels  # predictions must not wait for numba

    thresholds = (own_scores := finite(prepared.pairs(queries, answers)))[None]
    if ties != "pessimistic":
        above = np.nextafter(thresholds, np.inf)
        thresholds = above if ties == "optimistic" else np.concatenate([thresholds, above])
    counts, order = np.zeros(thresholds.shape, np.int64), masked[1].argsort()
    rows, entities = masked[0][order], masked[1][order]
    for candidates in blocks:
        start, stop = entities.searchsorted([candidates[0], candidates[-1] + 1])
        columns, found = find(candidates, entities[start:stop])
        pairs, (own, is_own) = (rows[start:stop][found], columns[found]), find(candidates, answers)
        if prepared.count:
            block = Block(candidates, pairs, np.where(is_own, own, -1))
            counts += prepared.count(block, queries, thresholds)
            continue
        scores = prepared.scores_near(candidates, queries, own_scores)
        require(kernels.all_finite(scores), NOT_FINITE)
        scores[pairs] = -np.inf
        counts -= is_own & (scores[queries, own] >= thresholds)  # an answer does not beat itself
        for k in range(len(counts)):
            kernels.count_at_least(scores, queries, thresholds[k], counts[k])
    return 1 + (counts[0] if len(counts) == 1 else -(-counts.sum(0) // 2))


def optimistic_ranks(scores: Floats, competing: Floats) -> Ids:
    """Of some scores of one query, among those that compete. Ties share the best rank."""
    order, higher = np.argsort(scores), np.sort(competing[competing > scores.min()])
    ranks = np.empty(len(scores), np.int64)  # a search in order is faster
    ranks[order] = 1 + len(higher) - np.searchsorted(higher, scores[order], "right")
    return ranks


def inverse_ranks(scores: np.ndarray, answers: int) -> np.ndarray:
    """Their sum, for the first `answers` of each shortlist among the rest. Mixes are fitted by it.

    Some of the rest are facts that we do not know of, such as the test split's. To count them would
    hide any harm to queries with many answers. So one is left out per answer ahead.
    """
    total = np.zeros(scores.shape[:-1])
    for k in range(answers):
        own = scores[..., k, None]
        candidates = np.count_nonzero(scores[..., answers:] >= own, axis=-1)
        ahead = np.count_nonzero(scores[..., :answers] > own, axis=-1)
        total += 1 / (1 + np.maximum(candidates - ahead, 0))
    return total


class Pairs(NamedTuple):
    queries: Ids
    candidates: Ids
    scores: Floats

    def part(self, places: np.ndarray | slice) -> "Pairs":
        return Pairs(self.queries[places], self.candidates[places], self.scores[places])

    def first(self, count: int, group: int) -> "Pairs":
        """The best of each group of queries, in order."""
        groups = self.queries // group
        order = np.lexsort((self.candidates, self.queries, -self.scores, groups))
        bounds = runs(groups[order])
        return self.part(order[np.arange(len(order)) - bounds[:-1].repeat(np.diff(bounds)) < count])


_NONE = Pairs(*NO_PAIRS, np.empty(0, np.float32))


def top_k(
    shape: tuple[int, int],
    group: int,
    count: int,
    scan: Callable[[Ids], Floats],
    exact: Callable[[Ids, Ids], Floats],
) -> Iterator[Pairs]:
    """The best pairs of each run of `group` queries, in a (queries, candidates) matrix.

    `scan` gives some of its rows, with -inf for what is no answer. Only those and one group's best
    are held. Ties go to the earlier place.
    """
    (queries, candidates), kept, held = shape, count + SPARE, _NONE
    step = min(max(1, _SCORES_AT_ONCE // candidates), _QUERIES_AT_ONCE)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        scores = scan(np.arange(start, stop))
        if len(held.scores) == kept and start // group == (stop - 1) // group:
            rows, columns = np.nonzero(scores > held.scores[-1])
        elif candidates >= _LONG_ROW:
            tops = [best(row, kept) for row in scores]
            rows, columns = np.arange(len(tops)).repeat([*map(len, tops)]), np.concatenate(tops)
        else:
            floors = np.sort(scores)[:, max(candidates - kept, 0), None]
            rows, columns = np.nonzero((scores >= floors) & (scores > -np.inf))
        found = Pairs(
            np.append(held.queries, rows + start),
            np.append(held.candidates, columns),
            np.append(held.scores, scores[rows, columns]),
        ).first(kept, group)
        is_whole = found.queries // group < stop // group
        held, whole = found.part(~is_whole), found.part(is_whole)
        if len(whole.scores):
            yield whole._replace(scores=exact(whole.queries, whole.candidates)).first(count, group)


def top_of_rows(
    scores: Floats, count: int, exact: Callable[[Ids, Ids], Floats] | None = None
) -> list[Pairs]:
    """`top_k` of each query, whose scores are at hand. They may be `exact` already."""
    shape, exact = (len(scores), scores.shape[1]), exact or (lambda *pairs: scores[pairs])
    parts = top_k(shape, 1, count, lambda at: scores[at[0] : at[-1] + 1], exact)
    found = Pairs(*map(np.concatenate, zip(_NONE, *parts, strict=True)))
    bounds = found.queries.searchsorted(np.arange(len(scores) + 1))
    return [found.part(slice(*each)) for each in pairwise(bounds)]
