"""Ranking by a saved model and by the baselines, on as many workers as are asked for."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from kgtrain.config import cost
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.core.arrays import (
    ANSWER_COLUMN,
    NO_TRIPLES,
    SIDES,
    Ids,
    Mask,
    SharedArray,
    Side,
    Triples,
)
from kgtrain.core.errors import log, require
from kgtrain.core.launcher import is_rank
from kgtrain.core.machine import allowed_cores, require_memory, shared_bytes
from kgtrain.core.numerics import torch_threads
from kgtrain.core.scorer import PartialTable, Scorer, finite, queries_of
from kgtrain.core.timers import Period
from kgtrain.data.graph import Negatives
from kgtrain.distributed.events import Finished, Report
from kgtrain.distributed.group import Group
from kgtrain.distributed.supervisor import run_job
from kgtrain.inference.baselines import BASELINES, baseline_scorers
from kgtrain.inference.evaluator import Evaluator, Ranking
from kgtrain.inference.model import StoredModel, scorer_of
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu.ranking import all_finite


class Ranked(NamedTuple):
    seconds: float  # that the model took
    triples: Triples  # those that were chosen
    ranks: Ids  # (2, n)
    baselines: dict[str, Ids]


def rank_model(
    model: StoredModel,
    ranking: Ranking,
    train: Triples | None = None,
    mixture: Scorer | None = None,
) -> Ranked:
    """Given `train`, the baselines rank too. A `mixture` ranks for the model, in this process."""
    model.settings.check_function()
    model.settings.require_function()
    model.verify()
    ranking, compute = ranking.narrowed(), ranking.compute.for_score(model.settings.score)
    warn_if_unsampled(
        "neg_sample_size_eval", ranking.settings.neg_sample_size_eval, ranking.entities
    )
    check_gpus(compute)
    if (workers := 1 if mixture else compute.num_proc) > 1:
        needed = workers * cost.PROCESS_BYTES
        require_memory(needed, "the workers", "lower --num_proc", shared_bytes())
        warn_if_oversubscribed(compute)
    names, triples = [] if train is None else [*BASELINES], ranking.triples
    job = _RankJob(
        mixture or (model.settings, model.tables),
        replace(ranking, triples=NO_TRIPLES, known=[], compute=compute),
        [*map(SharedArray.copy_of, [triples, *ranking.known])],
        None if train is None else SharedArray.copy_of(train),
        SharedArray.zeros((1 + len(names), len(SIDES), len(triples)), np.int64),
    )
    finished: list[Any] = []
    run_job(job, workers, compute.hang_timeout, finished.append)
    ranks, *others = job.ranks.array
    return Ranked(finished[0].seconds, triples, ranks, dict(zip(names, others, strict=True)))


def rank_reranked(scorer: Scorer, ranking: Ranking, threads: int = 0) -> Ids:
    """In this process, on so many threads or on all cores."""
    compute = replace(ranking.compute, num_thread=threads or allowed_cores())
    with threadpool_limits(1, "blas"), Period() as period:
        return Evaluator(replace(ranking, compute=compute), None, period.is_cancelled).ranks(scorer)


def rank_against(
    model: StoredModel,
    triples: Triples,
    negatives: Mapping[Side, Negatives],
    asked: Mask,
    compute: ComputeSettings,
) -> np.ndarray:
    """(2, n), as OGB ranks: no negative is filtered, and one that ties counts as a half."""
    model.settings.require_function()
    model.verify()
    check_gpus(compute)
    scorer, ranks = ranking_scorer(model.settings, model.arrays, compute), np.zeros(asked.shape)
    threads = Threads(1 if scorer.has_threads else compute.num_proc * compute.num_thread)

    def rank(thread: int) -> None:
        for turn, side in ((k, side) for k, side in enumerate(SIDES) if side in negatives):
            (bounds, ids), (anchors, relations) = negatives[side], queries_of(triples, side)
            for i in np.flatnonzero(asked[turn] & (np.diff(bounds) > 0))[thread :: threads.count]:
                if period.is_cancelled():
                    return
                listed = np.append(triples[i, ANSWER_COLUMN[side]], ids[bounds[i] : bounds[i + 1]])
                candidates, places = np.unique(listed.astype(np.int64), return_inverse=True)
                prepared = scorer.prepare(side, anchors[i : i + 1], relations[i : i + 1])
                own = (scores := finite(prepared.scores(candidates))[0, places])[0]
                ranks[turn, i] = 1 + (np.sum(scores[1:] > own) + np.sum(scores[1:] >= own)) / 2

    with threadpool_limits(1, "blas"), Period() as period:
        threads.map(rank, threads.numbers)
    return ranks


def is_sampled(settings: EvalSettings, entities: int) -> bool:
    return 0 < settings.neg_sample_size_eval < entities


def ranking_scorer(
    model: ModelSettings, arrays: Mapping[str, Any], compute: ComputeSettings, checks: bool = True
) -> Scorer:
    """Of the workers that share the arrays, one is enough to say that it `checks` them."""
    for name, table in arrays.items() if checks else ():
        rows = table.rows if isinstance(table, PartialTable) else table
        if isinstance(rows, np.ndarray):  # one on disk shows it in the scores, with no more reading
            require(all_finite(rows), f"the model's {name} hold values that are not finite")
    return scorer_of(model, arrays, compute.for_score(model.score))


@dataclass(frozen=True)
class _RankJob:
    scorer: Scorer | tuple[ModelSettings, Mapping[str, SharedArray]]  # or what to make one of
    ranking: Ranking  # but for its triples,
    triples: Sequence[SharedArray]  # which are these: those to rank, and then the known ones
    train: SharedArray | None
    ranks: SharedArray  # that it writes: the model's, and each baseline's

    def run(self, group: Group, report: Report) -> None:
        (triples, *known), compute = (each.array for each in self.triples), self.ranking.compute
        evaluator = Evaluator(replace(self.ranking, triples=triples, known=known), group)
        # Fused ranking has no use for PyTorch, which is slow to import.
        threads = nullcontext() if compute.fused else torch_threads(compute.num_thread)
        with threads, on_gpu(compute, "name a freer --gpu, or -1 for the CPU"):
            start, scorer = perf_counter(), self.scorer
            if isinstance(scorer, tuple):
                arrays = {name: each.array for name, each in scorer[1].items()}
                scorer = ranking_scorer(scorer[0], arrays, compute, group.rank == 0)
            ranks = [evaluator.ranks(scorer)]
            seconds = perf_counter() - start
        if self.train:
            baselines = baseline_scorers(self.train.array, scorer.entities, scorer.relations)
            ranks += map(evaluator.ranks, baselines.values())
        if group.rank == 0:
            self.ranks.array[...] = ranks
            report(Finished(group.rank, seconds))


def warn_if_unsampled(flag: str, size: int, entities: int) -> None:
    if size >= entities:
        log.warning(f"--{flag} has no effect: all {entities:,} are ranked")


def note_loss(mrr: float, theirs: Mapping[str, float], split: str) -> None:
    if theirs and theirs[name := max(theirs, key=theirs.__getitem__)] > mrr:
        log.warning(
            f"the model loses to {BASELINES[name]}, which is not trained at all: its {split} MRR "
            f"is {mrr:.3f}, against {theirs[name]:.3f}. Do not rely on its predictions yet. Check "
            "the data with `kgtrain stats`, train for longer, or run `kgtrain tune`.",
            extra={"is_urgent": True},
        )


def warn_if_oversubscribed(compute: ComputeSettings) -> None:
    if compute.num_proc > (cores := allowed_cores()) and not compute.gpus:
        log.warning(
            f"{compute.num_proc} workers share {cores} core{'s' * (cores > 1)}, which is no faster "
            f"than --num_proc {cores}, and takes more memory"
        )


def check_gpus(compute: ComputeSettings) -> int:
    """That they are there. Returns the bytes of the smallest, or 0 on the CPU."""
    if not compute.gpus:
        return 0
    from kgtrain.kernels.cuda.devices import memory_of

    return memory_of(compute.gpus)


def on_gpu(compute: ComputeSettings, remedy: str) -> AbstractContextManager[None]:
    """In here, a GPU's lack of memory is an error with this remedy."""
    if not compute.gpus:
        return nullcontext()
    from kgtrain.kernels.cuda.devices import out_of_memory

    if not compute.mix_cpu_gpu:
        more = "add hosts" if is_rank() else "keep the tables off it with --mix_cpu_gpu"
        remedy += f", or {more}"
    return out_of_memory(remedy)
