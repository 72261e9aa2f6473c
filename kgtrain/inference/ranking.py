"""Ranking by a saved model, on as many workers as are asked for."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from kgtrain.config import cost
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import SIDES, Ids, SharedArray, Triples
from kgtrain.core.machine import require_memory, shared_bytes
from kgtrain.core.numerics import torch_threads
from kgtrain.distributed.events import Evaluated, Event, Report
from kgtrain.distributed.group import Group
from kgtrain.distributed.supervisor import run_job
from kgtrain.inference.baselines import BASELINES, baseline_rankers
from kgtrain.inference.evaluator import (
    WHOLE,
    Evaluator,
    chosen,
    count_entities,
)
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model import StoredModel
from kgtrain.inference.scope import Scope
from kgtrain.training.jobs import _on_gpu
from kgtrain.training.preflight import (
    check_gpus,
    check_sample,
    check_score,
    note_cores,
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


@dataclass(frozen=True)
class RankJob:
    """It writes `ranks`: (2, n) of the model and, given `train`, of each baseline."""

    spec: ScoreSpec
    tables: Mapping[str, SharedArray]
    split: str
    triples: SharedArray
    known: Sequence[SharedArray]
    settings: EvalSettings
    compute: ComputeSettings
    scope: Scope
    train: SharedArray | None
    ranks: SharedArray

    def run(self, group: Group, report: Report) -> None:
        tables = {name: table.array for name, table in self.tables.items()}
        known = [triples.array for triples in self.known]
        # Fused ranking has no use for PyTorch, which is slow to import.
        threads = nullcontext() if self.compute.fused else torch_threads(self.compute.num_thread)
        with threads, _on_gpu(self.compute, "name a freer --gpu, or -1 for the CPU"):
            evaluator = Evaluator(
                self.spec,
                tables,
                self.triples.array,
                known,
                self.settings,
                self.compute,
                group,
                scope=self.scope,
            )
            start = perf_counter()
            ranks = [evaluator.ranks()]
            result = Evaluated(self.split, 0, perf_counter() - start, metrics_of(ranks[0]))
        if self.train:
            rankers = baseline_rankers(self.train.array, count_entities(tables))
            ranks += map(evaluator.ranks, rankers.values())
        if group.rank == 0:
            self.ranks.array[...] = ranks
            report(result)
