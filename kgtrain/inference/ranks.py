"""The two things that are found from scores: the ranks of true answers, and the best answers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Mask, best, find, runs
from kgtrain.core.errors import require
from kgtrain.core.scorer import NOT_FINITE, Block, Prepared, Ties, finite

SPARE = 32  # more than are wanted go on to exact scoring, which may put them in another order
NO_PAIRS = np.empty(0, np.int64), np.empty(0, np.int64)
_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 1 << 22, 1 << 12
_LONG_ROW = 1 << 11


def rank(
    prepared: Prepared,
    queries: Ids,
    answers: Ids,
    masked: tuple[Ids, Ids],
    blocks: Iterable[Ids],
    ties: Ties,
    is_fused: bool = True,
    true: Floats | None = None,
) -> Ids:
    """1 + the other candidates that beat each answer, and none, half or all of those that tie.

    Answer i belongs to query `queries[i]`, and scores `true[i]` if that is given. `masked` lists
    the (queries, entities) pairs that do not compete. Each block of candidates is sorted, and no
    candidate comes twice. Unless it `is_fused`, no kernel is loaded, and scores may be -inf.
    """
    true = finite(prepared.pairs(queries, answers)) if true is None else true
    above = np.nextafter(true, np.inf)
    thresholds = np.stack({"pessimistic": [true], "optimistic": [above]}.get(ties, [true, above]))
    count = prepared.count or partial(_count, prepared, is_fused)
    counts, order = np.zeros(len(answers), np.int64), np.argsort(masked[1])
    rows, entities = masked[0][order], masked[1][order]
    for candidates in blocks:
        start, stop = np.searchsorted(entities, [candidates[0], candidates[-1] + 1])
        columns, found = find(candidates, entities[start:stop])
        own, is_own = find(candidates, answers)
        pairs = rows[start:stop][found], columns[found]
        counts += count(
            Block(candidates, pairs, np.where(is_own, own, -1)), queries, thresholds
        ).sum(0)
    return 1 + -(-counts // len(thresholds))


def _count(
    prepared: Prepared, is_fused: bool, block: Block, queries: Ids, thresholds: Floats
) -> Ids:
    scores = prepared.scores(block.candidates)
    if is_fused:
        from kgtrain.kernels.cpu.ranking import all_finite

        require(all_finite(scores), NOT_FINITE)
    scores[block.masked] = -np.inf
    itself = (block.own >= 0) & (scores[queries, block.own] >= thresholds)
    return reaching(scores, queries, thresholds, is_fused) - itself


def reaching(scores: Floats, rows: Ids, thresholds: Floats, is_fused: bool) -> Ids:
    """(k, n): how many of `scores[rows[i]]` are at least `thresholds[:, i]`."""
    counts = np.zeros(thresholds.shape, np.int64)
    if is_fused:
        from kgtrain.kernels.cpu.ranking import count_at_least

        for own, out in zip(thresholds, counts, strict=True):
            count_at_least(scores, rows, own, out)
        return counts
    for row in np.unique(rows):
        own = thresholds[:, mine := rows == row]
        high = np.sort(scores[row][scores[row] >= own.min()])
        counts[:, mine] = len(high) - np.searchsorted(high, own)
    return counts


def ranks_of_all(scores: Floats, competes: Mask) -> Ids:
    """Of each candidate of one query, among those that compete. Ties share the best rank."""
    order = np.argsort(-scores)
    ranks, falling = np.empty(len(scores), np.int64), -scores[order]
    ranks[order] = 1 + np.searchsorted(falling[competes[order]], falling)
    return ranks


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
    (queries, candidates), kept = shape, count + SPARE
    held = Pairs(*NO_PAIRS, np.empty(0, np.float32))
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
