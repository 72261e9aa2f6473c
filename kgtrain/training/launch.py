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
from kgtrain.distributed.group import Group
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import log
from kgtrain.evaluation.baselines import BASELINES
from kgtrain.evaluation.evaluator import WHOLE, chosen
from kgtrain.evaluation.held_out import held_out_notes
from kgtrain.evaluation.scope import Scope
from kgtrain.machine import available_bytes, require_memory
from kgtrain.model.folder import StoredModel, load_model
from kgtrain.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.own_score import OwnScore
from kgtrain.recipes import cost
from kgtrain.sampling.domains import Domains
from kgtrain.scoring.spec import ScoreSpec, require_function
from kgtrain.scoring.text import MIX
from kgtrain.settings import Settings
from kgtrain.text.corpus import Corpus
from kgtrain.training.checkpoints import RunState
from kgtrain.training.events import Evaluated, Event, Report
from kgtrain.training.jobs import RankJob
from kgtrain.training.review import calibrate, compare_with_baselines
from kgtrain.training.run import Run
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.supervisor import run_job
from kgtrain.training.teams import Team, assembled

_FEW_ENTITIES = 2000  # a step reads so many in any case


class Ranks(NamedTuple):
    group: Group
    memory: int  # bytes for each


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
    workers = ranks.group.size if ranks else _count_workers(graph, settings)
    check_score(settings.model)
    Domains.for_run(graph, settings)
    _check_splits(graph, settings)
    _check_devices(graph, settings, workers)
    _check_memory(graph, settings, workers, ranks.memory if ranks else 0, state.corpus)
    folder = make_folder() if make_folder else None
    run = Run(state, folder, report, began)
    try:
        with run.stop.listening():
            if folder:
                folder.begin(
                    state,
                    graph,
                    _disk_bytes(graph, settings) + 2 * _text_bytes(graph, settings, state.corpus),
                )
            with assembled(settings, workers, ranks.group if ranks else None) as team:
                run.search(team, graph)
                _fit(run, team, graph, folder)
        if folder and "dglke" not in state.origin:
            calibrate(folder.path, run.state.plan.settings)
            compare_with_baselines(graph, run.state.plan.settings, run.mrrs)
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
    whole = without_validation(graph)
    steps = math.ceil(run.steps * len(whole.splits["train"]) / len(graph.splits["train"]))
    log.info("Training again, on the validation triples too.")
    run.fit(team, whole, settings.changed(valid=False, steps=steps), settings, end, is_refit=True)


def _disk_bytes(graph: Graph, settings: Settings) -> int:
    """At the peak, when a checkpoint and a best model are there twice: the last, and the next."""
    model, tables = cost.table_bytes(settings, len(graph.entities), len(graph.relations))
    best = model * (settings.validation.valid and settings.validation.keep_best)
    data = sum(part.nbytes for part in [graph.entities, graph.relations, *graph.splits.values()])
    if settings.saving.checkpoints:
        return 2 * (data + tables + best) + graph.target_bytes
    return data + model


def _text_bytes(graph: Graph, settings: Settings, corpus: Corpus | None) -> int:
    """What a run holds for its retrieval head."""
    if not corpus:
        return 0
    from kgtrain.training.text_holdings import text_shapes

    both = text_shapes(settings, len(graph.entities), len(graph.relations), corpus)
    return corpus.nbytes + 4 * sum(math.prod(shape) for own in both for shape in own.values())


def _check_splits(graph: Graph, settings: Settings) -> None:
    scope = Scope.of(graph, settings.eval, None, says=True)
    for split, wanted in {"valid": settings.validation.valid, "test": settings.train.test}.items():
        if wanted:
            scope.require_some(triples := graph.split(split, f"--{split}"), split)
            for note in held_out_notes(graph, split, triples, settings.retrieves):
                log.warning(note)
    _check_sample("neg_sample_size_eval", settings.eval.neg_sample_size_eval, graph)
    _check_sample("neg_sample_size_valid", settings.validation.neg_sample_size_valid, graph)


def check_score(model: ModelSettings) -> None:
    if isinstance(name := model.model_name, OwnScore):
        from kgtrain.scoring.own import check_function

        check_function(name.function, model.entity_dim, model.relation_dim)
    require_function(model)


def check_gpus(compute: ComputeSettings) -> int:
    """That they are there. Returns the bytes of the smallest, or 0 on the CPU."""
    if not compute.gpus:
        return 0
    from kgtrain.gpu.devices import memory_of

    return memory_of(compute.gpus)


def _check_devices(graph: Graph, settings: Settings, workers: int) -> None:
    from kgtrain.gpu.devices import say_where

    say_where(compute := settings.compute)
    if (memory := check_gpus(compute)) and settings.links and not compute.mix_cpu_gpu:
        sizes = len(graph.entities), len(graph.relations), len(graph.splits["train"])
        needed = cost.device_bytes(settings.changed(num_proc=workers), *sizes)
        remedy = "add --mix_cpu_gpu, name more GPUs in --gpu, or lower --hidden_dim"
        require_memory(needed, "the tables and buffers on a GPU", remedy, memory)


def _check_memory(
    graph: Graph, settings: Settings, workers: int, rank_memory: int, corpus: Corpus | None
) -> None:
    sizes = len(graph.entities), len(graph.relations)
    if corpus:
        each = cost.retrieval_bytes(settings.changed(num_proc=workers), sizes[0], corpus.facts)
        remedy = "lower its batch size or its negatives"
        remedy += ", or give --encode_chunk_size 32" * settings.text.fine_tune
        needed = _text_bytes(graph, settings, corpus) + each * (1 if rank_memory else workers)
        require_memory(needed, "the retrieval head's tables and steps", remedy, rank_memory)
        if not settings.links:
            return
    if settings.shards.sharded and workers > 1:
        if settings.negatives(len(graph.entities)) >= len(graph.entities) > _FEW_ENTITIES:
            log.warning("every entity is a negative, so every rank pulls them all at every step")
        parts = cost.rank_bytes(settings, *sizes, graph.counts, graph.target_bytes)
        remedy = "add hosts, or lower --hidden_dim or the ranks on a host"
        available = rank_memory or available_bytes() // workers
        require_memory(sum(parts.values()), "the rows, edges and work of a rank", remedy, available)
        return
    triples = sum(split.nbytes for split in graph.splits.values())
    _, tables = cost.table_bytes(settings, *sizes)
    require_memory(tables + triples, "the tables and triples", "lower --hidden_dim")
    require_memory(
        tables + triples + workers * cost.worker_bytes(settings, *sizes),
        "the tables, triples and workers",
        "lower --num_proc, --batch_size, --neg_sample_size or --hidden_dim",
    )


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
    _check_sample("neg_sample_size_eval", settings.neg_sample_size_eval, model.graph)
    check_gpus(compute)
    if compute.num_proc > 1:
        require_memory(compute.num_proc * cost.PROCESS_BYTES, "the workers", "lower --num_proc")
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


def _check_sample(flag: str, size: int, graph: Graph) -> None:
    if size >= len(graph.entities):
        log.warning(f"--{flag} has no effect: all {len(graph.entities):,} are ranked")


def _count_workers(graph: Graph, settings: Settings) -> int:
    triples = len(graph.splits["train"])
    if triples < settings.compute.num_proc:
        log.warning(f"--num_proc is lowered to {triples}, one worker for each training triple")
    return min(triples, settings.compute.num_proc)
