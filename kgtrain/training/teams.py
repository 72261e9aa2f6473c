"""The workers of a run, as the process that has its folder directs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from kgtrain.data.graph import Graph
from kgtrain.distributed.group import Group
from kgtrain.recipes.search import WEIGHTS, Search
from kgtrain.settings import Settings
from kgtrain.text.corpus import Corpus
from kgtrain.training.events import Report
from kgtrain.training.growth import Growth
from kgtrain.training.holdings import Holdings, SharedHoldings
from kgtrain.training.jobs import TrainJob
from kgtrain.training.ranks import Follower, ShardedTeam
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.supervisor import leading, run_job
from kgtrain.training.trials import TrialJob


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
