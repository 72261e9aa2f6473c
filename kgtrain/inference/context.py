"""A model with the facts that its answers are held against."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core.arrays import (
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Mask,
    Triples,
    answered,
    blocks_of,
    runs,
)
from kgtrain.core.errors import log, require
from kgtrain.core.machine import available_bytes
from kgtrain.core.scorer import Scorer
from kgtrain.data.domains import MOST_TYPES, Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import HeldOut
from kgtrain.data.known import TripleIndex
from kgtrain.inference.calibration import Calibration, Calibrator
from kgtrain.inference.completeness import Completeness
from kgtrain.inference.indexes import Indexes
from kgtrain.inference.mixtures import rows_at_once
from kgtrain.inference.model import StoredModel
from kgtrain.inference.ranks import optimistic_ranks
from kgtrain.kernels.scan import Scan

if TYPE_CHECKING:
    from kgtrain.heads.rules.graph import RuleGraph
    from kgtrain.heads.rules.readable import RuleReader
    from kgtrain.inference.reranker.stored import Reranker

_LEAST_A_SCAN, _BYTES_A_SCORE = 16, 16  # queries, if memory has room for their scores and copies


class Known(NamedTuple):
    """Answers that are facts, with the positions of their queries."""

    queries: Ids
    answers: Ids
    splits: np.ndarray


class Context:
    """It keeps what it works out for the next question. `data` adds known facts, and is the graph
    of a model that keeps none.
    """

    # Set if answers rest on facts. For a column, some triples and a number, it gives each one's.
    support: Callable[[int, Triples, int], list[Triples]] | None = None

    def __init__(
        self, model: StoredModel, data: Graph | None = None, unseen: int = 0, reranks: bool = True
    ) -> None:
        self.model, self.graph, self._may_rerank = model, model.graph, reranks
        self.unseen = unseen  # the last entities are a question's texts, and no answers
        self._scans: dict[tuple[bool, str], Scan] = {}
        self._graphs: dict[tuple[TripleIndex, ...], RuleGraph] = {}
        self._facts = [(split, TripleIndex(part)) for split, part in model.graph.splits.items()]
        if data:
            splits = {name: data.renumbered(name, model.graph, False) for name in data.splits}
            matched, given = sum(map(len, splits.values())), sum(data.counts.values())
            example = f"its entities are named like {model.graph.entities[0].as_py()!r}"
            require(matched > 0, f"the model lacks a name of every triple of --data; {example}")
            if lost := given - matched:
                log.warning(f"{lost:,} triples of --data have a name that the model lacks")
            self._facts += [(split, TripleIndex(part)) for split, part in splits.items()]
            self.graph = replace(model.graph, splits=model.graph.splits or splits)

    @cached_property
    def scorer(self) -> Scorer:
        """Of the scores that are shown."""
        return self.model.scorer() if self.model.tables else self.judged

    @cached_property
    def ranker(self) -> Scorer:
        """That which orders answers. A reranker walks every known fact."""
        return self._ranker(self._walked) if self.model.tables else self.judged

    @cached_property
    def judged(self) -> Scorer:
        """The same for held-out triples, of which it walks none."""
        return self._ranker(self.learned)

    def _ranker(self, facts: Sequence[TripleIndex]) -> Scorer:
        if not (self.reranker and self.reranker.network):
            return self.scorer
        from kgtrain.inference.reranker.scorer import Reranked

        lister = self.reranker.shortlister(self.model, self._rule_graph(facts), self.domains)
        return Reranked(lister, self.reranker.network, self.scorer if self.model.tables else None)

    @property
    def _walked(self) -> list[TripleIndex]:
        return [facts for _, facts in self._facts] if self.model.tables else self.learned

    def _rule_graph(self, facts: Sequence[TripleIndex]) -> "RuleGraph":
        from kgtrain.inference.reranker.stored import graph_of

        if (key := (*facts,)) not in self._graphs:
            self._graphs[key] = graph_of(self.model, [each.triples for each in facts])
        return self._graphs[key]

    @cached_property
    def reranker(self) -> "Reranker | None":
        if self.model.reranker is None or not self._may_rerank:
            return None
        from kgtrain.inference.reranker.stored import Reranker  # which waits for numba

        return Reranker.of(self.model)

    @property
    def reranks(self) -> bool:
        return bool(self.reranker and self.reranker.network)

    @cached_property
    def rules(self) -> "RuleReader | None":
        if not self.reranker:
            return None
        from kgtrain.heads.rules.readable import RuleReader

        return RuleReader(self._rule_graph(self._walked), self.reranker.rules)

    def probabilities(
        self, column: int, triples: Triples, scores: Floats, ranks: Ids
    ) -> np.ndarray:
        """Of heads or tails, from the ranker's scores and ranks. They are NaN if there are none."""
        if not (calibrator := self.calibrator(column)):
            return np.full(len(triples), np.nan)
        relations = triples[:, RELATION_COLUMN]
        if getattr(self.ranker, "network", None):  # whose calibrator serves both directions
            relations = 2 * relations + (column == 0)
        found = calibrator.probabilities(relations, scores, ranks)
        return found * self._open.factors(column, triples)

    def calibrator(self, column: int) -> Calibrator | None:
        if network := getattr(self.ranker, "network", None):
            return network.calibrator
        return self.calibration.calibrator(column) if self.model.tables else None

    def most_probable(self, column: int, queries: Triples) -> np.ndarray:
        """What no answer's probability exceeds."""
        return self._open.factors(column, queries)

    @cached_property
    def _open(self) -> Completeness:
        return Completeness([facts for _, facts in self._facts], len(self.graph.relations))

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self)

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self.model)

    def vectors(self, of_relations: bool, measure: str) -> Scan:
        """To find like ones among. Inverse relations are left out."""
        rows = self.model.vectors[RELATIONS if of_relations else ENTITIES]
        count = len(self.graph.relations if of_relations else self.graph.entities)
        return self._scans.setdefault((of_relations, measure), Scan(rows[:count], measure))

    @cached_property
    def learned(self) -> list[TripleIndex]:
        """What its scores come from."""
        return [TripleIndex(self.graph.splits["train"])] if "train" in self.graph.splits else []

    @cached_property
    def held_out(self) -> Triples:
        """The validation triples that it was not trained on, by which it can be judged."""
        return HeldOut.of(self.graph, self.graph.to_rank("valid"), *self.graph.trained).triples

    @cached_property
    def has_loops(self) -> Mask:
        """By relation: whether an entity may be the answer to its own query."""
        return self.loops_among([facts for _, facts in self._facts])

    def loops_among(self, parts: Sequence[TripleIndex]) -> Mask:
        """Without any facts to go by, every relation may have loops."""
        found = np.full(len(self.graph.relations), not parts)
        for block in (block for part in parts for block in blocks_of(part.triples)):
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
        return Known(*map(np.concatenate, zip(*found, strict=True)))

    def scans(self, column: int, queries: Triples, scorer: Scorer) -> Iterator[tuple[Ids, Floats]]:
        """Blocks of positions among the queries, with their scores of all candidates."""
        count = scorer.candidates(column)
        # Each block is a pass over the table, which may have to come from the disk.
        size = max(rows_at_once(count), _LEAST_A_SCAN)
        size = max(1, min(size, available_bytes() // (_BYTES_A_SCORE * count)))
        for part in blocks_of(np.arange(len(queries)), size):
            yield part, scorer.scores(column, queries[part], None)

    def mask(
        self, column: int, queries: Triples, scores: Floats, has_loops: Mask | None = None
    ) -> None:
        """In the scores of all candidates, put last what a relation does not take.

        That is other types, and a query's own entity, unless the relation `has_loops`.
        """
        if column == RELATION_COLUMN:
            return
        scores[:, scores.shape[1] - self.unseen :] = -np.inf
        if domains := self.domains:
            domains.mask(SIDE_OF[column], queries[:, 1], scores)
        rows = np.flatnonzero(~(self.has_loops if has_loops is None else has_loops)[queries[:, 1]])
        scores[rows, queries[rows, 2 - column]] = -np.inf

    def excluded(self, column: int, queries: Triples) -> Mask:
        """What is no answer to each: other types, and what it has learned.

        Held-out answers stay in, or their labels would shift the scores of the others.
        """
        scores = np.zeros((len(queries), self.scorer.candidates(column)), np.float32)
        self.mask(column, queries, scores, np.ones(self.scorer.relations, bool))
        for facts in self.learned:
            scores[facts.answers(column, queries)] = -np.inf
        return scores < 0

    def ranks(self, column: int, triples: Triples) -> tuple[Ids, Floats]:
        """Of each triple's answer, among the candidates for its query that are no known facts.

        With the ranker's scores.
        """
        found = np.empty(len(triples), np.float32)
        queries, owners = np.unique(answered(triples, column, 0), axis=0, return_inverse=True)
        ranks, order = np.empty(len(triples), np.int64), np.argsort(owners)
        groups = np.split(order, runs(owners[order])[1:-1])
        for part, scores in self.scans(column, queries, self.ranker):
            true = [row[triples[groups[k], column]] for k, row in zip(part, scores, strict=True)]
            self.mask(column, queries[part], scores)
            scores[self.known(column, queries[part])[:2]] = -np.inf
            for k, own, row in zip(part, true, scores, strict=True):
                ranks[groups[k]], found[groups[k]] = optimistic_ranks(own, row), own
        return ranks, found
