"""The highest scores. Ties go to the earlier place."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import Floats, Ids, runs
from kgtrain.core.errors import KgtrainError

NOT_FINITE = "some scores are not finite, so the model cannot be ranked"
SPARE = 32  # more than are wanted go on to exact scoring, which may put them in another order
_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 1 << 22, 1 << 12


def finite(scores: Floats) -> Floats:
    if not np.isfinite(scores).all():
        raise KgtrainError(NOT_FINITE)
    return scores


def best(scores: np.ndarray, count: int) -> Ids:
    """The places of the highest, from the highest down, but for those at minus infinity."""
    rest = scores[scores > -np.inf]  # a partition is very slow where most values are equal
    floor = np.partition(rest, -count)[-count] if count < len(rest) else -np.inf
    places = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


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


def best_by_group(
    shape: tuple[int, int],
    group: int,
    count: int,
    scan: Callable[[Ids], Floats],
    exact: Callable[[Ids, Ids], Floats],
) -> Iterator[Pairs]:
    """The best pairs of each run of `group` queries, in a (queries, candidates) matrix.

    `scan` gives some of its rows. Only those and one group's best are held.
    """
    (queries, candidates), kept = shape, count + SPARE
    held = Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
    step = min(max(1, _SCORES_AT_ONCE // candidates), _QUERIES_AT_ONCE)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        scores = scan(np.arange(start, stop))
        if len(held.scores) == kept and start // group == (stop - 1) // group:
            rows, columns = np.nonzero(scores > held.scores[-1])
        else:
            place = max(candidates - kept, 0)
            rows, columns = np.nonzero(scores >= np.partition(scores, place)[:, place, None])
        found = Pairs(
            np.append(held.queries, rows + start),
            np.append(held.candidates, columns),
            np.append(held.scores, scores[rows, columns]),
        ).first(kept, group)
        is_whole = found.queries // group < stop // group
        held, whole = found.part(~is_whole), found.part(is_whole)
        if len(whole.scores):
            yield whole._replace(scores=exact(whole.queries, whole.candidates)).first(count, group)
