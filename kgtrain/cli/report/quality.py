"""Held-out ranks by relation and by degree, and sample predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kgtrain.cli.report.runs import RunRecord
from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES, Ids, Triples, best
from kgtrain.core.machine import allowed_cores
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph, shown_entity, shown_relation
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
_QUESTION = "typed_eval", "eval_relations", "eval_side", "eval_candidates"


@dataclass(frozen=True)
class RankedQueries:
    """Runs that answer the same questions."""

    graph: Graph
    split: str
    scope: Scope
    triples: Triples
    ranks: dict[str, Ids]  # (2, n), by run
    baselines: dict[str, Ids]
    protocol: Protocol
    left_out: dict[str, int]

    def by_relation(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each with a mask of its queries. The commonest come first."""
        relations, counts = np.unique(self.triples[:, 1], return_counts=True)
        for relation in relations[np.argsort(-counts, kind="stable")]:
            name = self.graph.relations[relation].as_py()
            yield name, self.asked & (self.triples[:, 1] == relation)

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


class _Task(NamedTuple):
    """What a model is asked: its run's question, but filtered and among all its candidates."""

    split: str
    settings: EvalSettings
    scope: Scope
    held: HeldOut


def _task(model: StoredModel | None, wanted: str | None) -> _Task | str:
    """Or why there is none."""
    if not model:
        return "there is no model yet"
    if model.settings.score.is_custom:
        return "it scores by a function that no folder holds"
    graph = model.graph
    # Runs are compared in order to choose one, which is no job for the test split.
    split = wanted or ("valid" if len(graph.splits.get("valid", ())) else "test")
    if not len(graph.splits.get(split, ())):
        return f"it has no {wanted or 'held-out'} triples"
    settings = EvalSettings.pick({k: v for k, v in model.trained_with.items() if k in _QUESTION})
    domains = Domains.of(graph, graph.splits["train"], "report") if settings.typed_eval else None
    scope = Scope.of(graph, settings, domains)
    if not len(triples := scope.within(graph.splits[split])):
        return "no such triple is of its question"
    held = HeldOut.of(graph, triples, *graph.trained)
    is_any = len(held.triples) > 0
    return _Task(split, settings, scope, held) if is_any else "it was trained on all such triples"


def _afforded(model: StoredModel) -> int:
    slowness = min(model.scorer().slowness, 4)
    as_wide = Settings.pick({"hidden_dim": model.scorer().dimension})
    each = cost.ranking_seconds(as_wide, RunFacts()) * slowness
    return int(np.clip(_SECONDS / each / len(model.graph.entities), _FEWEST, _MOST))


def rank_runs(
    runs: Sequence[RunRecord], wanted: str | None
) -> tuple[list[RankedQueries], dict[str, str]]:
    """With the reason for each run that is not ranked."""
    groups: dict[Any, tuple[_Task, dict[str, StoredModel]]] = {}
    unranked = {}
    for run in runs:
        if isinstance(task := _task(run.model, wanted), str):
            unranked[run.name] = task
        elif run.model:
            graph = run.model.graph
            asked = replace(graph, splits={"held": task.held.triples})
            prints = graph.fingerprints() | asked.fingerprints()
            key = *prints.items(), len(graph.entities), graph.has_unknown_ancestor, task.settings
            groups.setdefault(key, (task, {}))[1][run.name] = run.model
    return [_ranked(*group) for group in groups.values()], unranked


def _ranked(task: _Task, models: dict[str, StoredModel]) -> RankedQueries:
    (split, settings, scope, held), first = task, next(iter(models.values()))
    graph, most = first.graph, min(map(_afforded, models.values()))
    triples = chosen(held.triples, scope, settings, 0, most)
    protocol = protocol_of(settings, graph, scope, held.triples, most)
    if any(model.reranker is not None for model in models.values()):
        protocol["not_reranked"] = True
    known, train = [*graph.splits.values()], graph.splits.get("train", triples[:0])
    compute = ComputeSettings(num_thread=allowed_cores())
    ranking = Ranking(len(graph.entities), triples, known, settings, compute, scope)
    found = RankedQueries(graph, split, scope, triples, {}, {}, protocol, held.left_out)
    for name, model in models.items():
        has_baselines = model is first and 0 < len(train) <= MOST_TRIPLES
        ranked = rank_model(model, ranking, train if has_baselines else None)
        found.ranks[name] = ranked.ranks
        found.baselines.update(ranked.baselines)
    return found


def predictions(model: StoredModel, ranked: RankedQueries, ranks: Ids) -> Iterator[dict[str, Any]]:
    """For some queries drawn at random: the best answers that training does not have."""
    graph, context, scope = model.graph, Context(model), ranked.scope
    asked = np.argwhere(ranks > 0)
    asked = generator(0, Stream.REPORT).permutation(asked)[:_SAMPLES]
    for turn, side in enumerate(SIDES):
        places, column = asked[asked[:, 0] == turn, 1], ANSWER_COLUMN[side]
        for part, scores in context.scans(column, ranked.triples[places], context.scorer):
            triples = ranked.triples[places[part]]
            known = context.known(column, triples)
            is_trained = known.splits == "train"
            scores[known.queries[is_trained], known.answers[is_trained]] = -np.inf
            context.mask(column, triples, scores)
            pool = scope.candidates if len(scope.candidates) else np.arange(scores.shape[1])
            for row, (triple, own) in enumerate(zip(triples, scores[:, pool], strict=True)):
                facts = known.answers[known.queries == row]
                relation = shown_relation(graph, triple[1])
                words = [shown_entity(graph, triple[0]), relation, shown_entity(graph, triple[2])]
                answer, words[column] = words[column], "?"
                yield {
                    "query": words,
                    "answer": answer,
                    "rank": int(ranks[turn, places[part][row]]),
                    "top": [(shown_entity(graph, e), e in facts) for e in pool[best(own, _TOP)]],
                }
