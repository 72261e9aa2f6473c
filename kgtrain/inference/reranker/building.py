"""Gives a model a reranker: one for its own graph, or one for a graph of other entities."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from kgtrain.config import cost
from kgtrain.config.cost import LEAST_VALID
from kgtrain.config.options import ModelSettings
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
from kgtrain.inference.model import StoredModel
from kgtrain.inference.reranker.fitting import HeldOutLists, fit, held_out_lists
from kgtrain.inference.reranker.network import Network
from kgtrain.inference.reranker.stored import Reranker, graph_of, projections_of
from kgtrain.kernels.buffers import Threads

# For other entities there are no vectors to have memorised anything, so training triples serve as
# held-out ones too: a tenth at a time, until there are enough.
_FOLDS, _ENOUGH_QUERIES = 10, 16_000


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
    model: StoredModel, threads: Threads, period: Period, earlier: Network | None = None
) -> tuple[StoredModel, Reranked]:
    """Mines rules, and fits a network on the validation triples that were not trained on.

    With too few of those it takes over the network of an `earlier` model, if any is given.
    """
    began, context = time.perf_counter(), Context(model, reranks=False)
    graph = graph_of(model, [training_triples(model)])
    reranker = Reranker(mine(graph, threads, period.share(0.2)), projections_of(model, graph))
    found = Reranked(len(reranker.rules.keys))
    if len(context.held_out) >= LEAST_VALID:
        lister, scorer = reranker.shortlister(model, graph, context.domains), context.scorer
        most = cost.reranker_queries(scorer.entities, scorer.dimension * scorer.slowness)
        lists = held_out_lists(lister, context.held_out, most, threads, period.share(0.5))
        if _has_answers(lists):
            network, gain = fit(lists, graph.relations, threads, period)
            reranker = replace(reranker, network=network if gain.is_clear else None)
            found = replace(found, queries=gain.queries, before=gain.before, after=gain.after)
    elif earlier:
        reranker = replace(reranker, network=earlier.for_relations(graph.relations))
    found = replace(found, is_kept=bool(reranker.network), seconds=time.perf_counter() - began)
    return replace(model, reranker=reranker.to_bytes()), found


def _has_answers(lists: list[HeldOutLists]) -> bool:
    return any((each.is_answer & each.is_listed).any() for each in lists)


def on_graph(model: StoredModel, data: Graph) -> StoredModel:
    """A model with no tables, whose graph is `data` and whose reranker needs no vectors."""
    data.split("train", "--graph")
    graph = replace(data, relations=model.graph.relations, weights=None, held_out={})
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
                return Network.of_arrays(sidecar, rules.relations)
    except KgtrainError as error:
        log.warning(f"the reranker for other graphs is fitted again: {error}")
    log.info("Fitting a reranker that needs no vectors, on the model's own graph.")
    with all_threads() as threads, Period() as period:
        lists: list[HeldOutLists] = []
        for more in _inductive_lists(replace(model, tables={}), rules, threads, period):
            lists += more
            if sum(len(each.answers) for each in lists) >= _ENOUGH_QUERIES:
                break
        require(_has_answers(lists), "the model's graph is too small to learn a reranker from")
        network, _ = fit(lists, rules.relations, threads, period)
    try:
        if path:
            arrays = {name: each.tolist() for name, each in network.arrays().items()}
            sidecars.write_sidecar(path, sidecars.with_fingerprint(arrays, model.arrays))
    except (KgtrainError, OSError) as error:
        log.warning(f"it is not kept for the next time: {error}")
    return network


def _inductive_lists(
    model: StoredModel, rules: Rules, threads: Threads, period: Period
) -> Iterator[list[HeldOutLists]]:
    """From the validation split, and then from training triples that are hidden from mining."""
    train = training_triples(model)

    def listed(facts: Triples, hidden: Triples, rules: Rules | None) -> list[HeldOutLists]:
        graph = graph_of(model, [facts])
        lister = Reranker(rules or mine(graph, threads, period), []).shortlister(model, graph, None)
        return held_out_lists(lister, hidden, _ENOUGH_QUERIES, threads, period)

    yield listed(train, Context(model, reranks=False).held_out, rules)
    order = generator(0, Stream.RERANKER, 2).permutation(len(train))
    for hidden in np.array_split(order, _FOLDS) if len(train) >= _FOLDS else ():
        facts = without(train, hidden)
        yield listed(facts, HeldOut.of(model.graph, train[hidden], facts).triples, None)
