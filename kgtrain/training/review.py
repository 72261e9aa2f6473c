"""What follows a finished run: is its model better than none, and what are its answers' chances?"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.answers.source import Source
from kgtrain.data.graph import Graph
from kgtrain.errors import log
from kgtrain.evaluation.baselines import BASELINES, MOST_TRIPLES, baseline_rankers
from kgtrain.evaluation.evaluator import for_other_rankers
from kgtrain.evaluation.report import metrics_of
from kgtrain.evaluation.scope import Scope
from kgtrain.model.folder import find_model, load_model
from kgtrain.sampling.domains import Domains
from kgtrain.settings import Settings
from kgtrain.training.holdings import Ranking


def compare_with_baselines(graph: Graph, settings: Settings, ranking: Ranking, mrr: float) -> None:
    """On the very queries that gave the model its MRR."""
    if len(graph.splits["train"]) > MOST_TRIPLES:
        return
    evaluator = for_other_rankers(
        len(graph.entities),
        graph.to_rank(ranking.split),
        [graph.splits[name] for name in ranking.known if name in graph.splits],
        ranking.settings,
        ranking.compute,
        ranking.most,
        Scope.of(graph, settings.eval, Domains.for_run(graph, settings)),
    )
    rankers = baseline_rankers(graph.splits["train"], len(graph.entities))
    theirs = {name: metrics_of(evaluator.ranks(new))["MRR"] for name, new in rankers.items()}
    note_loss(mrr, theirs, ranking.split)


def note_loss(mrr: float, theirs: Mapping[str, float], split: str) -> None:
    if theirs and theirs[name := max(theirs, key=theirs.__getitem__)] > mrr:
        log.warning(
            f"the model loses to {BASELINES[name]}, which is not trained at all: its {split} MRR "
            f"is {mrr:.3f}, against {theirs[name]:.3f}"
        )


def calibrate(run: Path, settings: Settings) -> dict[str, Any]:
    """Fit the saved model's probabilities, if it has none. Returns them.

    Where that would cost the run its bounds on time or memory, the first prediction does it.
    """
    is_bounded = settings.shards.sharded or settings.train.time_limit > 0
    is_due = settings.validation.valid and (settings.validation.refit or not is_bounded)
    if not (is_due and find_model(run)):
        return {}
    model = replace(load_model(run), settings=settings.model)
    Source(model).chances.prepare()
    return model.calibration
