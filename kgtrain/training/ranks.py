"""The ranks of a sharded run. The first has the graph and the run folder, and gives the orders."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kgtrain.arrays import Ids
from kgtrain.data.graph import Graph
from kgtrain.distributed.group import Group
from kgtrain.distributed.messages import collected, told
from kgtrain.recipes.search import Search
from kgtrain.settings import Settings
from kgtrain.text.corpus import Corpus
from kgtrain.training.events import Event, Progress, Report, from_json
from kgtrain.training.growth import Growth
from kgtrain.training.holdings import Holdings
from kgtrain.training.jobs import TrainJob
from kgtrain.training.position import Position
from kgtrain.training.sharded_holdings import ShardedHoldings
from kgtrain.training.stopping import Stop
from kgtrain.training.trials import TrialJob

_LEAST_TRIAL_ROUNDS = 300  # a round is one update, however many ranks share it


class ShardedTeam:
    """The first rank's side. It trains too, in this process."""

    def __init__(self, group: Group) -> None:
        self._group, self.size = group, group.size

    def hold(
        self, graph: Graph, settings: Settings, frozen: Growth | None, corpus: Corpus | None
    ) -> Holdings:
        told(self._group, ["hold", settings.flat(), frozen and asdict(frozen)])
        return _held(settings, graph, frozen, corpus, self._group)

    def train(self, job: TrainJob, report: Report) -> None:
        def for_all(event: Event) -> None:  # ranks move in step
            if isinstance(event, Progress):
                for rank in range(self.size):
                    report(replace(event, worker=rank))
            else:
                report(event)

        told(self._group, ["train", asdict(job.start), job.deadline])
        job.run(_Crew(self._group, lambda: told(self._group), [], report), for_all)

    def search(self, search: Search, graph: Graph, deadline: float, report: Report) -> None:
        def train(settings: Settings, _: Group, report: Report) -> None:
            steps = max(settings.train.steps, _LEAST_TRIAL_ROUNDS * self.size)
            settings = settings.changed(steps=steps, eval_interval=steps)
            self.train(
                TrainJob.from_noise(settings, self.hold(graph, settings, None, None)), report
            )

        TrialJob(search, train, deadline).run(Group(), report)

    def dismiss(self) -> None:
        told(self._group)


class Follower:
    """Any other rank."""

    _holdings: Any

    def run(self, group: Group, _: Report | None = None) -> None:
        """Obey until the first rank has no more to say."""
        while order := told(group):
            match order:
                case ["hold", values, frozen]:
                    vars(self).clear()  # the last tables go before the next ones come
                    self._settings = Settings.pick(values)
                    frozen = frozen and Growth(**frozen)
                    self._holdings = _held(self._settings, None, frozen, None, group)
                case ["train", start, deadline]:
                    self._train(group, Position(**start), deadline)
                case _:
                    self._holdings.obey(order)

    def _train(self, group: Group, start: Position, deadline: float) -> None:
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
        super().__init__(group.pulse)
        self.rank, self.size = group.rank, group.size
        self._group, self._meet, self._unsent, self._report = group, meet, unsent, report

    def barrier(self) -> None:
        self._meet()
        lines = collected(self._group, self._unsent)
        self._unsent.clear()
        for line in lines:
            self._report(from_json(line))

    def start_sum(self, values: Ids) -> Callable[[], None]:
        return self._group.start_sum(values)

    def broadcast(self, values: np.ndarray) -> None:
        self._group.broadcast(values)

    def exchange(self, outgoing: np.ndarray, sent: Ids, incoming: np.ndarray, due: Ids) -> None:
        self._group.exchange(outgoing, sent, incoming, due)
