"""The workers of a run, as the process that has its folder directs them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.options import ModelSettings
from kgtrain.config.recipes import WEIGHTS, Search
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Ids, SharedArray
from kgtrain.data.graph import Graph
from kgtrain.distributed.events import Event, Progress, Report, from_json
from kgtrain.distributed.group import Group, broadcast_arrays, broadcast_object, gather_lines
from kgtrain.distributed.supervisor import leading, run_job, worker_pool
from kgtrain.heads.base import Inputs
from kgtrain.training.graph_shard import GraphShard
from kgtrain.training.jobs import TrainJob, TrialJob
from kgtrain.training.schedule import TrainerState
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.state import DiskState, ShardedState, TrainingState
from kgtrain.training.warm_start import Growth

_LEAST_TRIAL_ROUNDS = 300  # a round is one update, however many ranks share it

Call = Callable[[str, Report], None]  # has every worker run that method of a job


@dataclass(frozen=True)
class SharedWorkers:
    """Processes of this host, started anew for each job."""

    size: int
    hang_timeout: float
    folder: Path  # for what does not fit in memory

    def allocate(
        self, graph: Graph, settings: Settings, inputs: Inputs, frozen: Growth | None
    ) -> TrainingState:
        """Share the edges out, and make parameters of zeros."""
        if settings.is_on_disk:
            shared = SharedGraph.on_disk(graph, settings, self.size, self.folder)
            return DiskState(settings, shared, inputs, frozen, self.folder)
        shared = SharedGraph.partitioned(graph, settings, self.size)
        return TrainingState(settings, shared, inputs, frozen)

    def running(self, job: TrainJob) -> AbstractContextManager[Call]:
        return worker_pool(job, self.size, self.hang_timeout)

    def search(
        self, search: Search, graph: Graph, inputs: Inputs, deadline: float, report: Report
    ) -> None:
        train = partial(_train_alone, SharedGraph.of(graph, search.trial), inputs)
        workers = min(self.size, len(WEIGHTS))
        run_job(TrialJob(search, train, deadline), workers, self.hang_timeout, report)


def _train_alone(
    graph: SharedGraph, inputs: Inputs, settings: Settings, alone: Group, report: Report
) -> None:
    TrainJob.from_noise(TrainingState(settings, graph, inputs, None)).fit(alone, report)


class ShardedWorkers:
    """Ranks, from the side of the first. It gives the orders, and trains too, in this process."""

    def __init__(self, group: Group) -> None:
        self._group, self.size = group, group.size

    def allocate(
        self, graph: Graph, settings: Settings, inputs: Inputs, frozen: Growth | None
    ) -> TrainingState:
        broadcast_object(self._group, ["allocate", settings.flat(), frozen and asdict(frozen)])
        return _allocated(settings, graph, inputs, frozen, self._group)

    @contextmanager
    def running(self, job: TrainJob) -> Iterator[Call]:
        def call(method: str, report: Report) -> None:
            def for_all(event: Event) -> None:  # ranks move in step
                if not isinstance(event, Progress):
                    return report(event)
                for rank in range(self.size):
                    report(replace(event, worker=rank))

            broadcast_object(self._group, ["call", method])
            getattr(job, method)(_ServingGroup(self._group, self.dismiss, [], report), for_all)

        broadcast_object(self._group, ["job", asdict(job.start), job.deadline])
        yield call

    def search(
        self, search: Search, graph: Graph, inputs: Inputs, deadline: float, report: Report
    ) -> None:
        def train(settings: Settings, _: Group, report: Report) -> None:
            steps = max(settings.train.steps, _LEAST_TRIAL_ROUNDS * self.size)
            settings = settings.changed(steps=steps, eval_interval=steps)
            job = TrainJob.from_noise(self.allocate(graph, settings, inputs, None))
            with self.running(job) as call:
                call("fit", report)

        TrialJob(search, train, deadline).run(Group(), report)

    def dismiss(self) -> None:
        broadcast_object(self._group)


class Follower:
    """Any other rank. One that kgtrain starts learns of the heads from the `model` it is sent."""

    _state: ShardedState

    def __init__(self, model: ModelSettings | None = None) -> None:
        self._model = model

    def run(self, group: Group, _: Report | None = None) -> None:
        """Obey until the first rank has no more to say."""
        while order := broadcast_object(group):
            match order:
                case ["allocate", values, frozen]:
                    for name in ("_job", "_state"):  # the last tables go before the next come
                        vars(self).pop(name, None)
                    frozen = frozen and Growth(**frozen)
                    self._state = _allocated(Settings.pick(values), None, {}, frozen, group)
                case ["job", start, deadline]:
                    self._job = TrainJob(self._state, TrainerState(**start), deadline)
                    self._unsent: list[str] = []
                case ["call", "fit" | "evaluate" as method]:
                    own = _ServingGroup(group, lambda: self.run(group), self._unsent, self._report)
                    getattr(self._job, method)(own, self._report)
                case _:
                    self._state.tables.obey(order)

    def _report(self, event: Event) -> None:
        if not isinstance(event, Progress):
            self._unsent.append(event.to_json())


def _allocated(
    settings: Settings, graph: Graph | None, inputs: Inputs, frozen: Growth | None, group: Group
) -> ShardedState:
    """Every rank calls it at the same point, and the first gives the graph and the inputs."""
    shard = GraphShard(graph, settings, group)
    copies = broadcast_arrays(group, {name: each.array for name, each in inputs.items()})
    inputs = inputs or {name: SharedArray.copy_of(array) for name, array in copies.items()}
    return ShardedState(settings, shard, inputs, frozen)


class _ServingGroup(Group):
    """The group as a job sees it. Those who wait at a barrier serve the first rank meanwhile.

    So it can read and write the tables wherever a job has them stand still. It also gets the
    others' reports there.
    """

    def __init__(
        self, group: Group, meet: Callable[[], None], unsent: list[str], report: Report
    ) -> None:
        super().__init__(group.heartbeat)
        self.rank, self.size = group.rank, group.size
        self._group, self._meet, self._unsent, self._report = group, meet, unsent, report

    def barrier(self) -> None:
        self._meet()
        lines = gather_lines(self._group, self._unsent)
        self._unsent.clear()
        for line in lines:
            self._report(from_json(line))

    def start_sum(self, values: Ids) -> Callable[[], None]:
        return self._group.start_sum(values)

    def broadcast(self, values: np.ndarray) -> None:
        self._group.broadcast(values)

    def exchange(self, outgoing: np.ndarray, sent: Ids, incoming: np.ndarray, due: Ids) -> None:
        self._group.exchange(outgoing, sent, incoming, due)

    def link_devices(self, device: Any, timeout: float, is_shared: bool = False) -> None:
        self._group.link_devices(device, timeout, is_shared)

    def sum_on_device(self, values: Any) -> None:
        self._group.sum_on_device(values)


Workers = SharedWorkers | ShardedWorkers


@contextmanager
def worker_group(
    settings: Settings, size: int, ranks: Group | None, folder: Path
) -> Iterator[Workers]:
    """`ranks` are those of a launcher, who follow this one already. Without them, start some."""
    if size == 1 or not settings.shards.sharded:
        yield SharedWorkers(size, settings.compute.hang_timeout, folder)
    elif ranks:
        yield ShardedWorkers(ranks)
    else:
        with leading(Follower(settings.model), size, settings.compute.hang_timeout) as group:
            yield (workers := ShardedWorkers(group))
            workers.dismiss()
