"""Held-out ranks by relation and by degree, and sample predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kgtrain.cli.report.runs import RunRecord
from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.custom import CUSTOM
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES, Ids, Triples, best
from kgtrain.core.machine import allowed_cores
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import HeldOut
from kgtrain.inference.baselines import MOST_TRIPLES
from kgtrain.inference.context import Context
from kgtrain.inference.evaluator import Ranking, chosen
from kgtrain.inference.model import StoredModel
from kgtrain.inference.ranking import rank_model
from kgtrain.inference.scope import Protocol, Scope, protocol_of

_SECONDS = 20  # nominal, on one core, for ranking with one model
_FEWEST, _MOST = 100, 20_000  # triples
_SAMPLES, _TOP = 8, 5
_DEGREE_BASE = 4


@dataclass(frozen=True)
class RankedQueries:
    """Runs that answer the same questions."""

    graph: Graph
    split: str
    triples: Triples
    ranks: dict[str, Ids]  # (2, n), by run
    baselines: dict[str, Ids]
    protocol: Protocol
    left_out: dict[str, int]

    def by_relation(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each with a mask of its queries. The commonest come first."""
        relations, counts = np.unique(self.triples[:, 1], return_counts=True)
        for relation in relations[np.argsort(-counts, kind="stable")]:
            yield (
                self.graph.relations[relation].as_py(),
                self.asked & (self.triples[:, 1] == relation),
            )

    def by_degree(self) -> Iterator[tuple[str, np.ndarray]]:
        """Of the entity that a query names."""
        degrees = self.graph.degrees[self.triples[:, [ANCHOR_COLUMN[side] for side in SIDES]].T]
        low, high = 0, 0
        while low <= degrees.max():
            if (mask := self.asked & (low <= degrees) & (degrees <= high)).any():
                yield f"{low:,}-{high:,}" if low < high else str(low), mask
            low, high = high + 1, max(1, high) * _DEGREE_BASE

    @property
    def asked(self) -> np.ndarray:
        return next(iter(self.ranks.values())) > 0


def why_unranked(model: StoredModel | None, split: str | None) -> str | None:
    if not model:
        return "there is no model yet"
    if model.settings.model_name == CUSTOM:
        return "it scores by a function that no folder holds"
    if not len(model.graph.splits.get(_split(model, split), ())):
        return f"it has no {split or 'held-out'} triples"
    if not len(_scope(model).within(model.graph.splits[_split(model, split)])):
        return "no such triple is of its question"
    if not len(_held_out(model, _split(model, split)).triples):
        return "it was trained on all such triples"
    return None


def _split(model: StoredModel, wanted: str | None) -> str:
    """Runs are compared in order to choose one, which is no job for the test split."""
    return wanted or ("valid" if len(model.graph.splits.get("valid", ())) else "test")


def _question(model: StoredModel) -> EvalSettings:
    """The run's, but filtered and among all its candidates."""
    names = "typed_eval", "eval_relations", "eval_side", "eval_candidates"
    return EvalSettings.pick(
        {name: own for name, own in model.trained_with.items() if name in names}
    )


def _scope(model: StoredModel) -> Scope:
    graph, question = model.graph, _question(model)
    domains = Domains.of(graph, graph.splits["train"], "report") if question.typed_eval else None
    return Scope.of(graph, question, domains)


def _held_out(model: StoredModel, split: str) -> HeldOut:
    graph = model.graph
    return HeldOut.of(graph, _scope(model).within(graph.splits[split]), *graph.trained)


def _afforded(model: StoredModel) -> int:
    slowness = min(model.scorer().slowness, 4)
    as_wide = Settings.pick({"hidden_dim": model.scorer().dimension})
    each = cost.ranking_seconds(as_wide, RunFacts()) * slowness
    return int(np.clip(_SECONDS / each / len(model.graph.entities), _FEWEST, _MOST))


def contests(runs: Sequence[RunRecord], wanted: str | None) -> Iterator[RankedQueries]:
    groups: dict[Any, dict[str, StoredModel]] = defaultdict(dict)
    for run in runs:
        if (model := run.model) and not why_unranked(model, wanted):
            graph = model.graph
            asked = replace(graph, splits={"held": _held_out(model, _split(model, wanted)).triples})
            prints = graph.fingerprints() | asked.fingerprints()
            key = *prints.items(), len(graph.entities), graph.has_unknown_ancestor, _question(model)
            groups[key][run.name] = model
    compute = ComputeSettings(num_thread=allowed_cores())
    for models in groups.values():
        first = next(iter(models.values()))
        graph, split, question, scope = (
            first.graph,
            _split(first, wanted),
            _question(first),
            _scope(first),
        )
        held, most = _held_out(first, split), min(map(_afforded, models.values()))
        triples = chosen(held.triples, scope, question, 0, most)
        protocol = protocol_of(question, graph, scope, held.triples, most)
        known, train = [*graph.splits.values()], graph.splits.get("train", triples[:0])
        ranking = Ranking(len(graph.entities), triples, known, question, compute, scope)
        contest = RankedQueries(graph, split, triples, {}, {}, protocol, held.left_out)
        for name, model in models.items():
            taught = train if model is first and 0 < len(train) <= MOST_TRIPLES else None
            ranked = rank_model(model, ranking, taught)
            contest.ranks[name] = ranked.ranks
            contest.baselines.update(ranked.baselines)
        yield contest


def shown(graph: Graph, entity: int) -> str:
    label = graph.labels[entity].as_py() if graph.labels is not None else ""
    return label or graph.entities[entity].as_py()


def predictions(model: StoredModel, contest: RankedQueries, ranks: Ids) -> Iterator[dict[str, Any]]:
    """For some queries drawn at random: the best answers that training does not have."""
    graph, context, scope = model.graph, Context(model), _scope(model)
    asked = np.argwhere(ranks > 0)
    asked = generator(0, Stream.REPORT).permutation(asked)[:_SAMPLES]
    for turn, side in enumerate(SIDES):
        places, column = asked[asked[:, 0] == turn, 1], ANSWER_COLUMN[side]
        for part, scores in context.scans(column, contest.triples[places]) if len(places) else ():
            triples = contest.triples[places[part]]
            known = context.known(column, triples)
            is_taught = known.splits == "train"
            scores[known.queries[is_taught], known.answers[is_taught]] = -np.inf
            context.mask(column, triples, scores)
            pool = scope.candidates if len(scope.candidates) else np.arange(scores.shape[1])
            for row, (triple, own) in enumerate(zip(triples, scores[:, pool], strict=True)):
                facts = known.answers[known.queries == row]
                words = [
                    shown(graph, triple[0]),
                    graph.relations[triple[1]].as_py(),
                    shown(graph, triple[2]),
                ]
                answer, words[column] = words[column], "?"
                yield {
                    "query": words,
                    "answer": answer,
                    "rank": int(ranks[turn, places[part][row]]),
                    "top": [(shown(graph, e), e in facts) for e in pool[best(own, _TOP)]],
                }
