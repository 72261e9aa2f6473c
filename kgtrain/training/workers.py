"""The workers of a run, as the process that has its folder directs them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Ids
from kgtrain.data.graph import Graph
from kgtrain.distributed.events import Event, Progress, Report, from_json
from kgtrain.distributed.group import Group, broadcast_object, gather_lines
from kgtrain.distributed.supervisor import leading, run_job
from kgtrain.heads.link.recipe import WEIGHTS, Search
from kgtrain.heads.text.corpus import Corpus
from kgtrain.training.growth import Growth
from kgtrain.training.jobs import TrainJob, TrialJob
from kgtrain.training.schedule import Stop, TrainerState
from kgtrain.training.sharded_holdings import ShardedHoldings
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.state import Holdings, SharedHoldings

_LEAST_TRIAL_ROUNDS = 300  # a round is one update, however many ranks share it


class ShardedTeam:
    """The first rank's side. It trains too, in this process."""

    def __init__(self, group: Group) -> None:
        self._group, self.size = group, group.size

    def hold(
        self, graph: Graph, settings: Settings, frozen: Growth | None, corpus: Corpus | None
    ) -> Holdings:
        broadcast_object(self._group, ["hold", settings.flat(), frozen and asdict(frozen)])
        return _held(settings, graph, frozen, corpus, self._group)

    def train(self, job: TrainJob, report: Report) -> None:
        def for_all(event: Event) -> None:  # ranks move in step
            if isinstance(event, Progress):
                for rank in range(self.size):
                    report(replace(event, worker=rank))
            else:
                report(event)

        broadcast_object(self._group, ["train", asdict(job.start), job.deadline])
        job.run(_Crew(self._group, lambda: broadcast_object(self._group), [], report), for_all)

    def search(self, search: Search, graph: Graph, deadline: float, report: Report) -> None:
        def train(settings: Settings, _: Group, report: Report) -> None:
            steps = max(settings.train.steps, _LEAST_TRIAL_ROUNDS * self.size)
            settings = settings.changed(steps=steps, eval_interval=steps)
            self.train(
                TrainJob.from_noise(settings, self.hold(graph, settings, None, None)), report
            )

        TrialJob(search, train, deadline).run(Group(), report)

    def dismiss(self) -> None:
        broadcast_object(self._group)


class Follower:
    """Any other rank."""

    _holdings: Any

    def run(self, group: Group, _: Report | None = None) -> None:
        """Obey until the first rank has no more to say."""
        while order := broadcast_object(group):
            match order:
                case ["hold", values, frozen]:
                    vars(self).clear()  # the last tables go before the next ones come
                    self._settings = Settings.pick(values)
                    frozen = frozen and Growth(**frozen)
                    self._holdings = _held(self._settings, None, frozen, None, group)
                case ["train", start, deadline]:
                    self._train(group, TrainerState(**start), deadline)
                case _:
                    self._holdings.obey(order)

    def _train(self, group: Group, start: TrainerState, deadline: float) -> None:
        unsent: list[str] = []

        def report(event: Event) -> None:
            if not isinstance(event, Progress):
                unsent.append(event.to_json())

        job = TrainJob(self._settings, self._holdings, start, deadline, Stop())
        job.run(_Crew(group, lambda: self.run(group), unsent, report), report)


def _held(
    settings: Settings,
    graph: Graph | None,
    frozen: Growth | None,
    corpus: Corpus | None,
    group: Group,
) -> Holdings:
    if not settings.retrieves:
        return ShardedHoldings(settings, graph, frozen, group)
    from kgtrain.training.text_holdings import TextHoldings

    return TextHoldings.copied(settings, graph, corpus, group)


class _Crew(Group):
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


class Team(Protocol):
    size: int

    def hold(
        self, graph: Graph, settings: Settings, frozen: Growth | None, corpus: Corpus | None
    ) -> Holdings:
        """Share the edges out, and make tables of zeros."""

    def train(self, job: TrainJob, report: Report) -> None: ...

    def search(self, search: Search, graph: Graph, deadline: float, report: Report) -> None: ...


class SharedTeam:
    """Processes of this host, started anew for each job."""

    def __init__(self, size: int, hang_timeout: float) -> None:
        self.size, self._hang_timeout = size, hang_timeout

    def hold(
        self, graph: Graph, settings: Settings, frozen: Growth | None, corpus: Corpus | None
    ) -> Holdings:
        shared = SharedGraph.partitioned(graph, settings, self.size)
        if not corpus:
            return SharedHoldings(settings, shared, frozen)
        from kgtrain.training.text_holdings import TextHoldings

        return TextHoldings(settings, shared, corpus)

    def train(self, job: TrainJob, report: Report) -> None:
        run_job(job, self.size, self._hang_timeout, report)

    def search(self, search: Search, graph: Graph, deadline: float, report: Report) -> None:
        job = TrialJob(search, partial(_train_alone, SharedGraph.of(graph, search.trial)), deadline)
        run_job(job, min(self.size, len(WEIGHTS)), self._hang_timeout, report)


def _train_alone(graph: SharedGraph, settings: Settings, alone: Group, report: Report) -> None:
    TrainJob.from_noise(settings, SharedHoldings(settings, graph, None)).run(alone, report)


@contextmanager
def assembled(settings: Settings, size: int, ranks: Group | None) -> Iterator[Team]:
    """`ranks` are those of a launcher, who follow this one already. Without them, start some."""
    if size == 1 or not settings.shards.sharded:
        yield SharedTeam(size, settings.compute.hang_timeout)
    elif ranks:
        yield ShardedTeam(ranks)
    else:
        with leading(Follower(), size, settings.compute.hang_timeout) as group:
            yield (team := ShardedTeam(group))
            team.dismiss()
