"""The best answers to questions, by one model or by several together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import (
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Triples,
    answered,
    blocks_of,
    find,
)
from kgtrain.data.graph import Graph, Renaming
from kgtrain.inference.context import Known, mask_loops
from kgtrain.inference.source import Source
from kgtrain.kernels.top import SPARE, best

_MOST_SEARCHED = 64  # queries of a pool. More share a pass over the table well enough.


class Member:
    """A model, spoken to in the ids of `graph`."""

    def __init__(self, source: Source, graph: Graph) -> None:
        refusal = "the models are not of one graph"
        self.source, self._there = source, Renaming(graph, source.graph, refusal)
        self._back, self.triples = Renaming(source.graph, graph, refusal), self._there.triples

    def known(self, column: int, queries: Triples) -> Known:
        known = self.source.known(column, self.triples(queries))
        return known._replace(answers=self._back.ids(column, known.answers))

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        links, queries = self.source.links, self.triples(queries)
        if candidates is not None:
            scores = links.scores(column, queries, own := self._there.ids(column, candidates))
            mask_loops(column, queries, scores, self.source.has_loops, own)
            return scores
        scores = links.scores(column, queries, None)
        mask_loops(column, queries, scores, self.source.has_loops)
        self.source.hold_to_types(column, queries, scores)
        return self._there.in_our_order(column, scores)


class Shortlist(NamedTuple):
    triples: Triples  # each answer in the query of its pool that scores it highest
    splits: list[str]  # in which it is a known answer to any of them, or ""
    reversals: list[str]  # likewise, with head and tail swapped
    ranks: Ids | None  # (models, answers), if there are several models


class _Facts(NamedTuple):
    """Of a pool, by answer."""

    splits: dict[int, str]
    reversals: dict[int, str]

    def about(self, triples: Triples, column: int, ranks: Ids | None) -> Shortlist:
        splits, reversals = ([own.get(a, "") for a in triples[:, column].tolist()] for own in self)
        return Shortlist(triples, splits, reversals, ranks)


class Shortlists:
    """`candidates` are by column. With `is_exact`, no index is used."""

    def __init__(
        self,
        members: Sequence[Member],
        top: int,
        candidates: Mapping[int, Ids | None],
        include_known: bool,
        is_symmetric: bool,
        is_exact: bool,
    ) -> None:
        self._members, self._top, self._candidates = members, top, candidates
        self._include_known, self._is_symmetric = include_known, is_symmetric
        self._is_exact = is_exact

    def judged(self, pools: Triples) -> list[Shortlist]:
        """Of whole triples."""
        pairs = zip(pools, self._known(2, pools), strict=True)
        return [known.about(pool, 2, None) for pool, known in pairs]

    def _known(self, column: int, pools: Triples) -> list[_Facts]:
        pairs = zip(
            self._splits(column, pools), self._splits(2 - column, pools[..., ::-1]), strict=True
        )
        return [_Facts(back | own if self._is_symmetric else own, back) for own, back in pairs]

    def _splits(self, column: int, pools: Triples) -> list[dict[int, str]]:
        """For each pool, the first split that has each known answer, in any model's graph."""
        found: list[dict[int, str]] = [{} for _ in pools]
        for member in self._members:
            known = member.known(column, pools.reshape(-1, 3))
            for query, answer, split in zip(*(each.tolist() for each in known), strict=True):
                found[query // pools.shape[1]].setdefault(answer, split)
        return found

    def of(self, column: int, pools: Triples) -> Iterator[Shortlist]:
        known, candidates = self._known(column, pools), self._candidates[column]
        source, is_alone = self._members[0].source, len(self._members) == 1
        is_open = is_alone and candidates is None and column != RELATION_COLUMN
        is_open = is_open and source.links.is_search and pools.shape[1] <= _MOST_SEARCHED
        index = is_open and not (self._is_exact or source.domains) and source.indexes["predict"]
        if not index:
            yield from self._among(column, pools, known, candidates)
            return
        for pool, facts in zip(pools, known, strict=True):
            vectors = source.links.vectors(SIDE_OF[column], pool)
            near = index.near(vectors, self._top + len(facts.splits) + len(pool))
            yield from self._among(column, pool[None], [facts], near)

    def _among(
        self, column: int, pools: Triples, known: list[_Facts], candidates: Ids | None
    ) -> Iterator[Shortlist]:
        scans = [self._pooled(member, column, pools, candidates) for member in self._members]
        for number, (pool, facts) in enumerate(zip(pools, known, strict=True)):
            rows = [scores[number] for scores, _ in scans]
            struck = np.array([] if self._include_known else [*facts.splits], np.int64)
            if self._is_symmetric and column != RELATION_COLUMN:
                struck = np.append(struck, pool[:, 2 - column])
            if candidates is not None:
                places, found = find(candidates, struck)
                struck = places[found]
            for row in rows:
                row[struck] = -np.inf
            ranks = np.stack([*map(_ranks, rows)]) if len(rows) > 1 else None
            if ranks is None:
                places = best(rows[0], self._top + SPARE)
            else:  # by the geometric mean, which one bad rank does not sink
                is_in = np.min(rows, axis=0) > -np.inf
                places = best(np.where(is_in, -np.log(ranks).sum(0).round(9), -np.inf), self._top)
            answers = places if candidates is None else candidates[places]
            triples = answered(pool[scans[0][1][number, places]], column, answers)
            if ranks is None:
                exact = self._members[0].source.links.exact(triples, column)
                triples = triples[np.lexsort((answers, -exact))[: self._top]]
            yield facts.about(triples, column, None if ranks is None else ranks[:, places])

    @staticmethod
    def _pooled(
        member: Member, column: int, pools: Triples, candidates: Ids | None
    ) -> tuple[Floats, Ids]:
        """(pools, candidates): the highest score, and the query that gives it."""
        if pools.shape[1] == 1:
            scores = member.scores(column, pools[:, 0], candidates)
            return scores, np.broadcast_to(0, scores.shape)
        (pool,) = pools
        highest, which = np.full(1, -np.inf, np.float32), np.zeros(1, np.int64)
        for part in blocks_of(np.arange(len(pool)), member.source.queries_at_once(column)):
            scores = member.scores(column, pool[part], candidates)
            top = scores.max(axis=0)
            which = np.where(top > highest, part[(scores == top).argmax(axis=0)], which)
            highest = np.maximum(highest, top)
        return highest[None], which[None]


def _ranks(scores: Floats) -> Ids:
    """Those that tie share the best of their ranks."""
    order = np.argsort(-scores)
    ranks, falling = np.empty(len(scores), np.int64), -scores[order]
    ranks[order] = 1 + np.searchsorted(falling, falling)
    return ranks
