"""Measuring a saved model's gradients, as if its training went on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kgtrain.api import OF_A_STEP
from kgtrain.config import cost
from kgtrain.config.compatibility import unused_flags
from kgtrain.config.reading import DESCRIBING, NAMES, Reading, Weights
from kgtrain.config.settings import Settings
from kgtrain.core import files
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.core.files import MODEL_FOLDER
from kgtrain.core.machine import require_memory
from kgtrain.core.numerics import denormals_flushed, torch_threads
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph, with_normalized_weights
from kgtrain.data.loading import load_data
from kgtrain.diagnostics.measurement import measure
from kgtrain.distributed.group import Group
from kgtrain.heads.base import Inputs, Worker
from kgtrain.heads.steps import Probe
from kgtrain.inference.model import StoredModel
from kgtrain.storage.tables import EmbeddingTable, SharedTables, allocate, cleared, folded
from kgtrain.training.checkpoints import STATE, Checkpoints
from kgtrain.training.run_folder import RunFolder

# The rest is as the model was trained.
_OWN = {
    "diagnostics": True, "exact_gradient": False, "variance_reduction": "none", "time_limit": 0.0,
    "sharded": False, "num_thread": 1, "typed_eval": False, "buffer_rows": 0,
}  # fmt: skip
_BATCHES_FOR_STATE = 20


def diagnosed(
    model: StoredModel, source: Any, reading: Reading, typed: Mapping[str, Any]
) -> list[dict[str, Any]]:
    model.settings.require_function()
    model.verify()
    if reading.weight_column is not None:
        typed = {"has_edge_importance": True, **typed}
    settings = _settings(model, typed)
    checkpoints = _checkpoints(model)
    graph, inputs = _graph(model, source, reading, settings, checkpoints)
    if settings.loss.normalize_weights:
        graph = with_normalized_weights(graph)
    first, decay = settings.train.lr, settings.train.lr_decay
    lr = typed.get("lr", first * (1 - decay / 2))  # the mean rate of the run
    sizes = len(graph.entities), len(graph.relations)
    if settings.model.has_embeddings:
        held = settings.changed(variance_reduction="scsg", gpu=(), mix_cpu_gpu=False)
        needed = cost.table_bytes(held, *sizes)[1] + cost.worker_bytes(held, *sizes)
        require_memory(
            needed, "the tables and a snapshot", "lower --batch_size or --megabatch_size"
        )
    with torch_threads(settings.compute.num_thread), denormals_flushed():
        probes = _probes(model, graph, settings, inputs, checkpoints)
        measured = [found for probe in probes if (found := measure(probe, 0, lr, Group()))]
    require(bool(measured), "the run froze every row, so there is no gradient to measure")
    return measured


def _settings(model: StoredModel, typed: Mapping[str, Any]) -> Settings:
    if not model.trained_with:
        log.warning("the folder does not say how it was trained: flags left out are DGL-KE's")
    then = dict(model.trained_with)
    if "max_step" in then:  # another program's flags, which count each worker's
        known = {name: then[name] for name in OF_A_STEP if then.get(name) is not None}
        then = {"steps": then["max_step"]} | known
    then.pop("diagnostics_repeats", None)
    if len(then.get("objective", ())) > len(heads := model.settings.heads):
        then |= heads[0].apart(then)
    with files.reading(model.folder or "the model"):
        then = Settings.pick(then | model.settings.stored() | _OWN).flat()
    then["chunk_size"] = min(then["chunk_size"], typed.get("batch_size", then["chunk_size"]))
    # The rate of a joint run's retrieval head follows the link head's, as a share of its first.
    then["custom"] = model.settings.custom
    settings = Settings.pick(then | {name: typed[name] for name in typed.keys() - {"lr"}})
    settings.changed(**typed)  # refuses a bad --lr
    warn(unused_flags(settings, typed))
    return settings


def _graph(
    model: StoredModel,
    source: Any,
    reading: Reading,
    settings: Settings,
    checkpoints: Checkpoints | None,
) -> tuple[Graph, Inputs]:
    graph, is_weighted = model.graph, settings.loss.has_edge_importance
    has_targets, inputs = any(head.targets for head in settings.heads), {}
    if has_targets or (is_weighted and source is None):
        if not checkpoints:
            raise KgtrainError(
                "a decoder's targets are in its run's checkpoint, which is not beside the model"
                if has_targets
                else "the triples' weights are not kept with the model: give DATA"
            )
        graph, inputs = checkpoints.read_graph(), checkpoints.read_inputs()
        require(graph.weights is not None or not is_weighted, "the run has no weights: give DATA")
        graph = graph if is_weighted else replace(graph, weights=None)
    if source is None or has_targets:
        require("train" in graph.splits, "the model's folder holds no triples: give DATA")
        if source is not None:
            log.warning("DATA has no effect on a decoder, which has targets for its own triples")
        reading.note_unused(NAMES, "the triples that are kept with the model")
        return graph, inputs
    if not settings.batch.typed_negatives:
        reading.note_unused(DESCRIBING, "gradients without --typed_negatives")
    data = load_data(source, reading, Weights.READ if is_weighted else Weights.IGNORED)
    data.split("train", "a diagnosis")
    train = data.renumbered("train", graph, strict=True)
    return replace(graph.described_by(data), splits={"train": train}, weights=data.weights), inputs


def _checkpoints(model: StoredModel) -> Checkpoints | None:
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


def _probes(
    model: StoredModel,
    graph: Graph,
    settings: Settings,
    inputs: Inputs,
    checkpoints: Checkpoints | None,
) -> Iterator[Probe]:
    entities, relations, train = len(graph.entities), len(graph.relations), graph.splits["train"]
    is_frozen = None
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
    point, buffer = probe.point(), allocate(probe.blocks)
    random = generator(probe.settings.compute.seed, Stream.DIAGNOSTICS)
    for number in range(_BATCHES_FOR_STATE):
        triples, weights = probe.edges.draw(random.integers(len(probe.edges), size=probe.triples))
        weights = np.ones(probe.triples, np.float32) if weights is None else weights
        point.add_gradients(
            probe.batch(number % 2, triples, weights, random, random), cleared(buffer)
        )
        for name, block in folded(buffer).items():
            squares, state = block.sums[: len(block.ids)] ** 2, tables[name].state.array
            state[block.ids] += squares if state.ndim == 2 else squares.mean(axis=1)
    for table in tables.values():  # half is the mean, for the rows that few batches do not meet
        table.state.array += table.state.array.mean()
        table.state.array *= max(probe.settings.train.steps, 1) / _BATCHES_FOR_STATE / 2
