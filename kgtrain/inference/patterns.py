"""Questions of several conditions, over known and predicted facts.

The search is QTO's (Bai et al., 2023). A link's score is 1 if it is known, and otherwise the mean
of the probabilities that `predict` gives it from its two ends. A binding's score is the product
over its links, and an answer has that of its best binding. On a tree, one pass finds those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kgtrain.core.arrays import SIDE_OF, Floats, Ids, Triples, answered, best
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.scorer import as_queries
from kgtrain.data.graph import Graph
from kgtrain.data.tables import TRIPLE
from kgtrain.inference.context import Context
from kgtrain.inference.questions import (
    as_rows,
    candidates_of,
    described,
    ids_named,
    names_of,
    shortest,
)
from kgtrain.inference.shortlists import Options

MOST_CONDITIONS = 16
LEAST_SCORE, MOST_SCORE = 1e-9, 0.999  # of a predicted link
# Links are predicted from so many of a variable's best values. Known ones are followed from all.
_BEAM, _LEAST_BEAM, _WORK = 256, 32, 5e8
_PREDICTED = 1 << 14  # links for a condition, and at least `_BEAM` from each value


@dataclass
class _Node:
    name: str
    entity: int | None  # or it is a variable
    branches: list["_Branch"] = field(default_factory=list)

    @property
    def is_anchored(self) -> bool:
        """Whether an entity narrows its values down."""
        held = (own.node.is_anchored for own in self.branches if not own.is_negated)
        return self.entity is not None or any(held)


class _Branch(NamedTuple):
    relation: int
    column: int  # of its node in the condition
    node: _Node
    is_negated: bool


class Pattern:
    """A tree of conditions, whose root is the variable that is asked for."""

    def __init__(
        self,
        graph: Graph,
        where: Sequence[Sequence[str]],
        without: Sequence[Sequence[str]],
        select: str | None,
    ) -> None:
        left = [(row, False) for row in where] + [(row, True) for row in without]
        require(len(left) <= MOST_CONDITIONS, f"a query may have {MOST_CONDITIONS} conditions")
        for row, _ in left:
            require(not _is_variable(row[1]), f"a relation cannot be a variable, as {row[1]} is")
            require(any(map(_is_variable, row)), f"the condition {' '.join(row)} has no ?variable")
        asked = [name for row in where for name in row if _is_variable(name)]
        require(bool(asked), "give a condition, as in --where '?x' RELATION ENTITY")
        first = asked[0] if select is None else f"?{select.removeprefix('?')}"
        require(first in asked, f"--select {first} is no variable of --where")
        self.root = _Node(first, None)
        self.shown: list[str] = []  # the other variables that an answer binds
        seen, waiting = {first}, [(self.root, False)]
        for node, is_hidden in waiting:
            for condition in [each for each in left if node.name in each[0][::2]]:
                left.remove(condition)
                row, is_negated = condition
                name = row[column := 2 if row[0] == node.name else 0]
                require(name not in seen, f"the conditions go round to {name}, and must be a tree")
                entity = None if _is_variable(name) else int(ids_named(graph, [name], False)[0])
                relation = int(ids_named(graph, [row[1]], True)[0])
                node.branches.append(_Branch(relation, column, _Node(name, entity), is_negated))
                if entity is None:
                    seen.add(name)
                    waiting.append((node.branches[-1].node, is_hidden or is_negated))
                    self.shown += [] if is_hidden or is_negated else [name]
        for row, _ in left:
            raise KgtrainError(f"no variable joins the condition {' '.join(row)} to {first}")
        require(
            self.root.is_anchored,
            "some --where must name an entity; for a whole relation, use predict --relation",
        )

    @property
    def columns(self) -> list[str]:
        return ["rank", "name", "label", "type", "score", "known", *self.shown, "links"]


def _is_variable(name: str) -> bool:
    return name.startswith("?")


class _Links(NamedTuple):
    anchors: Ids
    answers: Ids
    scores: Floats


class _Choice(NamedTuple):
    """For each value of a branch's parent: the best value of its node, and that link's score."""

    values: Ids
    scores: Floats


class Search:
    def __init__(self, context: Context) -> None:
        self._context, scorer = context, context.scorer
        self._count = len(context.graph.entities)
        afforded = int(_WORK / (self._count * scorer.dimension * scorer.slowness))
        self._beam = min(max(afforded, _LEAST_BEAM), _BEAM)
        self._choices: dict[int, _Choice] = {}  # by the identity of the branch's node

    def scores(self, node: _Node, prior: Floats | None = None) -> Floats:
        """Of each entity, as that node's value. `prior` tells which are worth a prediction."""
        if node.entity is not None:
            return (np.arange(self._count) == node.entity).astype(np.float32)
        worth = np.ones(self._count, np.float32) if prior is None else prior.copy()
        reached = []
        # Links are predicted away from an entity, and so a branch without one waits for the others.
        for branch in sorted(node.branches, key=lambda b: (not b.node.is_anchored, b.is_negated)):
            if branch.node.is_anchored:
                below = self.scores(branch.node)
                theirs, ours, scores = self._links(below, branch.relation, 2 - branch.column)
            else:
                ours, theirs, scores = self._links(worth, branch.relation, branch.column)
                below = self.scores(branch.node, self._best(theirs, worth[ours] * scores)[0])
            reached.append((branch, below, ours, theirs, scores))
            if not branch.is_negated:
                worth *= self._best(ours, below[theirs] * scores)[0]
        found = np.ones(self._count, np.float32)
        for branch, below, ours, theirs, scores in reached:
            if branch.node.is_anchored:
                is_open = self._best(ours, below[theirs] * (scores == 1))[0] < 1
                links, merits, column = _Links(theirs, ours, scores), worth * is_open, branch.column
            else:
                merits = self._best(theirs, worth[ours] * below[theirs] * scores * (scores < 1))[0]
                links, column = _Links(ours, theirs, scores), 2 - branch.column
            self._ask_back(links, merits, branch.relation, column)
            through, places = self._best(ours, below[theirs] * scores)
            self._choices[id(branch.node)] = _Choice(
                *(np.append(each, each[:0].sum())[places] for each in (theirs, scores))
            )
            found *= 1 - through if branch.is_negated else through
        return found

    def _ask_back(self, links: _Links, merits: Floats, relation: int, column: int) -> None:
        """Predicted links to the best answers get the mean with their probability from there."""
        context, (anchors, answers, scores) = self._context, links
        beam = best(np.where(merits > 0, merits, -np.inf), self._beam)
        if len(own := np.flatnonzero(np.isin(answers, beam) & (scores < 1))):
            queries = as_queries(SIDE_OF[column], answers[own], np.full(len(own), relation))
            ranks, ranked = context.ranks(
                column, triples := answered(queries, column, anchors[own])
            )
            back = context.probabilities(column, triples, ranked, ranks).clip(
                LEAST_SCORE, MOST_SCORE
            )
            scores[own] = np.nanmean([scores[own], back], axis=0)

    def _best(self, owners: Ids, values: Floats) -> tuple[Floats, Ids]:
        """Each entity's highest value, or 0, and the place of that, or -1."""
        highest, places = np.zeros(self._count, np.float32), np.full(self._count, -1)
        np.maximum.at(highest, owners, values)
        tops = np.flatnonzero(values == highest[owners])
        places[owners[tops[::-1]]] = tops[::-1]
        return highest, places

    def _links(self, worth: Floats, relation: int, column: int) -> _Links:
        """From the entities that have some `worth`, to their answers in that column."""
        context, anchors = self._context, np.flatnonzero(worth)
        queries = as_queries(SIDE_OF[column], anchors, np.full(len(anchors), relation))
        rows, answers, _ = context.known(column, queries)
        keys = np.unique(rows << 32 | answers)
        parts = [(anchors[keys >> 32], keys & 0xFFFFFFFF, np.ones(len(keys), np.float32))]
        beam = np.sort(best(worth[anchors], self._beam))
        depth = max(_PREDICTED // max(len(beam), 1), _BEAM)
        for part, scores in context.scans(column, queries[beam], context.ranker):
            context.mask(column, asked := queries[beam[part]], scores)
            scores[context.known(column, asked)[:2]] = -np.inf
            for query, row in zip(asked, scores, strict=True):
                if len(answers := best(row, depth)):
                    found = self._probabilities(column, query, answers, row[answers])
                    parts.append((np.full(len(answers), query[2 - column]), answers, found))
        return _Links(*map(np.concatenate, zip(*parts, strict=True)))

    def _probabilities(self, column: int, query: Triples, answers: Ids, scores: Floats) -> Floats:
        """Of a query's best answers, in order. A model that has none gives their softmax."""
        triples = answered(np.tile(query, (len(answers), 1)), column, answers)
        found = self._context.probabilities(column, triples, scores, 1 + np.arange(len(answers)))
        if np.isnan(found[0]):
            found = (shares := np.exp(scores.astype(float) - scores[0])) / shares.sum()
        return found.clip(LEAST_SCORE, MOST_SCORE).astype(np.float32)

    def bound(self, node: _Node, values: Ids) -> Iterator[tuple[_Node, Ids, Triples, Floats]]:
        """Each node below it, with its best values for these, and the links that lead there."""
        for relation, column, below, is_negated in node.branches:
            if not is_negated:
                choice = self._choices[id(below)]
                theirs, scores = choice.values[values], choice.scores[values]
                triples = as_queries(SIDE_OF[column], values, np.full(len(values), relation))
                triples[:, column] = theirs
                yield below, theirs, triples, scores
                yield from self.bound(below, theirs)


def answer_rows(context: Context, pattern: Pattern, options: Options) -> list[dict[str, Any]]:
    graph, search = context.graph, Search(context)
    scores = search.scores(pattern.root)
    ids = np.flatnonzero(scores)
    if (listed := candidates_of(graph, options.candidates, options.types, False)) is not None:
        ids = np.intersect1d(ids, listed)
    is_known = np.min([own == 1 for *_, own in search.bound(pattern.root, ids)], axis=0)
    order = np.lexsort((ids, -scores[ids]))
    order = (order if options.include_known else order[~is_known[order]])[: options.top]
    found = described(graph, ids := ids[order], False) | {"rank": [*range(1, len(ids) + 1)]}
    found |= {"score": shortest(scores[ids]), "known": is_known[order].tolist()}
    links = []
    for node, values, triples, own in search.bound(pattern.root, ids):
        if node.entity is None:
            found[node.name] = graph.entities.take(values).to_pylist()
        rows, answers, splits = context.known(2, triples)
        is_it = answers == triples[rows, 2]
        split_of = dict(zip(rows[is_it][::-1].tolist(), splits[is_it][::-1], strict=True))
        parts = dict(zip(TRIPLE, names_of(graph, triples), strict=True))
        known = [split_of.get(row, "") for row in range(len(ids))]
        links.append(as_rows(parts | {"known": known, "score": shortest(own)}))
    found["links"] = [*map(list, zip(*links, strict=True))]
    return as_rows({column: found[column] for column in pattern.columns})
