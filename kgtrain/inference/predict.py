"""Answers as rows, each with the evidence for it."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from kgtrain.core.arrays import (
    NO_TRIPLES,
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Triples,
    blocks_of,
)
from kgtrain.core.errors import log, require
from kgtrain.data.graph import Names
from kgtrain.data.tables import TRIPLE
from kgtrain.inference.context import Context
from kgtrain.inference.mixtures import rows_at_once
from kgtrain.inference.paths import Paths
from kgtrain.inference.questions import (
    WHOLE,
    Questions,
    as_rows,
    candidates_of,
    described,
    names_of,
    shortest,
)
from kgtrain.inference.shortlists import (
    AnswerSearch,
    Component,
    KnownSplits,
    Options,
    Shortlist,
    known_splits,
)

if TYPE_CHECKING:
    from kgtrain.heads.rules.readable import RuleReader

Row = dict[str, Any]
Listed = tuple[Ids, Floats] | None  # the ranks of some answers, and the ranker's scores
_ROWS_AT_ONCE = 1 << 16
_MOST_UNVERIFIED = 16  # queries. To verify a large table would take longer than so few do.


def warnings(context: Context, questions: Questions) -> Iterator[str]:
    """What in a question makes its answers worth less than they seem."""
    graph, (pools, columns, *_) = context.graph, questions
    lack = "no training fact" + " of --graph" * (not context.model.tables)
    for column, side in SIDE_OF.items():
        ids = np.unique(pools[columns != column, :, column])
        names = _some(graph.entities, ids[graph.degrees[ids] == 0])
        if names and not context.model.settings.is_inductive:
            yield f"{lack} has the {side} {names}, so the model can only guess"
        if (domains := context.types_taken) and not questions.is_whole_graph:
            given = pools[(columns != column) & (columns != RELATION_COLUMN)].reshape(-1, 3)
            given = given[given[:, column] < len(graph.entities) - context.unseen]
            ids = given[:, column]
            is_taken = domains.sets[domains.asked(side, given[:, 1]), domains.types[ids]]
            if names := _some(graph.entities, ids[~is_taken]):
                yield f"the relation never has a {side} of the type of {names}: ends swapped?"
    ids = np.unique(pools[columns != RELATION_COLUMN, :, RELATION_COLUMN])
    if names := _some(graph.relations, ids[graph.sizes[ids] == 0]):
        yield f"{lack} has the relation {names}, so the model can only guess"
    valid = graph.splits.get("valid") if context.model.tables else None
    if valid is not None and (names := _some(graph.relations, ids[~np.isin(ids, valid[:, 1])])):
        yield f"no validation triple has the relation {names}, so its probabilities are rough"


def _some(names: Names, ids: np.ndarray) -> str:
    if not len(ids):
        return ""
    ids = np.unique(ids)
    return repr(names[ids[0]].as_py()) + f" and {len(ids) - 1:,} more" * (len(ids) > 1)


def _scored(
    model: Component, column: int, triples: Triples, listed: Listed
) -> tuple[np.ndarray, Ids, np.ndarray]:
    """The scores, the ranks, and the probabilities or NaN. `listed` is as `Context.ranks` gives."""
    context, own = model.context, model.triples(triples)
    ranks, ranked = listed or context.ranks(column, own)
    scores = context.scorer.exact(own, column) if context.model.tables else ranked
    if column != RELATION_COLUMN:
        judged = ranked if context.reranks else scores
        probabilities = context.probabilities(column, own, judged, ranks)
    elif context.calibrator(2):
        # As a whole triple's. Some relation ranks first even between entities that have no link.
        probabilities = _scored(model, 2, triples, None)[2]
    else:
        probabilities = np.full(len(triples), np.nan)
    return scores.astype(float), ranks, probabilities


class Predictor:
    """The first model gives the names, the degrees and the paths."""

    def __init__(self, contexts: Sequence[Context], questions: Questions, options: Options) -> None:
        self._graph = graph = contexts[0].graph
        self._models = [Component(context, graph, context.ranker) for context in contexts]
        self.questions, self.options = questions, options
        if questions.pools.size > 3 * _MOST_UNVERIFIED:
            for context in contexts:
                context.model.verify()
        kinds = {column == RELATION_COLUMN for column in {*questions.columns.tolist()} - {WHOLE}}
        require(
            len(kinds) < 2 or options.candidates is None,
            "--candidates cannot serve queries for entities and for relations at once",
        )
        self._candidates = {  # by whether they are relations
            kind: candidates_of(graph, options.candidates, options.types, kind) for kind in kinds
        }
        self._has_facts = "train" in graph.splits
        require(
            len(contexts) == 1 or not questions.is_whole_graph, "--relation alone takes one model"
        )
        self._support = contexts[0].support if options.paths else None
        self._rules = contexts[0].rules if options.paths else None
        if not self._has_facts:
            require(not options.paths, "--explain needs the training triples: give them as --data")
            log.warning("the model keeps no triples, so known facts stay in: give them as --data")
        for warning in warnings(contexts[0], questions) if self._has_facts else ():
            log.warning(warning)

    def __len__(self) -> int:
        return len(self.questions.columns)

    @property
    def columns(self) -> list[str]:
        ranges = ["best_rank", "worst_rank"] * (len(self._models) > 1)
        labels = ["head_label"] * self.questions.is_whole_graph
        explained = ["paths"] * bool(self.options.paths) + ["rules"] * bool(self._rules)
        explained += ["support"] * bool(self._support)
        return [
            *("query", "rank", "name", "label", "type", "score", "probability", *ranges, "degree"),
            *("untrained", "known", "known_reversed", *TRIPLE, *labels, *explained),
        ]

    def answers(self) -> Iterator[list[Row]]:
        """The rows of each question in turn. Those of the whole graph all come with the last."""
        pools, columns, *_ = self.questions
        size = rows_at_once(max(len(self._graph.entities), len(self._graph.relations)))
        size = max(1, min(size // len(self._models), _ROWS_AT_ONCE // self.options.top))
        if self.questions.is_whole_graph:
            yield from self._likeliest(size)
            return
        for numbers in blocks_of(np.arange(len(pools)), size):
            found: dict[int, list[Row]] = {}
            for column in np.unique(columns[numbers]).tolist():
                own = numbers[columns[numbers] == column]
                given = self.questions.numbers
                rows = self._rows(column, pools[own], own + 1 if given is None else given[own])
                found |= zip(own.tolist(), rows, strict=True)
            yield from (found[number] for number in numbers.tolist())

    def _likeliest(self, size: int) -> Iterator[list[Row]]:
        """The heads come in the order of the most that their answers' probabilities can be."""
        (model,), options, queries = self._models, self.options, self.questions.pools[:, 0]
        context, search = model.context, AnswerSearch(self._models, options, 2)
        if domains := context.types_taken:
            queries = queries[
                domains.sets[domains.asked("head", queries[:, 1]), domains.types[queries[:, 0]]]
            ]
        bounds = context.most_probable(2, queries)
        order = np.argsort(-bounds, kind="stable")
        best, merits = NO_TRIPLES, np.empty((2, 0))  # by probability, and then by score
        for numbers in blocks_of(order, size):
            if len(best) == options.top and bounds[numbers[0]] < merits[0, -1]:
                break
            known = known_splits(
                self._models, 2, pools := queries[numbers, None], options.is_symmetric
            )
            lists = [*search.shortlists(pools, known, self._candidates[False])]
            triples = np.concatenate([each.triples for each in lists])
            scores, _, probabilities = _scored(model, 2, triples, self._listed(2, pools, lists))
            best = np.concatenate([best, triples])
            merits = np.hstack([merits, [np.nan_to_num(probabilities), scores]])
            kept = np.lexsort(-merits[::-1])
            if options.is_symmetric:  # the likelier direction stands for both
                pairs = np.column_stack([best[kept, 1], np.sort(best[kept, ::2])])
                kept = kept[np.sort(np.unique(pairs, axis=0, return_index=True)[1])]
            best, merits = best[kept[: options.top]], merits[:, kept[: options.top]]
            yield from [[]] * len(numbers)
        rows: list[Row] = []
        for triples in blocks_of(best, size):
            known = known_splits(self._models, 2, triples[:, None], options.is_symmetric)
            lists = [*map(Shortlist, triples[:, None])]
            rows += chain(*self._described(2, np.ones(len(triples), int), lists, known, None))
        labels = described(self._graph, best[:, 0], False)["label"]
        yield [row | {"rank": k + 1, "head_label": labels[k]} for k, row in enumerate(rows)]

    def _rows(self, column: int, pools: Triples, numbers: Ids) -> Iterator[list[Row]]:
        candidates = self._candidates.get(column == RELATION_COLUMN)
        column = 2 if (is_whole := column == WHOLE) else column  # scored as the tail of its query
        known = known_splits(self._models, column, pools, self.options.is_symmetric)
        if is_whole:
            return self._described(column, numbers, [*map(Shortlist, pools)], known, None, True)
        search = AnswerSearch(self._models, self.options, column)
        lists = [*search.shortlists(pools, known, candidates)]
        return self._described(column, numbers, lists, known, self._listed(column, pools, lists))

    def _listed(self, column: int, pools: Triples, lists: list[Shortlist]) -> Listed:
        """A plain list's places are its answers' ranks, which spares a second scan."""
        options, candidates = self.options, self._candidates.get(column == RELATION_COLUMN)
        is_plain = pools.shape[1] == len(self._models) == 1 and candidates is None
        if not is_plain or options.include_known or options.is_symmetric:
            return None
        places = np.concatenate([np.arange(len(each.triples)) + 1 for each in lists])
        return places, np.concatenate([each.scores for each in lists])

    def _described(
        self,
        column: int,
        numbers: Ids,
        lists: list[Shortlist],
        known: list[KnownSplits],
        listed: Listed,
        is_whole: bool = False,
    ) -> Iterator[list[Row]]:
        options, graph = self.options, self._graph
        triples = np.concatenate([each.triples for each in lists])
        sizes = [len(each.triples) for each in lists]
        places = np.concatenate([*map(np.arange, sizes)]) + 1
        pairs = zip(known, lists, strict=True)
        answers = [(own, a) for own, each in pairs for a in each.triples[:, column].tolist()]
        splits = [own.splits.get(answer, "") for own, answer in answers]
        scored = [_scored(model, column, triples, listed) for model in self._models]
        scores, ranks, probabilities = (np.array(part) for part in zip(*scored, strict=True))
        if is_whole:
            places = np.exp(np.log(ranks).mean(axis=0)).round().astype(int)
            scores = np.array([m.scorer.exact(triples) for m in self._models])
        elif len(self._models) > 1:
            ranks = np.concatenate([each.ranks for each in lists], axis=1)
        found = described(graph, triples[:, column], column == RELATION_COLUMN)
        found |= {
            "query": numbers.repeat(sizes).tolist(),
            "rank": places.tolist(),
            "score": shortest(scores.mean(axis=0)),
            "probability": [
                None if split or np.isnan(each) else float(f"{each:.3g}")
                for split, each in zip(splits, probabilities.mean(axis=0), strict=True)
            ],
            "best_rank": ranks.min(axis=0).tolist(),
            "worst_rank": ranks.max(axis=0).tolist(),
            "untrained": self._untrained(triples),
            "known": splits,
            "known_reversed": [own.reversals.get(answer, "") for own, answer in answers],
            **dict(zip(TRIPLE, names_of(graph, triples), strict=True)),
        }
        if self._rules:
            found["rules"], found["paths"] = self._explained(self._rules, column, triples)
        elif options.paths:
            found["paths"] = self._paths(triples)
        if self._support:
            is_relation, none = column == RELATION_COLUMN, [NO_TRIPLES] * len(triples)
            facts = none if is_relation else self._support(column, triples, options.paths)
            found["support"] = [
                [*map(list, zip(*names_of(graph, own), strict=True))] for own in facts
            ]
        rows = as_rows({name: found[name] for name in self.columns if name in found})
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            yield rows[start : start + size]

    def _untrained(self, triples: Triples) -> list[bool | None]:
        if not self._has_facts:
            return [None] * len(triples)
        fewest = self._graph.degrees[triples[:, ::2]].min(axis=1)
        return ((fewest == 0) | (self._graph.sizes[triples[:, 1]] == 0)).tolist()

    def _explained(
        self, reader: "RuleReader", column: int, triples: Triples
    ) -> tuple[list[list[Row]], list[list[Any]]]:
        """The rules that support each triple, and the groundings of those that are paths."""
        rules, paths, count = [], [], self.options.paths
        is_back = column == 0
        for anchor, relation, answer in triples[:, :: -1 if is_back else 1].tolist():
            rows, own = [], []
            for rule in reader.supporting(anchor, 2 * relation + is_back, answer, count):
                facts = np.array(rule.grounding[:: -1 if is_back else 1], np.int32)
                named = [*map(list, zip(*names_of(self._graph, facts), strict=True))]
                rows.append(rule.row(self._graph) | {"grounding": named})
                own += [] if rule.constants else [named]
            rules.append(rows)
            paths.append(own)
        return rules, paths

    def _paths(self, triples: Triples) -> list[list[list[list[str]]]]:
        paths = Paths(self._graph, triples)
        found = [paths.of(triple, self.options.paths) for triple in triples]
        facts = np.array([fact for each in found for path in each for fact in path], np.int32)
        named = zip(*names_of(self._graph, facts.reshape(-1, 3)), strict=True)
        return [[[[*next(named)] for _ in path] for path in each] for each in found]
