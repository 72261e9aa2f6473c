"""The best answers to questions, by one model or by several, and the most similar entities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kgtrain.core.arrays import (
    NO_IDS,
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Side,
    Triples,
    answered,
    blocks_of,
    find,
)
from kgtrain.core.errors import log, require
from kgtrain.core.scorer import Scorer, finite, queries_of
from kgtrain.data.graph import Graph, Renaming
from kgtrain.inference.context import Context
from kgtrain.inference.mixtures import Ensemble, Renamed, rows_at_once
from kgtrain.inference.questions import as_rows, candidates_of, described, ids_named, shortest
from kgtrain.inference.ranks import optimistic_ranks, top_of_rows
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

    def __init__(self, context: Context, graph: Graph, ranker: Scorer) -> None:
        refusal = "the models are not of one graph"
        self.context, self._there = context, Renaming(graph, context.graph, refusal)
        self.back, self.triples = Renaming(context.graph, graph, refusal), self._there.triples
        self.ranker, self.scorer = ranker, Renamed(ranker, self._there)

    def scores(self, column: int, queries: Triples, candidates: Ids | None) -> Floats:
        """With -inf for what is no answer. Listed candidates may be of any type."""
        context, own = self.context, self.triples(queries)
        if candidates is None:
            context.mask(column, own, scores := self.ranker.scores(column, own, None))
            return self._there.in_our_order(column, scores)
        scores = self.scorer.scores(column, queries, candidates)
        if column != RELATION_COLUMN:
            places, found = find(candidates, queries[:, 2 - column].astype(np.int64))
            rows = np.flatnonzero(found & ~context.has_loops[own[:, RELATION_COLUMN]])
            scores[rows, places[rows]] = -np.inf
        return scores

    def pooled(self, column: int, pools: Triples, candidates: Ids | None) -> tuple[Floats, Ids]:
        """(pools, candidates): the highest score, and the query that gives it."""
        if pools.shape[1] == 1:
            scores = self.scores(column, pools[:, 0], candidates)
            return scores, np.broadcast_to(0, scores.shape)
        (pool,) = pools
        highest, which = np.full(1, -np.inf, np.float32), np.zeros(1, np.int64)
        for part in blocks_of(np.arange(len(pool)), rows_at_once(self.scorer.candidates(column))):
            scores = self.scores(column, pool[part], candidates)
            top = scores.max(axis=0)
            which = np.where(top > highest, part[(scores == top).argmax(axis=0)], which)
            highest = np.maximum(highest, top)
        return highest[None], which[None]


class KnownSplits(NamedTuple):
    """For a pool of queries, by answer: the first split that has it, in any model's graph."""

    splits: dict[int, str]
    reversals: dict[int, str]  # likewise, with head and tail swapped


def known_splits(
    models: Sequence[Component], column: int, pools: Triples, is_symmetric: bool
) -> list[KnownSplits]:
    found = [KnownSplits({}, {}) for _ in pools]
    for model, (k, asked) in product(models, enumerate([column, 2 - column])):
        queries = model.triples((pools[..., ::-1] if k else pools).reshape(-1, 3))
        rows, answers, splits = model.context.known(asked, queries)
        answers = model.back.ids(asked, answers)
        for row, answer, split in zip(rows.tolist(), answers.tolist(), splits, strict=True):
            found[row // pools.shape[1]][k].setdefault(answer, split)
    return [KnownSplits(back | own if is_symmetric else own, back) for own, back in found]


class Shortlist(NamedTuple):
    triples: Triples  # each answer in the query of its pool that scores it highest
    ranks: Ids | None = None  # (models, answers), if there are several models
    scores: Floats | None = None  # the ranker's, if there is one


@dataclass(frozen=True)
class AnswerSearch:
    """For the answers in one column."""

    models: Sequence[Component]
    options: Options
    column: int

    def shortlists(
        self, pools: Triples, known: list[KnownSplits], candidates: Ids | None
    ) -> Iterator[Shortlist]:
        context, options, column = self.models[0].context, self.options, self.column
        is_open = len(self.models) == 1 and candidates is None and column != RELATION_COLUMN
        is_open = is_open and bool(context.ranker.search) and pools.shape[1] <= _MOST_SEARCHED
        index = is_open and not (options.is_exact or context.domains) and context.indexes["predict"]
        if not index:
            yield from self._among(pools, known, candidates)
            return

        def near(side: Side, anchors: Ids, relations: Ids, count: int) -> Ids | None:
            return index.near(context.scorer.vectors(side, anchors, relations), count)

        search, side, ranker = self, SIDE_OF[column], context.ranker.searching(near)
        if ranker is not context.ranker:
            search = replace(self, models=[Component(context, context.graph, ranker)])
        for pool, facts in zip(pools, known, strict=True):
            count = options.top + len(facts.splits) + len(pool)
            found = ranker.searched(side, *queries_of(pool, side), count, near)
            yield from search._among(pool[None], [facts], found)

    def _among(
        self, pools: Triples, known: list[KnownSplits], candidates: Ids | None
    ) -> Iterator[Shortlist]:
        options, column = self.options, self.column
        scans = [model.pooled(column, pools, candidates) for model in self.models]
        for number, (pool, facts) in enumerate(zip(pools, known, strict=True)):
            masked = np.array([] if options.include_known else [*facts.splits], np.int64)
            if options.is_symmetric and column != RELATION_COLUMN:
                masked = np.append(masked, pool[:, 2 - column])
            if candidates is not None:
                places, found = find(candidates, masked)
                masked = places[found]
            for scores, _ in scans:
                scores[number, masked] = -np.inf
        (first, which), scorer = scans[0], self.models[0].scorer

        def triples(numbers: Any, places: Ids) -> Triples:
            answers = places if candidates is None else candidates[places]
            return answered(pools[numbers, which[numbers, places]], column, answers)

        if len(scans) == 1:

            def exact(numbers: Ids, places: Ids) -> Floats:
                return scorer.exact(triples(numbers, places), column)

            is_final = self.models[0].context.reranks and column != RELATION_COLUMN
            for k, best in enumerate(top_of_rows(first, options.top, None if is_final else exact)):
                yield Shortlist(triples(k, best.candidates), scores=best.scores)
            return
        for number in range(len(pools)):  # one at a time, since ranks take more room than scores
            rows = [scores[number] for scores, _ in scans]
            ranks = np.array([optimistic_ranks(row, row) for row in rows])
            mixed = np.where(np.min(rows, axis=0) > -np.inf, Ensemble.of_ranks(ranks), -np.inf)
            (best,) = top_of_rows(mixed[None], options.top)
            yield Shortlist(triples(number, best.candidates), ranks[:, best.candidates])


def similar(
    context: Context, asked: list[str] | Floats, of_relations: bool, measure: str, options: Options
) -> list[dict[str, Any]]:
    """To a vector, or to the mean of some names' own. Those are left out."""
    graph, scan = context.graph, context.vectors(of_relations, measure)
    if isinstance(asked, list):
        own = np.unique(ids_named(graph, asked, of_relations))
        is_inductive = context.model.settings.is_inductive and not of_relations
        for row in [] if is_inductive else as_rows(described(graph, own, of_relations)):
            if row["degree"] == 0:
                log.warning(f"no training fact has {row['name']!r}, so its vector says nothing")
        rows = scan.rows[own]
        if measure == "cosine" and len(own) > 1:  # so that each counts alike
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
        vector = rows.mean(axis=0, keepdims=True)
    else:
        own, vector, width = NO_IDS, asked[None], scan.rows.shape[1]
        require(
            len(asked) == width, f"--vector has {len(asked):,} numbers, and the model's {width:,}"
        )
    listed = candidates_of(graph, options.candidates, options.types, of_relations)
    is_open = listed is None and measure == "cosine" and not (of_relations or options.is_exact)
    if is_open and (index := context.indexes["similar"]):
        listed = index.near(vector, options.top + len(own))
    scores = finite(scan.scores(vector, listed))
    ids = np.arange(len(scan.rows)) if listed is None else listed
    scores[:, np.isin(ids, own)] = -np.inf

    def exact(_: Ids, places: Ids) -> Floats:
        return exactly(measure, vector, scan.rows[ids[places]]).astype(np.float32)

    ((_, places, scores),) = top_of_rows(scores, options.top, exact)
    found = described(graph, ids[places], of_relations)
    found |= {"rank": [*range(1, len(scores) + 1)], "score": shortest(scores)}
    found["untrained"] = [None if degree is None else not degree for degree in found["degree"]]
    return as_rows({column: found[column] for column in COLUMNS})
