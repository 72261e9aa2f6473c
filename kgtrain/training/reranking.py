"""The last stage of a run: its saved model gets a reranker, and the test is ranked with that."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kgtrain.config.options import RerankSettings
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.timers import Period
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.distributed.events import Evaluated, Report, Working
from kgtrain.inference.context import Context
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import find_model, load_model, save_reranker
from kgtrain.inference.ranking import is_sampled, rank_reranked
from kgtrain.inference.scope import Scope
from kgtrain.training.state import RankedSplit

_LEAST_SECONDS = 1.0
_SHARE_OF_TEST = 0.4  # of the time that a limit leaves for this stage


def is_reranked(settings: Settings) -> bool:
    return settings.of(RerankSettings).rerank and "link" in settings.model.objective


def earlier_model(path: Path, settings: Settings) -> StoredModel | None:
    """That of a folder, if it has a reranker which suits a model of these settings."""
    with suppress(KgtrainError):
        if is_reranked(settings) and find_model(path):
            model = load_model(path)
            is_alike = model.settings.objective == settings.model.objective
            return model if is_alike and model.reranker is not None else None
    return None


def add_reranker(
    run: Path, settings: Settings, earlier: StoredModel | None, end: float, report: Report
) -> None:
    """By the monotonic time `end`. With no validation triples, `earlier` passes its network on."""
    from kgtrain.inference.reranker import building
    from kgtrain.inference.reranker.stored import Reranker

    model = replace(load_model(run), settings=settings.model)
    if settings.train.test and math.isfinite(end):
        end -= _SHARE_OF_TEST * (end - time.monotonic())
    if end - time.monotonic() < _LEAST_SECONDS and not earlier:
        log.warning("--time_limit leaves no time for a reranker")
        return
    try:
        building.require_room(model, 0)
    except KgtrainError as error:
        log.warning(f"there is no reranker: {error}")
        return
    report(stage := Working("Mining rules, and fitting the reranker"))
    log.debug(f"{stage.text}.")
    taken = Reranker.of(earlier) if earlier else None
    with building.all_threads() as threads, Period(end) as period:
        model, found = building.with_reranker(model, threads, period, taken)
    save_reranker(model)
    report(found)


def reranked_test(run: Path, settings: Settings, graph: Graph, test: Evaluated) -> Evaluated:
    """From that of the embeddings alone."""
    start, context = time.perf_counter(), Context(replace(load_model(run), settings=settings.model))
    if not context.reranks or is_sampled(settings.eval, len(graph.entities)):
        return test
    scope = Scope.of(graph, settings.eval, Domains.for_run(graph, settings))
    ranking = RankedSplit.of(settings, "test").of_graph(graph, len(graph.entities), scope)
    metrics = metrics_of(rank_reranked(context.judged, ranking))
    seconds = test.seconds + time.perf_counter() - start
    return replace(test, metrics=metrics, embeddings=test.metrics, seconds=seconds)
