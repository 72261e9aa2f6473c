"""`kgtrain train --resume`: what a run's checkpoint comes to with the flags beside it."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.config.compatibility import unused_flags
from kgtrain.config.cost import RunFacts
from kgtrain.config.options import ComputeSettings, DiagnosticSettings
from kgtrain.config.reading import DESCRIBING
from kgtrain.config.recipes import arranged, carried, fastest, may_overlap, sync_interval
from kgtrain.config.settings import Settings
from kgtrain.core.atomic import is_stream
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.core.registry import HEADS
from kgtrain.data.files import map_array
from kgtrain.data.folders import exists
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.holdout import with_held_out
from kgtrain.heads.base import Values
from kgtrain.inference.metrics import batch_means, metrics_of
from kgtrain.inference.ranking import check_gpus, ranking_scorer
from kgtrain.inference.scope import Scope
from kgtrain.training.checkpoints import BEST, Checkpoints, RunState
from kgtrain.training.front_end import front_end_of
from kgtrain.training.preflight import within_memory
from kgtrain.training.request import Request
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.state import RankedSplit

# The others say what is trained, and a run that changed one would be another run.
CHANGEABLE = (
    "steps", "epochs", "time_limit", "num_proc", "num_thread", "force_sync_interval", "precision",
    "log_interval", "eval_interval", "patience", "test", "rerank", "hang_timeout",
    "checkpoint_interval", "checkpoint_seconds", "sharded", "peer_timeout", "gpu", "mix_cpu_gpu",
    "ram_limit", "buffer_rows", "local_negatives", "async_update",
    *vars(DiagnosticSettings()),
)  # fmt: skip


def resumed(
    folder: RunFolder, request: Request, typed: Values, launched: Values
) -> tuple[Graph, RunState]:
    """`launched` are the settings that a launcher has decided."""
    state = folder.resume()
    if request.init_from:
        require(
            bool(state.growth and state.growth.model == os.path.abspath(request.init_from)),
            f"{folder.path} did not start from {request.init_from}: drop --init_from or --resume",
        )
    if request.recipe not in (None, state.origin["recipe"]):
        log.warning("--recipe has no effect on a run that has its settings")
    graph = folder.checkpoints.read_graph()
    if (front_end := front_end_of(state.origin)).is_own:
        graph = migrated_graph(with_held_out(graph), state)
    if request.choose_gpus:
        typed = {**typed, "gpu": _chosen_gpus(state, typed, graph)}
    before, state = state.plan.settings, _changed(state, {**typed, **launched}, graph)
    settings = state.plan.settings
    settings.model.check_function(state.origin.get("sample_scores", ()), folder.path)
    state = migrated_state(state, graph, folder.checkpoints)
    warn(unused_flags(settings, typed))
    for head in HEADS.values():
        if given := sorted(request.sources.keys() & head.sources):
            head.check_sources(head in settings.heads, given)
        for name in given if head in settings.heads else ():
            log.info(f"The run keeps what it learns from, so --{name} is not read.")
    stored = state.origin.get("reading", {})
    again = request.reading.given()
    for name in again.keys() & {*DESCRIBING, "label_columns"}:
        if again[name] != stored.get(name):
            log.warning(f"--{name} has no effect on a run that has its graph")
    if request.data is not None or again:
        require(front_end.is_own, f"a run of {front_end.command} finds its own data: drop DATA")
        now = {"data": request.origin()["data"]} if request.data is not None else {}
        state = replace(state, origin=state.origin | now | {"reading": stored | again})
    _check_data(state, graph, folder.path, request.data)
    if not launched:
        settings = within_memory(settings, graph, typed, is_kept=settings.memory == before.memory)
        state = replace(state, plan=replace(state.plan, settings=settings))
    if state.position is None:
        log.info("No checkpoint had been due, so training starts from its first step.")
    elif state.position.steps == state.position.end:
        taken, planned = state.position.steps, state.plan.settings.train.steps
        if taken < planned and not state.is_refitting:
            log.info(
                f"The run ended early, at step {taken:,} of {planned:,}. To continue, give "
                "--patience 0, a longer --time_limit, or more --epochs or --steps."
            )
        else:
            log.info(f"The run has taken its {taken:,} steps. A greater --steps extends it.")
    return graph, state


def _chosen_gpus(state: RunState, typed: Values, graph: Graph) -> tuple[int, ...]:
    """As many as the run had, if it had any."""
    gpus = (compute := ComputeSettings.pick(typed)).gpus
    if count := len(state.plan.settings.compute.gpus):
        return gpus[:count]
    sizes = len(graph.entities), len(graph.relations), len(graph.splits["train"])
    plans = [_changed(state, {**typed, "gpu": gpus[: n + 1]}, graph).plan for n in range(len(gpus))]
    return fastest(plans, RunFacts(*sizes, gpu_memory=check_gpus(compute))).settings.compute.gpus


def _changed(state: RunState, typed: Values, graph: Graph) -> RunState:
    """A flag that repeats what the run has is no change, so its first command may be reused."""
    old = state.plan.settings
    require(not (typed.get("epochs") and "steps" in typed), "give --steps or --epochs, not both")
    then = old.flat()
    for name in filter(then.__contains__, typed):
        value = sorted({*typed[name]}) if name == "objective" else typed[name]
        require(
            name in CHANGEABLE or then[name] == (tuple(value) if type(value) is list else value),
            f"the run has {name} = {then[name]!s:.200}, which --resume cannot change: "
            "drop that flag, or start a new run with --output, from noise or by --init_from",
        )
    new = Settings.pick(arranged(carried(then, typed) | dict(typed), shards=True))
    new = new.in_steps(len(graph.splits["train"]))
    if "eval_interval" not in typed:  # patience must stand for as many triples as before
        spacing = old.validation.eval_interval * old.compute.num_proc / new.compute.num_proc
        new = new.changed(eval_interval=math.ceil(spacing))
    if old.compute.num_proc == 1 < new.compute.num_proc and state.origin["recipe"] == "auto":
        interval = typed.get("force_sync_interval", sync_interval(new.rounds))
        new = new.changed(force_sync_interval=interval)
    triples = len(graph.splits["train"])
    # The recipe chose to overlap for the ranks that the run had.
    if state.origin["recipe"] == "auto" and may_overlap(old, triples) > may_overlap(new, triples):
        new = new.changed(async_update=typed.get("async_update", False))
    position = state.position
    # A refit has a length of its own, which only another length replaces.
    ends = ["steps"] if state.is_refitting else ["steps", "time_limit", "patience"]
    if position and any(new.flat()[name] != then[name] for name in ends):
        require(
            new.train.steps >= position.steps,
            f"the run has taken {position.steps:,} steps: it cannot end at {new.train.steps:,}. "
            "--steps and --epochs give the new total",
        )
        if new.train.steps != old.train.steps and "time_limit" not in typed:
            new = new.changed(time_limit=0.0)  # it was meant for the old length
        position = position.replanned(new.train)
    return replace(state, plan=replace(state.plan, settings=new), position=position)


def _check_data(state: RunState, graph: Graph, run: Path, named: Any) -> None:
    """The run goes on with its own copy, which must not be mistaken for newer data."""
    origin, weighted = state.origin, state.plan.settings.loss.has_edge_importance
    if (source := origin["data"] if named is None else named) is None:  # it was an object
        return
    if named is None and os.path.isabs(source) and not exists(source):
        log.warning(f"{source} is gone, so the run goes on with its own copy, unchecked")
        return
    front_end = front_end_of(origin)
    if named is None and (stream := next(filter(is_stream, front_end.data_paths(origin)), None)):
        log.info(f"{stream} cannot be read again, so the run goes on with its own copy.")
        return
    try:
        _require_same(front_end.read_data(origin, source, weighted), graph, origin, run)
    except KgtrainError as error:
        if "reader" in origin or not front_end.is_own:
            raise
        # Literals, false triples, Unicode forms and folders of parts were once read otherwise.
        log.warning(
            "the run goes on with its own copy of the data, which an earlier version may have read "
            f"in another way; this version finds that {error}"
        )


def _require_same(data: Graph, graph: Graph, origin: Values, run: Path) -> None:
    now, then = data.after(graph).fingerprints(), origin["fingerprints"]
    if changed := [split for split in SPLITS if now.get(split) != then.get(split)]:
        raise KgtrainError(
            f"{origin['data'] or 'the data'} has changed since the run began, in its "
            f"{', '.join(changed)} triples: put the old ones back, or train on these in a new run, "
            f"with --init_from {run}"
        )


def migrated_graph(graph: Graph, state: RunState) -> Graph:
    """It may rank a split that is all trained on, and may have grown a model without a record."""
    settings, found = state.plan.settings, graph.held_out
    scope = Scope.of(graph, settings.eval, None)
    is_ranked = {"valid": settings.validation.valid, "test": settings.train.test}
    kept = {s: own for s, own in found.items() if len(scope.within(own)) or not is_ranked[s]}
    is_unknown = bool(state.growth and not state.origin.get("knows_ancestors"))
    is_unknown |= graph.has_unknown_ancestor
    return replace(graph, held_out=kept, has_unknown_ancestor=is_unknown)


def migrated_state(state: RunState, graph: Graph, checkpoints: Checkpoints) -> RunState:
    """Its best score has no batches, and may be of other triples than today's."""
    position, settings = state.position, state.plan.settings
    if not (position and position.best) or position.best_batches:
        return state
    if not settings.validation.keep_best:  # so only patience goes by it, which starts afresh
        return replace(state, position=replace(position, best={}, stalls=0))
    settings.model.require_function()
    checkpoints.verify(BEST)
    arrays = {path.stem: map_array(path) for path in checkpoints.checksums(BEST)}
    evaluator = RankedSplit.of(settings, "valid").whole(graph, settings)
    on_cpu = replace(settings.compute, gpu=())
    ranks = evaluator.ranks(ranking_scorer(settings.model, arrays, on_cpu))
    best, batches = metrics_of(ranks), batch_means(ranks, evaluator.triples)
    return replace(state, position=replace(position, best=best, best_batches=batches))
