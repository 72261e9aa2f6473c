"""Scorers that are made of others. A mixture has components, and a rule to combine them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kgtrain.config.cost import LEAST_VALID
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    NO_TRIPLES,
    RELATION_COLUMN,
    SIDE_OF,
    SIDES,
    Floats,
    Ids,
    Mask,
    Side,
    Triples,
    blocks_of,
    find,
)
from kgtrain.core.errors import log
from kgtrain.core.scorer import Prepared, Scorer, as_queries
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.graph import Renaming
from kgtrain.data.known import KnownAnswers, answering, query_keys
from kgtrain.inference.ranks import inverse_ranks, optimistic_ranks
from kgtrain.inference.scope import Scope

# Of a model with two heads: the first's share and the offset, and 1 for each entity that it knows.
MIX, HAS_ROW = "text_mix", "text_has_row"
_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 1 << 25, 1 << 10
# For some queries of a column, the entities that are no part of their distributions.
Excluded = Callable[[int, Triples], Mask]
_SHARES = np.arange(21) / 20
_UNFITTED = 10  # the place of an even share
_TRIPLES, _CANDIDATES, _QUERIES_FITTED_AT_ONCE = 1500, 2**16, 128
_SHORTLIST = 200  # of each head. One that neither has so high changes an inverse rank by little.


def rows_at_once(candidates: int) -> int:
    """The queries whose scores of all candidates may be held."""
    return min(max(1, _SCORES_AT_ONCE // candidates), _QUERIES_AT_ONCE)


class Mixture(Scorer):
    by_rows = True  # whether `combine` needs each query's scores of all entities

    def __init__(self, components: Sequence[Scorer]) -> None:
        super().__init__(components[0].entities, components[0].relations)
        self.components = components
        self.by_relation = not self.by_rows and any(each.by_relation for each in components)
        self.has_threads = self.by_rows or any(each.has_threads for each in components)
        self.block_scale = min(each.block_scale for each in components)
        self.dimension, self.slowness = components[0].dimension, components[0].slowness
        self._last: tuple[Side, Ids, Floats] | None = None  # some queries' keys, and their rows

    @abstractmethod
    def combine(self, scores: list[Floats], side: Side, queries: Triples, answers: Any) -> Floats:
        """The components' (queries, answers) scores. `answers` index the entities."""

    def queries_at_once(self, side: Side, relation: int) -> int:
        own = [each.queries_at_once(side, relation) for each in self.components]
        return min(rows_at_once(self.entities), *own) if self.by_rows else min(own)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        queries = as_queries(side, anchors, relations)
        if self.by_rows:
            rows, places = self._rows(side, queries)
            return Prepared(lambda ids: rows[places] if ids is None else rows.take(ids, 1)[places])
        parts = [each.prepare(side, anchors, relations) for each in self.components]

        def scores(ids: Ids | None) -> Floats:
            answers = slice(None) if ids is None else ids
            return self.combine([part.scores(ids) for part in parts], side, queries, answers)

        return Prepared(scores)

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        """A whole triple has no row, so by rows it gets the mean of the components' scores."""
        if not self.by_rows:
            scores = [each.exact(triples, column)[:, None] for each in self.components]
            return self.combine(scores, "tail", triples, triples[:, 2:])[:, 0]
        if column == RELATION_COLUMN:
            return np.mean([each.exact(triples) for each in self.components], axis=0)
        parts = [np.empty(0, np.float32)]
        for block in blocks_of(triples, rows_at_once(self.entities)):
            rows, places = self._rows(SIDE_OF[column], block)
            parts.append(rows[places, block[:, column]])
        return np.concatenate(parts)

    def _rows(self, side: Side, queries: Triples) -> tuple[Floats, Ids]:
        """With each query's place. The last rows stay, as a question has several passes."""
        keys, last = query_keys(queries, side), self._last
        if last and last[0] == side and (found := find(last[1], keys))[1].all():
            return last[2], found[0]
        keys, first, places = np.unique(keys, return_index=True, return_inverse=True)
        self._last, last, queries = None, None, queries[first]  # those go before the next come
        scores = [each.scores(ANSWER_COLUMN[side], queries, None) for each in self.components]
        self._last = side, keys, (rows := self.combine(scores, side, queries, slice(None)))
        return rows, places


class HeadMixture(Mixture):
    """A weighted mean of two heads. The second alone scores an entity that the first lacks."""

    by_rows = False

    def __init__(self, components: Sequence[Scorer], arrays: Mapping[str, Floats]) -> None:
        super().__init__(components)
        self._arrays = arrays

    def others(self) -> list[Scorer]:
        return [other for each in self.components for other in (each, *each.others())]

    def combine(self, scores: list[Floats], side: Side, queries: Triples, answers: Any) -> Floats:
        (first, second), (share, offset) = scores, self._arrays[MIX][0]
        has_row = self._arrays[HAS_ROW][:, 0]
        is_known = (has_row[queries[:, ANCHOR_COLUMN[side], None]] > 0) & (has_row[answers] > 0)
        return np.where(is_known, _weighted(first, second, share) - offset, second)


def _weighted(first: Floats, second: Floats, share: Any) -> Floats:
    return second + share * (first - second)


class Ensemble(Mixture):
    """Several models, by the geometric mean of their ranks, which one bad rank does not sink."""

    def __init__(self, components: Sequence[Scorer], excluded: Excluded) -> None:
        super().__init__(components)
        self._excluded = excluded

    def combine(self, scores: list[Floats], side: Side, queries: Triples, answers: Any) -> Floats:
        """A query at a time, since ranks take several times the memory of scores."""
        excluded, found = self._excluded(ANSWER_COLUMN[side], queries), np.empty_like(scores[0])
        for out, is_out, *rows in zip(found, excluded, *scores, strict=True):
            out[:] = self.of_ranks([optimistic_ranks(row, row[~is_out]) for row in rows])
        return found

    @staticmethod
    def of_ranks(ranks: ArrayLike) -> np.ndarray:
        """The scores, from each model's ranks."""
        return -np.log(ranks).sum(0).round(9)


class Renamed(Scorer):
    """The scorer of a graph whose names have other ids."""

    def __init__(self, scorer: Scorer, there: Renaming) -> None:
        super().__init__(scorer.entities, scorer.relations)
        self._scorer, self._there = scorer, there

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        queries = as_queries(side, anchors, relations)
        return Prepared(partial(self.scores, ANSWER_COLUMN[side], queries))

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        there, queries = self._there, self._there.triples(queries)
        if candidates is None:
            return there.in_our_order(column, self._scorer.scores(column, queries, None))
        return self._scorer.scores(column, queries, there.ids(column, candidates))

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        return self._scorer.exact(self._there.triples(triples), column)


def fit_mix(
    scorers: Callable[[Ids], Sequence[Scorer]],
    has_row: Mask,
    splits: Mapping[str, Triples],
    scope: Scope,
    beat: Callable[[], None],
) -> tuple[float, float]:
    """The first head's share, and the offset. `scorers` gives the heads', for some entities.

    The share gives the best MRR among the entities that have rows. The offset makes the mixed
    scores of a median query as great, in a softmax, as the second head's, by which the others go.
    """
    random = generator(0, Stream.MIXING)
    train, valid = splits["train"], splits.get("valid", NO_TRIPLES)
    source = scope.within(valid[has_row[valid[:, ::2]].all(axis=1)])
    if not (is_fitted := len(source) >= LEAST_VALID):
        source, scope = train, Scope(domains=scope.domains)
        log.warning(
            f"the heads are mixed evenly: to fit their weights takes {LEAST_VALID} validation "
            "triples whose ends training has"
        )
    triples = source[random.choice(len(source), min(len(source), _TRIPLES), replace=False)]
    candidates = np.flatnonzero(has_row)
    if len(candidates) > _CANDIDATES:
        candidates = np.union1d(random.choice(candidates, _CANDIDATES), triples[:, ::2])
    inverses, offsets = np.zeros(len(_SHARES)), []
    found = _shortlists(scorers(candidates), triples, [train, valid], candidates, scope)
    for first, second, is_out in found:
        beat()
        scores = np.where(is_out, -np.inf, _weighted(first, second, _SHARES[:, None, None]))
        inverses += inverse_ranks(scores, 1).sum(axis=1)
        masses = np.logaddexp.reduce(scores, axis=2)
        offsets.append(masses - masses[0])
    best = int(inverses.argmax()) if is_fitted else _UNFITTED
    return _SHARES[best], np.median(np.hstack(offsets)[best])


def _shortlists(
    heads: Sequence[Scorer], triples: Triples, known: list[Triples], candidates: Ids, scope: Scope
) -> Iterator[tuple[Floats, Floats, np.ndarray]]:
    """By query, the two heads' scores of its answer and then of a shortlist; and what is masked."""
    for side, is_asked in zip(SIDES, scope.asks(triples), strict=True):
        column = ANSWER_COLUMN[side]
        facts = KnownAnswers(answering(known, side, query_keys(triples, side)), side)
        for block in blocks_of(triples[is_asked], _QUERIES_FITTED_AT_ONCE):
            both = [head.scores(column, block, candidates) for head in heads]
            rows, answers = facts.of(query_keys(block, side))
            places, found = find(candidates, answers)
            is_masked = np.zeros(both[0].shape, bool)
            is_masked[rows[found], places[found]] = True
            if len(scope.candidates):
                is_masked |= ~np.isin(candidates, scope.candidates)
            if domains := scope.domains:
                taken = domains.sets[domains.asked(side, block[:, 1])]
                is_masked |= ~taken[:, domains.types[candidates]]
            count = min(_SHORTLIST, len(candidates))
            tops = [np.argpartition(np.where(is_masked, -np.inf, s), -count) for s in both]
            others = np.sort(np.hstack([top[:, -count:] for top in tops]))
            own = np.hstack([np.searchsorted(candidates, block[:, column, None]), others])
            is_out = np.take_along_axis(is_masked, own, 1)
            is_out[:, 0] = False
            is_out[:, 2:] |= others[:, 1:] == others[:, :-1]
            first, second = (np.take_along_axis(scores, own, 1) for scores in both)
            yield first, second, is_out
