"""`kgtrain train --dry_run`: the settings, and estimates of memory, disk, bytes and time."""

from collections.abc import Iterator

import numpy as np

from kgtrain.config import cluster, cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.file import to_toml
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.system import peak_bytes
from kgtrain.core.terminal import aligned, for_terminal
from kgtrain.data.graph import Graph, occurrences
from kgtrain.kernels.cpu.precision import nominal_flops, precision_of
from kgtrain.training.checkpoints import RunState
from kgtrain.training.preflight import Ranks, check_run, disk_bytes
from kgtrain.training.run_folder import RunFolder

_BATCHES_TRIED = 8


def dry_run(graph: Graph, state: RunState, folder: RunFolder | None, ranks: Ranks | None) -> None:
    """A refusal is told, but is no failure: the plan may be for other machines."""
    print(_described(state, graph), end="")
    try:
        check_run(graph, state, ranks)
        if folder:
            folder.require_room(disk_bytes(graph, state), state.plan.settings)
    except KgtrainError as error:
        print(f"# On this machine the run would be refused: {for_terminal(str(error))}")
        log.warning(f"on this machine the run would be refused: {error}")


def _described(state: RunState, graph: Graph) -> str:
    """TOML, for `--config`. The estimates are its comments."""
    values = to_toml(state.plan.settings).splitlines(keepends=True)
    if state.plan.search:  # a value here would stop the trials from choosing it
        values = [f"# by trials: {v}" if v.startswith("regularization_coef") else v for v in values]
    return "".join([*values, "\n# Estimates\n", *(f"# {e}\n" for e in _estimates(state, graph))])


def _estimates(state: RunState, graph: Graph) -> Iterator[str]:
    settings, edges = state.plan.settings, len(graph.splits["train"])
    sizes = len(graph.entities), len(graph.relations)
    facts = RunFacts(*sizes, edges, flops=nominal_flops(precision_of(settings)))
    yield f"disk, at the most: {_size(disk_bytes(graph, state))}"
    if settings.is_on_disk:
        yield f"read and written in an epoch: {_size(cost.swapped_bytes(settings, sizes[0]))}"
    for head in settings.heads:
        if step := head.step_bytes(settings, sizes[0], state.inputs)[0]:
            what = f"a worker's step of the {head.name} head, its tables aside"
            yield f"memory of {what}: {_size(step)}"
    if settings.has_tables_on_gpus:
        least = cost.device_bytes(settings, *sizes, edges)
        yield f"memory of each GPU, at the least: {_size(least)}"
    if not settings.model.has_embeddings:
        return
    if settings.shards.sharded and settings.compute.num_proc > 1:
        yield from _of_ranks(state, graph, facts)
        return
    held, each = cost.host_bytes(settings, *sizes, edges)
    what = "the buffer" if settings.is_on_disk else "the tables, their state and the edges"
    yield f"memory of {what}, which workers share: {_size(held)}"
    yield f"memory of each worker: {_size(each)}"
    yield "sent in a step: nothing"
    step_time, whole = _times(settings, cost.step_seconds(settings, facts))
    yield f"time of a step of the embeddings: {step_time}, and of all their steps: {whole}"


def _of_ranks(state: RunState, graph: Graph, facts: RunFacts) -> Iterator[str]:
    settings, ranks = state.plan.settings, state.plan.settings.compute.num_proc
    sizes = facts.entities, facts.relations
    has_parts = graph.parts is not None
    memory = cluster.rank_bytes(settings, *sizes, graph.counts, state.input_bytes, has_parts)
    read = peak_bytes()  # this process has just done what the lead will
    names = graph.entities.nbytes + graph.relations.nbytes
    each, sent = sum(memory.values()), cost.wire_bytes(settings, *_pulled_rows(settings, graph))
    yield f"memory of each of {ranks} ranks: {_size(each)}"
    yield from (f"  {what}: {_size(count)}" for what, count in memory.items())
    yield f"memory of the lead, which reads and has the names: {_size(max(each + names, read))}"
    by_triple = sent / settings.batch.triples
    yield f"sent by each rank in a step: {_size(sent)}, or {by_triple:,.0f} bytes a triple"
    yield f"with a core for each rank, and links of {cost.LINK_BITS / 1e9:g} Gbit/s:"
    rows = [["hosts", "ranks on each", "its memory", "it sends a round", "a round", "all rounds"]]
    for hosts in (count for count in range(1, ranks + 1) if not ranks % count):
        found = cluster.on_hosts(settings, facts, hosts, each, sent)
        amounts = _size(found.memory), _size(found.sent), *_times(settings, found.round_seconds)
        rows.append([str(hosts), str(ranks // hosts), *amounts])
    yield from (f"  {line}" for line in aligned(rows, left=()))


def _pulled_rows(settings: Settings, graph: Graph) -> tuple[float, float]:
    """`cost.pulled_rows`, counted in some batches of this graph."""
    train, batch, entities = graph.splits["train"], settings.batch, len(graph.entities)
    local = settings.local_share(entities) if graph.parts is None else 0.0
    random, counts = generator(0, Stream.EDGE_ORDER), list[int]()
    batches = train[random.integers(len(train), size=(_BATCHES_TRIED, batch.triples))]
    for side in SIDES:
        anchors, answers = batches[..., ANCHOR_COLUMN[side]], batches[..., ANSWER_COLUMN[side]]
        if local:  # only a hub may be another rank's
            degrees = occurrences([train], [ANSWER_COLUMN[side]], entities)
            answers = np.where(degrees[answers] > settings.hub_degree(len(train)), answers, anchors)
        counts += map(len, map(np.union1d, anchors, answers))
    relations = float(np.mean([len(np.unique(triples[:, 1])) for triples in batches]))
    if settings.loss.relation_prediction:
        relations = len(graph.relations) * (1 + settings.model.inverse_relations)
    drawn, ends = settings.negatives(entities) * (1 - local), float(np.mean(counts))
    missed = 1 - drawn / entities if settings.loss.softmax else (1 - 1 / entities) ** drawn
    negatives = (1 - missed ** (batch.triples // batch.chunk)) * (entities - ends)
    return min(ends + negatives + cost.target_rows(settings), entities), relations


def _times(settings: Settings, seconds: float) -> tuple[str, str]:
    """Of a round that takes so long, and of all."""
    minutes = settings.rounds * seconds / 60
    whole = f"{minutes:,.1f} min" if minutes < 120 else f"{minutes / 60:,.1f} h"
    return f"{1e3 * seconds:,.1f} ms", whole


def _size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"
