"""The best answers to questions, by one model or by several, and the most similar entities."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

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
from kgtrain.core.errors import log
from kgtrain.core.scorer import finite, queries_of
from kgtrain.data.graph import Graph, Renaming
from kgtrain.inference.context import Context, Known
from kgtrain.inference.mixtures import Ensemble, Renamed, rows_at_once
from kgtrain.inference.questions import as_rows, candidates_of, described, ids_named, shortest
from kgtrain.inference.ranks import NO_PAIRS, top_k
from kgtrain.kernels.scan import exactly

_MOST_SEARCHED = 64  # queries of a pool. More share a pass over the table well enough.
COLUMNS = ["rank", "name", "label", "type", "score", "degree", "untrained"]


@dataclass(frozen=True)
class Options:
    top: int
    candidates: Sequence[str] | None = None
    types: Sequence[str] | None = None
    is_exact: bool = False  # so no index is used
    include_known: bool = False
    is_symmetric: bool = False
    paths: int = 0  # for each answer


class Component:
    """One of several models, in the ids of `graph`."""

    def __init__(self, context: Context, graph: Graph) -> None:
        refusal = "the models are not of one graph"
        self.context, self._there = context, Renaming(graph, context.graph, refusal)
        self.back, self.triples = Renaming(context.graph, graph, refusal), self._there.triples
        self.scorer = Renamed(context.scorer, self._there)

    def known(self, column: int, queries: Triples) -> Known:
        known = self.context.known(column, self.triples(queries))
        return known._replace(answers=self.back.ids(column, known.answers))

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        """With -inf for what is no answer. Listed candidates may be of any type."""
        context, own = self.context, self.triples(queries)
        if candidates is None:
            context.mask(column, own, scores := context.scorer.scores(column, own, None))
            return self._there.in_our_order(column, scores)
        scores = self.scorer.scores(column, queries, candidates)
        if column != RELATION_COLUMN:
            places, found = find(candidates, queries[:, 2 - column].astype(np.int64))
            rows = np.flatnonzero(found & ~context.has_loops[own[:, RELATION_COLUMN]])
            scores[rows, places[rows]] = -np.inf
        return scores


class Shortlist(NamedTuple):
    triples: Triples  # each answer in the query of its pool that scores it highest
    splits: list[str]  # in which it is a known answer to any of them, or ""
    reversals: list[str]  # likewise, with head and tail swapped
    ranks: Ids | None  # (models, answers), if there are several models


class _KnownSplits(NamedTuple):
    """Of a pool, by answer."""

    splits: dict[int, str]
    reversals: dict[int, str]

    def about(self, triples: Triples, column: int, ranks: Ids | None) -> Shortlist:
        splits, reversals = ([own.get(a, "") for a in triples[:, column].tolist()] for own in self)
        return Shortlist(triples, splits, reversals, ranks)


class Shortlists:
    """`candidates` are by column."""

    def __init__(
        self, models: Sequence[Component], candidates: Mapping[int, Ids | None], options: Options
    ) -> None:
        self._models, self._candidates, self._options = models, candidates, options

    def judged(self, pools: Triples) -> list[Shortlist]:
        """Of whole triples."""
        pairs = zip(pools, self._known(2, pools), strict=True)
        return [known.about(pool, 2, None) for pool, known in pairs]

    def _known(self, column: int, pools: Triples) -> list[_KnownSplits]:
        pairs = zip(
            self._splits(column, pools), self._splits(2 - column, pools[..., ::-1]), strict=True
        )
        return [
            _KnownSplits(back | own if self._options.is_symmetric else own, back)
            for own, back in pairs
        ]

    def _splits(self, column: int, pools: Triples) -> list[dict[int, str]]:
        """For each pool, the first split that has each known answer, in any model's graph."""
        found: list[dict[int, str]] = [{} for _ in pools]
        for model in self._models:
            known = model.known(column, pools.reshape(-1, 3))
            for query, answer, split in zip(*(each.tolist() for each in known), strict=True):
                found[query // pools.shape[1]].setdefault(answer, split)
        return found

    def of(self, column: int, pools: Triples) -> Iterator[Shortlist]:
        known, candidates = self._known(column, pools), self._candidates[column]
        context, options = self._models[0].context, self._options
        is_open = len(self._models) == 1 and candidates is None and column != RELATION_COLUMN
        is_open = is_open and bool(context.scorer.search) and pools.shape[1] <= _MOST_SEARCHED
        index = is_open and not (options.is_exact or context.domains) and context.indexes["predict"]
        if not index:
            yield from self._among(column, pools, known, candidates)
            return
        for pool, facts in zip(pools, known, strict=True):
            vectors = context.scorer.vectors(SIDE_OF[column], *queries_of(pool, SIDE_OF[column]))
            near = index.near(vectors, options.top + len(facts.splits) + len(pool))
            yield from self._among(column, pool[None], [facts], near)

    def _among(
        self, column: int, pools: Triples, known: list[_KnownSplits], candidates: Ids | None
    ) -> Iterator[Shortlist]:
        options, scans = (
            self._options,
            [self._pooled(m, column, pools, candidates) for m in self._models],
        )
        rows = [scores for scores, _ in scans]
        for number, (pool, facts) in enumerate(zip(pools, known, strict=True)):
            masked = np.array([] if options.include_known else [*facts.splits], np.int64)
            if options.is_symmetric and column != RELATION_COLUMN:
                masked = np.append(masked, pool[:, 2 - column])
            if candidates is not None:
                places, found = find(candidates, masked)
                masked = places[found]
            for own in rows:
                own[number, masked] = -np.inf
        scores, ranks = rows[0], None
        if len(rows) > 1:
            scores, ranks = Ensemble.by_ranks(rows, competes := np.greater(rows, -np.inf))
            scores[~competes.all(axis=0)] = -np.inf

        def triples(numbers: Ids, places: Ids) -> Triples:
            answers = places if candidates is None else candidates[places]
            return answered(pools[numbers, scans[0][1][numbers, places]], column, answers)

        def exact(*pairs: Ids) -> Floats:
            scorer = self._models[0].scorer
            return scorer.exact(triples(*pairs), column) if ranks is None else scores[pairs]

        best = top_k(
            (len(pools), scores.shape[1]),
            1,
            options.top,
            lambda at: scores[at[0] : at[-1] + 1],
            exact,
        )
        numbers, places = (np.concatenate(each) for each in zip(NO_PAIRS, *best, strict=False))
        bounds = np.searchsorted(numbers, np.arange(len(pools) + 1))
        for facts, (start, stop) in zip(known, pairwise(bounds), strict=True):
            pairs = numbers[start:stop], places[start:stop]
            yield facts.about(triples(*pairs), column, None if ranks is None else ranks[:, *pairs])

    @staticmethod
    def _pooled(
        model: Component, column: int, pools: Triples, candidates: Ids | None
    ) -> tuple[Floats, Ids]:
        """(pools, candidates): the highest score, and the query that gives it."""
        if pools.shape[1] == 1:
            scores = model.scores(column, pools[:, 0], candidates)
            return scores, np.broadcast_to(0, scores.shape)
        (pool,) = pools
        highest, which = np.full(1, -np.inf, np.float32), np.zeros(1, np.int64)
        for part in blocks_of(np.arange(len(pool)), rows_at_once(model.scorer.candidates(column))):
            scores = model.scores(column, pool[part], candidates)
            top = scores.max(axis=0)
            which = np.where(top > highest, part[(scores == top).argmax(axis=0)], which)
            highest = np.maximum(highest, top)
        return highest[None], which[None]


def similar(
    context: Context, name: str, of_relations: bool, measure: str, options: Options
) -> list[dict[str, Any]]:
    """It is itself left out."""
    graph, scan = context.graph, context.vectors(of_relations, measure)
    own = ids_named(graph, [name], of_relations)
    has_text = context.model.settings.is_inductive and not of_relations
    if described(graph, own, of_relations)["degree"] == [0] and not has_text:
        log.warning(f"no training fact has {name!r}, so its vector says nothing")
    vector = scan.rows[own]
    listed = candidates_of(graph, options.candidates, options.types, of_relations)
    is_open = listed is None and measure == "cosine" and not (of_relations or options.is_exact)
    if is_open and (index := context.indexes["similar"]):
        listed = index.near(vector, options.top + 1)
    scores = finite(scan.scores(vector, listed))
    ids = np.arange(len(scan.rows)) if listed is None else listed
    scores[:, ids == own] = -np.inf

    def exact(_: Ids, places: Ids) -> Floats:
        return exactly(measure, vector, scan.rows[ids[places]]).astype(np.float32)

    for best in top_k((1, len(ids)), 1, options.top, lambda _: scores, exact):
        found = described(graph, ids[best.candidates], of_relations)
        found |= {"rank": [*range(1, len(best.scores) + 1)], "score": shortest(best.scores)}
        found["untrained"] = [None if degree is None else not degree for degree in found["degree"]]
        return as_rows({column: found[column] for column in COLUMNS})
    return []
