"""Gives a model a reranker: one for its own graph, or one for a graph of other entities."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from kgtrain.config import cost
from kgtrain.config.cost import LEAST_JUDGED, LEAST_VALID
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.core.arrays import Triples
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import reading
from kgtrain.core.machine import allowed_cores, require_memory
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Period
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import HeldOut, without
from kgtrain.distributed.events import Reranked
from kgtrain.heads.rules.graph import can_index
from kgtrain.heads.rules.mining import Rules, mine
from kgtrain.inference import sidecars
from kgtrain.inference.context import Context
from kgtrain.inference.evaluator import Evaluator, Ranking
from kgtrain.inference.model import StoredModel
from kgtrain.inference.reranker.fitting import Gain, HeldOutLists, fit, held_out_lists
from kgtrain.inference.reranker.network import Network
from kgtrain.inference.reranker.stored import Reranker, graph_of, projections_of
from kgtrain.inference.scope import Scope
from kgtrain.kernels.buffers import Threads

# Without vectors nothing has memorised the training triples, so they can be held out in turn.
_FOLDS, _ENOUGH_QUERIES = 10, 16_000
_REPEATS = 8  # of each of a few validation queries, beside those


@contextmanager
def all_threads(count: int = 0) -> Iterator[Threads]:
    """One for each core by default. Each does its own products, so results do not hang on them."""
    with threadpool_limits(1, "blas"):
        yield Threads(count or allowed_cores())


def require_room(model: StoredModel, threads: int) -> None:
    graph = model.graph
    sizes = len(graph.entities), len(graph.relations)
    require(can_index(*sizes), "the graph has too many entities and relations for rules")
    needed = cost.reranker_bytes(sizes[0], sum(graph.counts.values()), threads or allowed_cores())
    require_memory(needed, "the reranker", "do without it")


def rules_of(model: StoredModel) -> Rules:
    """Those that it keeps, or else they are mined now."""
    if model.reranker is not None:
        return Reranker.of(model).rules
    require_room(model, 0)
    with all_threads() as threads, Period() as period:
        return mine(graph_of(model, [training_triples(model)]), threads, period)


def training_triples(model: StoredModel) -> Triples:
    if not len(model.graph.splits.get("train", ())):
        raise KgtrainError(
            "the model keeps no training triples: add them with `kgtrain rerank MODEL DATA`"
        )
    return model.graph.splits["train"]


def with_reranker(
    model: StoredModel, threads: Threads, period: Period, earlier: Reranker | None = None
) -> tuple[StoredModel, Reranked]:
    """Mines rules, and fits a network on the validation triples that were not trained on.

    With too few of those it takes over the network of an `earlier` model. Failing that, it fits one
    that needs no vectors on training triples, and the few judge it. If it gains, it is fitted again
    with them too, since they alone show what kind of fact is missing.
    """
    began, context, gain = time.perf_counter(), Context(model, reranks=False), None
    graph = graph_of(model, [training_triples(model)])
    reranker = Reranker(mine(graph, threads, period.share(0.2)), projections_of(model, graph))
    if len(context.held_out) >= LEAST_VALID:
        lister, scorer = reranker.shortlister(model, graph, context.domains), context.scorer
        most = cost.reranker_queries(scorer.entities, scorer.dimension * scorer.slowness)
        lists = held_out_lists(lister, context.held_out, most, threads, period.share(0.5))
        if _has_answers(lists):
            network, gain = fit(lists, threads, period)
            reranker = replace(reranker, network=network)
    elif earlier and earlier.network:
        reranker = _with_network(reranker, earlier)
    elif len(context.held_out) >= LEAST_JUDGED:
        lists = _lists_without_vectors(model, [], threads, period.share(0.6))
        if _has_answers(lists):
            reranker = Reranker(reranker.rules, [], fit(lists, threads, period.share(0.4))[0])
            gain = _gain(Context(replace(model, reranker=reranker.to_bytes())))
        if gain and gain.is_clear and not period.is_over():
            lister = reranker.shortlister(model, graph, context.domains)
            few = held_out_lists(lister, context.held_out, _ENOUGH_QUERIES, threads, period)
            lists += [each._replace(repeats=_REPEATS) for each in few]
            reranker = replace(reranker, network=fit(lists, threads, period)[0])
    if gain and not gain.is_clear:
        reranker = replace(reranker, network=None)
    figures = (gain or Gain(0, 0.0, 0.0, 0.0))[:3]
    outcome = bool(reranker.network), time.perf_counter() - began
    found = Reranked(len(reranker.rules.keys), *figures, *outcome)
    return replace(model, reranker=reranker.to_bytes()), found


def with_new_rules(model: StoredModel, earlier: StoredModel) -> StoredModel:
    """Those of its own graph, beside any network of the `earlier` model's."""
    require_room(model, 0)
    graph = graph_of(model, [training_triples(model)])
    with all_threads() as threads, Period() as period:
        reranker = Reranker(mine(graph, threads, period), projections_of(model, graph))
    return replace(model, reranker=_with_network(reranker, Reranker.of(earlier)).to_bytes())


def _with_network(reranker: Reranker, earlier: Reranker) -> Reranker:
    projections = reranker.projections if earlier.projections else []
    return Reranker(reranker.rules, projections, earlier.network)


def _gain(context: Context) -> Gain:
    """On all its validation triples. The test split has no part, not even as a filter."""
    triples, scope = context.held_out, Scope(domains=context.domains)
    asked = context.scorer.entities, triples, [triples, training_triples(context.model)]
    evaluator = Evaluator(Ranking(*asked, EvalSettings(), ComputeSettings(), scope))
    before, after = (1 / evaluator.ranks(each).ravel() for each in (context.scorer, context.judged))
    return Gain.of(before, after, np.ones(len(before), np.int64))


def _has_answers(lists: list[HeldOutLists]) -> bool:
    return any((each.is_answer & each.is_listed).any() for each in lists)


def on_graph(model: StoredModel, data: Graph) -> StoredModel:
    """A model with no tables, whose graph is `data` and whose reranker needs no vectors."""
    require(len(data.splits.get("train", ())) > 0, "--graph needs training triples to walk")
    own = {name: getattr(model.graph, name) for name in ("relations", "relation_labels")}
    graph = replace(data, **own, weights=None, held_out={})
    splits = {name: data.renumbered(name, graph, strict=False) for name in data.splits}
    example = f"the model's are named like {graph.relations[0].as_py()!r}"
    require(len(splits["train"]) > 0, f"--graph has none of the model's relations; {example}")
    if lost := sum(data.counts.values()) - sum(map(len, splits.values())):
        log.warning(f"{lost:,} triples of --graph have a relation that the model lacks")
    if (reranker := model.inductive.get("reranker")) is None:
        rules = rules_of(model)
        reranker = Reranker(rules, [], _inductive_network(model, rules)).to_bytes()
        model.inductive["reranker"] = reranker
    return StoredModel(ModelSettings(), replace(graph, splits=splits), {}, reranker=reranker)


def _inductive_network(model: StoredModel, rules: Rules) -> Network:
    """It is fitted once, and kept with the model."""
    path = model.folder / sidecars.INDUCTIVE if model.folder and model.is_in_folder else None
    try:
        if path and sidecars.is_of(sidecar := sidecars.read_sidecar(path), model.arrays):
            with reading(path):
                return Network.of_arrays(sidecar)
    except KgtrainError as error:
        log.warning(f"the reranker for other graphs is fitted again: {error}")
    log.info("Fitting a reranker that needs no vectors, on the model's own graph.")
    require_room(model, 0)
    with all_threads() as threads, Period() as period:
        graph, valid = graph_of(model, [training_triples(model)]), Context(model).held_out
        lister = Reranker(rules, []).shortlister(model, graph, None)
        lists = held_out_lists(lister, valid, _ENOUGH_QUERIES, threads, period)
        lists = _lists_without_vectors(model, lists, threads, period)
        require(_has_answers(lists), "the model's graph is too small to learn a reranker from")
        network, _ = fit(lists, threads, period)
    try:
        if path:
            arrays = {name: each.tolist() for name, each in network.arrays().items()}
            sidecars.write_sidecar(path, sidecars.with_fingerprint(arrays, model.arrays))
    except (KgtrainError, OSError) as error:
        log.warning(f"it is not kept for the next time: {error}")
    return network


def _lists_without_vectors(
    model: StoredModel, lists: list[HeldOutLists], threads: Threads, period: Period
) -> list[HeldOutLists]:
    """Those, and then lists of training triples that are hidden from mining, until they suffice."""
    train = training_triples(model)
    order = generator(0, Stream.RERANKER, 2).permutation(len(train))
    for fold in np.array_split(order, _FOLDS) if len(train) >= _FOLDS else ():
        wanted = _ENOUGH_QUERIES - sum(len(each.answers) for each in lists)
        if wanted < _ENOUGH_QUERIES / _FOLDS or period.is_over():
            break
        graph = graph_of(model, [facts := without(train, fold)])
        lister = Reranker(mine(graph, threads, period), []).shortlister(model, graph, None)
        hidden = HeldOut.of(model.graph, train[fold], facts).triples
        lists = lists + held_out_lists(lister, hidden, wanted, threads, period)
    return lists
