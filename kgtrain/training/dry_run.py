"""`kgtrain train --dry_run`: a run's settings, and what it will take of memory and the network."""

import numpy as np

from kgtrain.config import cost
from kgtrain.config.file import to_toml
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.messages import for_terminal
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.system import peak_bytes
from kgtrain.data.graph import Graph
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
    settings, ranks = state.plan.settings, state.plan.settings.compute.num_proc
    sizes = len(graph.entities), len(graph.relations)
    edges = len(graph.splits["train"])
    if not settings.model.has_embeddings:
        notes = []
    elif settings.shards.sharded and ranks > 1:
        memory = cost.rank_bytes(settings, *sizes, graph.counts, state.input_bytes)
        read = peak_bytes()  # this process has just done what the lead will
        names = graph.entities.nbytes + graph.relations.nbytes
        each, wire = sum(memory.values()), cost.wire_bytes(settings, *_distinct(settings, graph))
        notes = [
            f"memory of each of {ranks} ranks: {_size(each)}",
            *(f"  {what}: {_size(count)}" for what, count in memory.items()),
            f"memory of the lead, which reads and has the names: {_size(max(each + names, read))}",
            f"sent by each rank in a step: {_size(wire)}, "
            f"or {wire / settings.batch.triples:,.0f} bytes a triple",
        ]
    else:
        held = cost.table_bytes(settings, *sizes)[1] + 12 * edges
        notes = [
            f"memory of the tables, their state and the edges, which workers share: {_size(held)}",
            f"memory of each worker: {_size(cost.worker_bytes(settings, *sizes))}",
            "sent in a step: nothing",
        ]
    for head in settings.heads:
        if step := head.step_bytes(settings, sizes[0], state.inputs)[0]:
            what = f"a worker's step of the {head.name} head, its tables aside"
            notes.append(f"memory of {what}: {_size(step)}")
    if settings.model.has_embeddings and settings.compute.gpus and not settings.compute.mix_cpu_gpu:
        least = cost.device_bytes(settings, *sizes, edges)
        notes.append(f"memory of each GPU, at the least: {_size(least)}")
    values = to_toml(settings).splitlines(keepends=True)
    if state.plan.search:  # a value here would stop the trials from choosing it
        values = [f"# by trials: {v}" if v.startswith("regularization_coef") else v for v in values]
    return "".join([*values, "\n# Estimates\n", *(f"# {note}\n" for note in notes)])


def _distinct(settings: Settings, graph: Graph) -> tuple[float, float, float]:
    """In a mean batch: the distinct ends, negatives and relations."""
    train, batch, entities = graph.splits["train"], settings.batch, len(graph.entities)
    random = generator(0, Stream.EDGE_ORDER)
    batches = train[random.integers(len(train), size=(_BATCHES_TRIED, batch.triples))]
    ends = np.mean([len(np.unique(triples[:, ::2])) for triples in batches])
    relations = float(np.mean([len(np.unique(triples[:, 1])) for triples in batches]))
    drawn = settings.negatives(entities)
    missed = 1 - drawn / entities if settings.loss.softmax else (1 - 1 / entities) ** drawn
    share = 1 - missed ** (batch.triples // batch.chunk)
    if settings.loss.relation_prediction:
        relations = len(graph.relations) * (1 + settings.model.inverse_relations)
    rest = entities - float(ends)
    supported = batch.triples * sum(head.targets for head in settings.heads)  # at the most
    return float(ends), min(share * rest + supported, rest), relations


def _size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"
