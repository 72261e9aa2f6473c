"""Answers as rows, each with the evidence for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgtrain.core.arrays import RELATION_COLUMN, SIDE_OF, Ids, Triples, blocks_of
from kgtrain.core.errors import log, require
from kgtrain.data.graph import Names
from kgtrain.data.tables import TRIPLE
from kgtrain.inference.context import Grounds
from kgtrain.inference.interpolation import Remembering
from kgtrain.inference.paths import Paths
from kgtrain.inference.questions import (
    WHOLE,
    Questions,
    as_rows,
    candidates_of,
    described,
    shortest,
)
from kgtrain.inference.retrievers import LiveMemory
from kgtrain.inference.shortlists import Member, Shortlists
from kgtrain.inference.source import Source

Row = dict[str, Any]
_ROWS_AT_ONCE = 1 << 16
_MOST_UNVERIFIED = 16  # queries. To verify a large table would take longer than so few do.


def doubts(grounds: Grounds, questions: Questions) -> Iterator[str]:
    graph, (pools, columns) = grounds.graph, questions
    for column, side in SIDE_OF.items():
        ids = np.unique(pools[columns != column, :, column])
        names = _some(graph.entities, ids[graph.degrees[ids] == 0])
        if names and not grounds.model.has_text:
            yield f"no training fact has the {side} {names}, so the model can only guess"
        if domains := grounds.types_taken:
            given = pools[(columns != column) & (columns != RELATION_COLUMN)].reshape(-1, 3)
            given = given[given[:, column] < len(graph.entities) - grounds.strangers]
            ids = given[:, column]
            is_taken = domains.sets[domains.asked(side, given[:, 1]), domains.types[ids]]
            if names := _some(graph.entities, ids[~is_taken]):
                yield f"the relation never has a {side} of the type of {names}: ends swapped?"
    ids = np.unique(pools[columns != RELATION_COLUMN, :, RELATION_COLUMN])
    if names := _some(graph.relations, ids[graph.sizes[ids] == 0]):
        yield f"no training fact has the relation {names}, so the model can only guess"
    valid = graph.splits.get("valid")
    if valid is not None and (names := _some(graph.relations, np.setdiff1d(ids, valid[:, 1]))):
        yield f"no validation triple has the relation {names}, so its probabilities are rough"


def _some(names: Names, ids: np.ndarray) -> str:
    if not len(ids := np.unique(ids)):
        return ""
    return repr(names[ids[0]].as_py()) + f" and {len(ids) - 1:,} more" * (len(ids) > 1)


@dataclass(frozen=True)
class Wishes:
    top: int
    candidates: Sequence[str] | None
    types: Sequence[str] | None
    include_known: bool
    is_symmetric: bool
    paths: int  # for each answer
    is_exact: bool


class Predictor:
    """The first model gives the names, the degrees and the paths."""

    def __init__(self, sources: Sequence[Source], questions: Questions, wishes: Wishes) -> None:
        self._graph = graph = sources[0].graph
        self._members = [Member(source, graph) for source in sources]
        self._questions, self._wishes = questions, wishes
        if questions.pools.size > 3 * _MOST_UNVERIFIED:
            for source in sources:
                source.model.verify()
        asked = {*questions.columns.tolist()} - {WHOLE}
        kinds = {column == RELATION_COLUMN for column in asked}
        require(
            len(kinds) < 2 or wishes.candidates is None,
            "--candidates cannot serve queries for entities and for relations at once",
        )
        ids = {kind: candidates_of(graph, wishes.candidates, wishes.types, kind) for kind in kinds}
        self._candidates = {column: ids[column == RELATION_COLUMN] for column in asked}
        switches = wishes.include_known, wishes.is_symmetric, wishes.is_exact
        self._shortlists = Shortlists(self._members, wishes.top, self._candidates, *switches)
        self._has_facts = "train" in graph.splits
        first = sources[0]
        is_live = isinstance(first, Remembering) and isinstance(first.recall, LiveMemory)
        self._explained = ["paths", "support"][: bool(wishes.paths) * (1 + is_live)]
        if not self._has_facts:
            require(not wishes.paths, "--explain needs the training triples: give them as --data")
            log.warning("the model keeps no triples, so known facts stay in: give them as --data")
        for doubt in doubts(sources[0], questions) if self._has_facts else ():
            log.warning(doubt)

    def __len__(self) -> int:
        return len(self._questions.columns)

    @property
    def columns(self) -> list[str]:
        ranges = ["best_rank", "worst_rank"] * (len(self._members) > 1)
        return [
            *("query", "rank", "name", "label", "type", "score", "probability", *ranges, "degree"),
            *("untrained", "known", "known_reversed", *TRIPLE, *self._explained),
        ]

    def answers(self) -> Iterator[list[Row]]:
        """The rows of each question in turn."""
        pools, columns = self._questions
        size = min(self._members[0].source.queries_at_once(column) for column in (1, 2))
        size = max(1, min(size // len(self._members), _ROWS_AT_ONCE // self._wishes.top))
        for numbers in blocks_of(np.arange(len(pools)), size):
            found: dict[int, list[Row]] = {}
            for column in np.unique(columns[numbers]).tolist():
                own = numbers[columns[numbers] == column]
                found |= zip(own.tolist(), self._rows(column, own), strict=True)
            yield from (found[number] for number in numbers.tolist())

    def _rows(self, column: int, numbers: Ids) -> Iterator[list[Row]]:
        pools, wishes, graph = self._questions.pools[numbers], self._wishes, self._graph
        if is_whole := column == WHOLE:  # judged as the tail of its query
            column, lists = 2, self._shortlists.judged(pools)
        else:
            lists = [*self._shortlists.of(column, pools)]
        triples = np.concatenate([each.triples for each in lists])
        sizes = [len(each.triples) for each in lists]
        places = np.concatenate([*map(np.arange, sizes)]) + 1
        splits = [split for each in lists for split in each.splits]
        # A plain list's places are its answers' ranks, which spares a second scan.
        is_plain = not is_whole and pools.shape[1] == len(self._members) == 1
        is_plain = is_plain and self._candidates[column] is None
        is_plain = is_plain and not (wishes.include_known or wishes.is_symmetric)
        scores, ranks, chances = self._judged(column, triples, places if is_plain else None)
        if is_whole:
            places = np.exp(np.log(ranks).mean(axis=0)).round().astype(int)
            scores = np.array([m.source.links.exact(m.triples(triples)) for m in self._members])
        elif len(self._members) > 1:
            ranks = np.concatenate([each.ranks for each in lists], axis=1)
        found = described(graph, triples[:, column], column == RELATION_COLUMN)
        found |= {
            "query": (numbers + 1).repeat(sizes).tolist(),
            "rank": places.tolist(),
            "score": shortest(scores.mean(axis=0)),
            "probability": [
                None if split or np.isnan(chance) else float(f"{chance:.3g}")
                for split, chance in zip(splits, chances.mean(axis=0), strict=True)
            ],
            "best_rank": ranks.min(axis=0).tolist(),
            "worst_rank": ranks.max(axis=0).tolist(),
            "untrained": self._untrained(triples),
            "known": splits,
            "known_reversed": [split for each in lists for split in each.reversals],
            **dict(zip(TRIPLE, self._named(triples), strict=True)),
        }
        if wishes.paths:
            found["paths"] = self._paths(triples)
        if "support" in self._explained:
            found["support"] = self._support(column, triples)
        rows = as_rows({name: found[name] for name in self.columns})
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            yield rows[start : start + size]

    def _judged(
        self, column: int, triples: Triples, places: Ids | None
    ) -> tuple[np.ndarray, Ids, np.ndarray]:
        """(models, triples): the scores, the ranks, and the probabilities or NaN."""
        shape = len(self._members), len(triples)
        scores, ranks, chances = np.empty(shape), np.empty(shape, np.int64), np.full(shape, np.nan)
        for k, member in enumerate(self._members):
            source, own = member.source, member.triples(triples)
            scores[k] = exact = source.links.exact(own, column)
            ranks[k] = source.ranks(column, own) if places is None else places
            if curve := source.chances.curve(column):
                chances[k] = curve.probabilities(own[:, 1], exact, ranks[k])
        return scores, ranks, chances

    def _untrained(self, triples: Triples) -> list[bool | None]:
        if not self._has_facts:
            return [None] * len(triples)
        fewest = self._graph.degrees[triples[:, ::2]].min(axis=1)
        return ((fewest == 0) | (self._graph.sizes[triples[:, 1]] == 0)).tolist()

    def _named(self, triples: Triples) -> list[list[str]]:
        names = self._graph.entities, self._graph.relations, self._graph.entities
        return [known.take(ids).to_pylist() for known, ids in zip(names, triples.T, strict=True)]

    def _support(self, column: int, triples: Triples) -> list[list[list[str]]]:
        source: Any = self._members[0].source
        if column == RELATION_COLUMN:
            return [[] for _ in triples]
        found = source.recall.support(column, triples, source.mix.reach, self._wishes.paths)
        return [[[*fact] for fact in zip(*self._named(own), strict=True)] for own in found]

    def _paths(self, triples: Triples) -> list[list[list[list[str]]]]:
        paths = Paths(self._graph, triples)
        found = [paths.of(triple, self._wishes.paths) for triple in triples]
        facts = np.array([fact for each in found for path in each for fact in path], np.int32)
        named = zip(*self._named(facts.reshape(-1, 3)), strict=True)
        return [[[[*next(named)] for _ in path] for path in each] for each in found]
