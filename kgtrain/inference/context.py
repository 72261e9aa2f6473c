"""A model with the facts that its answers are held against."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import (
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Mask,
    Triples,
    answered,
    blocks_of,
    find,
)
from kgtrain.core.errors import log, require
from kgtrain.data.domains import MOST_TYPES, Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import HeldOut
from kgtrain.data.known import TripleIndex
from kgtrain.inference.model import StoredModel

_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 1 << 25, 1 << 10


class Known(NamedTuple):
    """Answers that are facts, with the positions of their queries."""

    queries: Ids
    answers: Ids
    splits: np.ndarray


def mask_loops(
    column: int, queries: Triples, scores: Floats, has_loops: Mask, candidates: Ids | None = None
) -> None:
    """Put a query's own entity last, unless its relation `has_loops`."""
    if column != RELATION_COLUMN:
        rows = np.flatnonzero(~has_loops[queries[:, RELATION_COLUMN]])
        own = queries[rows, 2 - column]
        if candidates is not None:
            order = np.argsort(candidates)
            places, found = find(candidates[order], own)
            rows, own = rows[found], order[places[found]]
        scores[rows, own] = -np.inf


class Grounds:
    """`data` adds known facts, and is the graph of a model that keeps none."""

    def __init__(self, model: StoredModel, data: Graph | None = None, strangers: int = 0) -> None:
        self.model, self.links, self.graph = model, model.links(), model.graph
        self.strangers = strangers  # the last entities: a question's texts, and no answers
        self._facts = [(split, TripleIndex(part)) for split, part in model.graph.splits.items()]
        if data:
            splits = {name: data.renumbered(name, model.graph, False) for name in data.splits}
            matched, given = sum(map(len, splits.values())), sum(data.counts.values())
            example = f"its entities are named like {model.graph.entities[0].as_py()!r}"
            require(matched > 0, f"the model lacks a name of every triple of --data; {example}")
            if matched < given:
                log.warning(
                    f"{given - matched:,} triples of --data have a name that the model lacks"
                )
            self._facts += [(split, TripleIndex(part)) for split, part in splits.items()]
            self.graph = replace(model.graph, splits=model.graph.splits or splits)

    @cached_property
    def learned(self) -> list[TripleIndex]:
        """What its scores come from."""
        return [TripleIndex(self.graph.splits["train"])] if "train" in self.graph.splits else []

    @cached_property
    def unseen(self) -> Triples:
        """The validation triples that it was not trained on, by which it can be judged."""
        return HeldOut.of(self.graph, self.graph.to_rank("valid"), *self.graph.trained).triples

    @cached_property
    def has_loops(self) -> Mask:
        """By relation: whether an entity may be the answer to its own query."""
        return self.loops_among([facts.triples for _, facts in self._facts])

    def loops_among(self, parts: Sequence[Triples]) -> Mask:
        """Without any facts to go by, every relation may have loops."""
        found = np.full(len(self.graph.relations), not parts)
        for block in (block for part in parts for block in blocks_of(part)):
            found[block[block[:, 0] == block[:, 2], 1]] = True
        return found

    @cached_property
    def types_taken(self) -> Domains | None:
        types, train = self.graph.types, self.graph.splits.get("train")
        if types is None or train is None or len(types.unique()) > MOST_TYPES:
            return None
        return Domains.of(self.graph, train, "predict")

    @property
    def domains(self) -> Domains | None:
        """A model that was ranked by type may not have learned to put other types low."""
        return self.types_taken if self.model.trained_with.get("typed_eval") else None

    def known(self, column: int, queries: Triples) -> Known:
        """Those of training come first."""
        found = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, object))]
        for split, facts in self._facts:
            rows, answers = facts.answers(column, queries)
            found.append((rows, answers, np.full(len(rows), split, object)))
        return Known(*(np.concatenate([each[k] for each in found]) for k in range(3)))

    def queries_at_once(self, column: int) -> int:
        return min(max(1, _SCORES_AT_ONCE // self.links.count(column)), _QUERIES_AT_ONCE)

    def hold_to_types(self, column: int, queries: Triples, scores: Floats) -> None:
        """In the scores of all candidates, put the types that a relation does not take last."""
        if column != RELATION_COLUMN and self.strangers:
            scores[:, -self.strangers :] = -np.inf
        if column != RELATION_COLUMN and (domains := self.domains):
            domains.strike(SIDE_OF[column], queries[:, 1], scores)

    def scans(self, column: int, queries: Triples) -> Iterator[tuple[Ids, Floats]]:
        """Blocks of positions among the queries, with their scores of all candidates."""
        for part in blocks_of(np.arange(len(queries)), self.queries_at_once(column)):
            yield part, self.links.scores(column, queries[part], None)

    def ranks(self, column: int, triples: Triples) -> Ids:
        """Of each triple's answer, among the candidates for its query that are no known facts."""
        queries, owners = np.unique(answered(triples, column, 0), axis=0, return_inverse=True)
        ranks = np.empty(len(triples), np.int64)
        for part, scores in self.scans(column, queries):
            mine = np.flatnonzero(np.isin(owners, part))
            rows = owners[mine] - part[0]
            own = scores[rows, triples[mine, column]]
            scores[self.known(column, queries[part])[:2]] = -np.inf
            self.hold_to_types(column, queries[part], scores)
            mask_loops(column, queries[part], scores, self.has_loops)
            for row, rivals in enumerate(scores):
                asked = own[rows == row]
                rivals = np.sort(rivals[rivals > asked.min()])
                ranks[mine[rows == row]] = 1 + len(rivals) - np.searchsorted(rivals, asked, "right")
        return ranks
