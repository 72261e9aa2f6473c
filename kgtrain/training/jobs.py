"""What a worker does: train and test, or only rank."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

from kgtrain.distributed.group import Group
from kgtrain.distributed.shared import SharedArray
from kgtrain.evaluation.evaluator import Evaluator
from kgtrain.heads.choice import make_head, uses_bfloat16
from kgtrain.heads.link import gradient_blocks
from kgtrain.model.folder import map_array
from kgtrain.sampling.batches import Sampler
from kgtrain.sampling.edges import edge_sampler
from kgtrain.scoring.spec import ENTITIES, PROJECTIONS, ScoreSpec, TableSpec
from kgtrain.settings import ComputeSettings, EvalSettings, Settings
from kgtrain.store.stores import AsyncStore, LocalStore
from kgtrain.store.tables import Table
from kgtrain.timers import Timers
from kgtrain.training.events import Evaluated, Finished, Report, Started, Trained
from kgtrain.training.loop import Meter, Task, run_loop, steps_of


@dataclass(frozen=True)
class TrainJob:
    settings: Settings
    specs: Mapping[str, TableSpec]
    tables: Mapping[str, Table]
    splits: Mapping[str, SharedArray]
    weights: SharedArray | None
    owners: SharedArray  # the worker of each training triple

    def run(self, group: Group, report: Report) -> None:
        with _torch_threads(self.settings.compute.num_thread):
            rounds = self._train(group, report)
            if self.settings.train.test:
                _evaluate(self._evaluator("test", group), "test", rounds, group, report)

    def _train(self, group: Group, report: Report) -> int:
        settings, train, timers = self.settings, self.settings.train, Timers()
        sampler, head = self._sampler(group), make_head(settings, timers)
        blocks = gradient_blocks(self.specs, settings.batch)
        store = (AsyncStore if train.async_update else LocalStore)(self.tables, blocks, train.lr)
        tasks = self._tasks(group, report)
        steps, rounds = steps_of(group, train.steps)

        group.barrier()
        if group.rank == 0:
            precision = "bfloat16" if uses_bfloat16(settings) else "float32"
            report(Started(group.size, train.steps, settings.batch.triples, precision))
        start = perf_counter()
        meter = Meter(group.rank, steps, train.log_interval, timers, report)
        with _denormals_flushed():
            run_loop(sampler, store, head, steps, rounds, tasks, meter, timers)
        report(Finished(group.rank, perf_counter() - start))
        group.barrier()
        if group.rank == 0:
            report(Trained(perf_counter() - start))
        return rounds

    def _sampler(self, group: Group) -> Sampler:
        mine, entities = self.owners.array == group.rank, self.specs[ENTITIES].rows
        weights = None if self.weights is None else self.weights.array[mine]
        edges = edge_sampler(self.splits["train"].array[mine], weights, entities)
        batch, seed = self.settings.batch, self.settings.compute.seed
        return Sampler(edges, entities, batch, seed, group.rank, PROJECTIONS in self.specs)

    def _tasks(self, group: Group, report: Report) -> list[Task]:
        train, tasks = self.settings.train, []
        if train.force_sync_interval > 0:
            tasks.append(Task(train.force_sync_interval, lambda _: group.barrier()))
        if train.valid:
            evaluator = self._evaluator("valid", group)

            def validate(step: int) -> None:
                group.barrier()  # the tables must stand still
                _evaluate(evaluator, "valid", step, group, report)

            tasks.append(Task(train.eval_interval, validate))
        return tasks

    def _evaluator(self, split: str, group: Group) -> Evaluator:
        return Evaluator(
            ScoreSpec.of(self.settings.model),
            {name: table.values.array for name, table in self.tables.items()},
            self.splits[split].array,
            [triples.array for triples in self.splits.values()],
            self.settings.eval,
            self.settings.compute,
            group,
        )


@dataclass(frozen=True)
class RankJob:
    spec: ScoreSpec
    table_files: Mapping[str, Path]  # each worker maps them
    split: str
    triples: SharedArray
    known: Sequence[SharedArray]
    settings: EvalSettings
    compute: ComputeSettings

    def run(self, group: Group, report: Report) -> None:
        tables = {name: map_array(path) for name, path in self.table_files.items()}
        known = [triples.array for triples in self.known]
        # Fused ranking has no use for PyTorch, which is slow to import.
        with nullcontext() if self.compute.fused else _torch_threads(self.compute.num_thread):
            evaluator = Evaluator(
                self.spec, tables, self.triples.array, known, self.settings, self.compute, group
            )
            _evaluate(evaluator, self.split, 0, group, report)


def _evaluate(evaluator: Evaluator, split: str, step: int, group: Group, report: Report) -> None:
    start = perf_counter()
    metrics = evaluator.metrics()
    if group.rank == 0:
        report(Evaluated(split, step, perf_counter() - start, metrics))


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Softmax weights often fall among the denormals, which some CPUs take 100 cycles over."""
    import torch

    before = bool(np.finfo(np.float32).smallest_subnormal * np.float32(2) == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)
