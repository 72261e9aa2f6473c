"""A run from its checks to its last model, and a ranking by a saved one."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.arrays import SIDES, Ids, Triples
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import without_validation
from kgtrain.data.weights import with_normalized_weights
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import log
from kgtrain.evaluation.baselines import BASELINES
from kgtrain.evaluation.evaluator import WHOLE, chosen
from kgtrain.evaluation.held_out import with_held_out
from kgtrain.evaluation.scope import Scope
from kgtrain.machine import require_memory, shared_bytes
from kgtrain.model.folder import StoredModel, load_model
from kgtrain.options import ComputeSettings, EvalSettings
from kgtrain.recipes import cost
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.scoring.text import MIX
from kgtrain.training.checkpoints import RunState
from kgtrain.training.events import Evaluated, Event, Report
from kgtrain.training.jobs import RankJob
from kgtrain.training.preflight import (
    Ranks,
    check_gpus,
    check_run,
    check_sample,
    check_score,
    disk_bytes,
    note_cores,
)
from kgtrain.training.review import calibrate, compare_with_baselines
from kgtrain.training.run import Run
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.supervisor import run_job
from kgtrain.training.teams import Team, assembled


def train(
    graph: Graph,
    state: RunState,
    make_folder: Callable[[], RunFolder] | None,
    report: Report,
    began: float,
    ranks: Ranks | None = None,
) -> None:
    """Train, and save into a folder that is made only once the run is known to be possible.

    A time limit counts from `began`, on the monotonic clock. The graph's triples are reordered.
    This process may lead `ranks` that a launcher has started.
    """
    pa.default_memory_pool().release_unused()  # what reading took, which the tables now need
    settings = state.plan.settings
    workers = check_run(graph, state, ranks)
    folder = make_folder() if make_folder else None
    run = Run(state, folder, report, began)
    try:
        with run.stop.listening():
            if folder:
                folder.begin(state, graph, disk_bytes(graph, state))
            if settings.loss.normalize_weights:
                graph = with_normalized_weights(graph)
            with assembled(settings, workers, ranks.group if ranks else None) as team:
                run.search(team, graph)
                _fit(run, team, graph, folder)
        if folder and "dglke" not in state.origin:
            calibrate(folder.path, run.state.plan.settings)
            if run.mrr:
                compare_with_baselines(graph, run.state.plan.settings, *run.mrr)
    except BaseException:
        with suppress(OSError):
            run.say_how_to_resume()
        raise
    finally:
        if folder:
            folder.close()


def _fit(run: Run, team: Team, graph: Graph, folder: RunFolder | None) -> None:
    settings, end = run.state.plan.settings, run.deadline(1)
    if not (settings.validation.valid and settings.validation.refit):
        run.fit(team, graph, settings.changed(refit=False), settings, end, is_refit=False)
        return
    if not run.state.is_refitting:
        start = run.begin_training()
        first, recorded = settings.changed(test=False), settings.changed(refit=False)
        run.fit(team, graph, first, recorded, (start + end) / 2, is_refit=False)
        if end - time.monotonic() < (time.monotonic() - start) / 2:
            log.warning("--time_limit leaves no time to refit or test, so the first model stays")
            return
    if folder:  # the second model has no held-out facts
        run.calibration = calibrate(folder.path, settings)
        if settings.links and settings.retrieves:
            run.mix = load_model(folder.path).arrays[MIX].copy()
    whole = with_held_out(without_validation(graph))
    steps = math.ceil(run.steps * len(whole.splits["train"]) / len(graph.splits["train"]))
    log.info("Training again, on the validation triples too.")
    if lost := len(graph.to_rank("test")) - len(whole.to_rank("test")):
        log.warning(f"{lost:,} test triples are validation triples too, and are not ranked")
    has_test = len(Scope.of(whole, settings.eval, None).within(whole.to_rank("test"))) > 0
    second = settings.changed(valid=False, steps=steps, test=settings.train.test and has_test)
    run.fit(team, whole, second, settings, end, is_refit=True)


class Ranked(NamedTuple):
    result: Evaluated
    triples: Triples  # those that were chosen
    ranks: Ids  # (2, n)
    baselines: dict[str, Ids]


def rank(
    model: StoredModel,
    split: str,
    triples: Triples,
    known: Sequence[Triples],
    settings: EvalSettings,
    compute: ComputeSettings,
    scope: Scope = WHOLE,
    train: Triples | None = None,
) -> Ranked:
    """Rank triples that are in the model's ids. Given `train`, the baselines do so too."""
    check_score(model.settings)
    model.verify()
    check_sample("neg_sample_size_eval", settings.neg_sample_size_eval, model.graph)
    check_gpus(compute)
    if compute.num_proc > 1:
        require_memory(
            compute.num_proc * cost.PROCESS_BYTES, "the workers", "lower --num_proc", shared_bytes()
        )
        note_cores(compute)
    triples = chosen(triples, scope, settings, compute.seed, 0)
    names = [] if train is None else [*BASELINES]
    job = RankJob(
        ScoreSpec.of(model.settings),
        model.tables,
        split,
        SharedArray.copy_of(triples),
        [SharedArray.copy_of(part) for part in known if settings.eval_filter],
        replace(settings, eval_percent=1.0),
        compute.for_score(model.settings.score),
        scope,
        None if train is None else SharedArray.copy_of(train),
        SharedArray.zeros((1 + len(names), len(SIDES), len(triples)), np.int64),
    )
    events: list[Event] = []
    run_job(job, compute.num_proc, compute.hang_timeout, events.append)
    result = next(event for event in events if isinstance(event, Evaluated))
    ranks, *others = job.ranks.array
    return Ranked(result, triples, ranks, dict(zip(names, others, strict=True)))
