"""Diagnostics of a saved model, as if its training went on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kgtrain.config import cost
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import MODEL_FOLDER
from kgtrain.core.machine import require_memory
from kgtrain.core.numerics import denormals_flushed, torch_threads
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.diagnostics.measurement import measure
from kgtrain.distributed.group import Group
from kgtrain.heads.base import Inputs, Worker
from kgtrain.heads.link.scsg import folded
from kgtrain.heads.steps import Probe
from kgtrain.inference.model import StoredModel
from kgtrain.storage.tables import EmbeddingTable, SharedTables, allocate, cleared
from kgtrain.training.checkpoints import STATE, Checkpoints
from kgtrain.training.run_folder import RunFolder

_BATCHES_FOR_STATE = 20


def checkpoints_of(model: StoredModel) -> Checkpoints | None:
    """Those beside it, if they are of a run like its own."""
    if not (model.folder and model.is_in_folder and model.folder.name == MODEL_FOLDER):
        return None
    run = RunFolder(model.folder.parent)
    try:
        state = run.checkpoints.load() if run.has_checkpoint else None
    except KgtrainError as error:
        log.warning(f"the checkpoint is passed over: {error}")
        return None
    is_own = state and state.plan.settings.compute.seed == model.trained_with.get("seed")
    return run.checkpoints if state and state.position and is_own else None


def examine(
    model: StoredModel, graph: Graph, settings: Settings, inputs: Inputs, lr: float
) -> list[dict[str, Any]]:
    """For each head. `graph` is in the model's ids."""
    sizes = len(graph.entities), len(graph.relations)
    if settings.model.has_embeddings:
        held = settings.changed(variance_reduction="scsg", gpu=(), mix_cpu_gpu=False)
        needed = cost.table_bytes(held, *sizes)[1] + cost.worker_bytes(held, *sizes)
        require_memory(
            needed, "the tables and a snapshot", "lower --batch_size or --megabatch_size"
        )
    with torch_threads(settings.compute.num_thread), denormals_flushed():
        found = (
            measure(probe, 0, lr, Group()) for probe in _probes(model, graph, settings, inputs)
        )
        measured = [each for each in found if each]
    require(bool(measured), "the run froze every row, so there is no gradient to measure")
    return measured


def _probes(
    model: StoredModel, graph: Graph, settings: Settings, inputs: Inputs
) -> Iterator[Probe]:
    entities, relations, train = len(graph.entities), len(graph.relations), graph.splits["train"]
    checkpoints, is_frozen = checkpoints_of(model), None
    if checkpoints and settings.train.freeze_known and (growth := checkpoints.load().growth):
        is_frozen = partial(growth.knows, relations=relations)
    specs = cost.table_specs(settings, entities, relations)
    shared = SharedTables(specs, settings.train.row_wise, 0, is_frozen)
    shared.tables = {n: replace(t, values=model.tables[n]) for n, t in shared.tables.items()}
    shapes = model.shapes(settings.model, entities)
    states = {
        name: SharedArray.zeros(shape, np.float32)
        for head in settings.heads
        for name, shape in head.states(settings, shapes).items()
    }
    if checkpoints:
        checkpoints.read_tables(STATE, shared.states | {n: s.array for n, s in states.items()})
    else:
        log.info("There is no checkpoint, so the optimiser's state is estimated.")
    own = shared, model.tables, states, inputs, entities, (train, graph.weights), train
    worker = Worker(settings, *own, Domains.for_run(graph, settings), Group(), Timers())
    for head in settings.heads:
        if probe := head.probe(worker):
            if not checkpoints and probe.rows.keys() <= specs.keys():
                _guess_states(probe, {name: shared.tables[name] for name in probe.rows})
            yield probe


def _guess_states(probe: Probe, tables: Mapping[str, EmbeddingTable]) -> None:
    """As if every step of the run had had gradients like today's."""
    point, room = probe.point(), allocate(probe.blocks)
    random = generator(probe.settings.compute.seed, Stream.DIAGNOSTICS)
    for number in range(_BATCHES_FOR_STATE):
        triples, weights = probe.edges.draw(random.integers(len(probe.edges), size=probe.triples))
        weights = np.ones(probe.triples, np.float32) if weights is None else weights
        point.slope(probe.batch(number % 2, triples, weights, random, random), cleared(room))
        for name, block in folded(room).items():
            squares, state = block.sums[: len(block.ids)] ** 2, tables[name].state.array
            state[block.ids] += squares if state.ndim == 2 else squares.mean(axis=1)
    for table in tables.values():  # half is the mean, for the rows that few batches do not meet
        table.state.array += table.state.array.mean()
        table.state.array *= max(probe.settings.train.steps, 1) / _BATCHES_FOR_STATE / 2
