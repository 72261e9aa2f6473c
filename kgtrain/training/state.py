"""What the workers of one training hold between them: its edges and its tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec, TableSpec
from kgtrain.core.arrays import Floats, Sliced
from kgtrain.core.timers import Timers
from kgtrain.data.edges import ArrayEdgeSampler, EdgeSampler
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.distributed.group import Group
from kgtrain.heads.link.probe import LinkProbe
from kgtrain.heads.link.steps import Stepping
from kgtrain.heads.probes import Probe
from kgtrain.heads.steps import Steps
from kgtrain.inference.evaluator import Evaluator
from kgtrain.inference.scope import Scope, protocol_of
from kgtrain.storage.tables import EmbeddingTable, randomise
from kgtrain.training.growth import Growth
from kgtrain.training.shared_graph import SharedGraph

_TRIPLES_A_SAMPLE = 500  # that share the sampled candidates of a validation


def table_specs(settings: Settings, entities: int, relations: int) -> dict[str, TableSpec]:
    return ScoreSpec.of(settings.model).tables(entities, relations, settings.train.init_size)


@dataclass(frozen=True)
class Ranking:
    """A split to rank, or the `most` of it, and the splits whose triples do not compete."""

    split: str
    known: Sequence[str]
    settings: EvalSettings
    compute: ComputeSettings
    most: int
    is_cancelled: Callable[[], bool] = bool

    @classmethod
    def of(cls, settings: Settings, split: str, is_final: bool = False) -> Self:
        """As a run ranks the split. A final validation is ranked as the test is."""
        validation, ranking = settings.validation, settings.eval
        # Samples do not follow the run's seed, so that the figures of runs can be compared.
        compute = replace(settings.compute, seed=ComputeSettings().seed)
        if split == "test":
            return cls(split, SPLITS, ranking, compute, 0)
        if (count := validation.neg_sample_size_valid) and not is_final:
            ranking = replace(
                ranking, neg_sample_size_eval=count, batch_size_eval=_TRIPLES_A_SAMPLE
            )
        # What is chosen on validation scores must owe nothing to the test split, not even a filter.
        known = ("train", "valid") if validation.decides and not is_final else SPLITS
        return cls(split, known, ranking, compute, validation.valid_size)

    def protocol(self, graph: Graph) -> dict[str, Any]:
        scope = Scope.of(graph, self.settings, None)
        triples = scope.within(graph.to_rank(self.split))
        found = protocol_of(self.settings, graph, scope, triples, self.most)
        lacks_test = "test" in graph.splits and "test" not in self.known
        return found | ({"test_unfiltered": True} if lacks_test else {})


class Holdings(Protocol):
    """The first four are for the process that has the run folder, and the rest for each worker."""

    entities: int
    relations: int

    @property
    def values(self) -> Mapping[str, Sliced]: ...

    @property
    def states(self) -> Mapping[str, Sliced]: ...

    def randomise(self) -> None: ...

    def edited(self) -> AbstractContextManager[Mapping[str, Floats]]:
        """The values as plain arrays, to change in any order."""

    def steps(self, group: Group, timers: Timers) -> Steps: ...

    def evaluator(self, ranking: Ranking, group: Group) -> Evaluator: ...


class SharedHoldings:
    """In one host's memory, where every worker sees it all. The rows of `frozen` stay as set."""

    def __init__(self, settings: Settings, graph: SharedGraph, frozen: Growth | None) -> None:
        self._settings, self._graph = settings, graph
        self.entities, self.relations = graph.entities, graph.relations
        self._specs = table_specs(settings, graph.entities, graph.relations)
        self._tables = {}
        for name, spec in self._specs.items():
            table = EmbeddingTable.zeros(spec, settings.train.row_wise)
            if frozen:
                table = frozen.frozen(name, table, graph.relations)
            self._tables[name] = table

    @property
    def values(self) -> dict[str, Floats]:
        return {name: table.values.array for name, table in self._tables.items()}

    @property
    def states(self) -> dict[str, Floats]:
        return {name: table.state.array for name, table in self._tables.items()}

    def randomise(self) -> None:
        for number, (name, spec) in enumerate(self._specs.items()):
            randomise(self.values[name], spec, self._settings.compute.seed, number)

    @contextmanager
    def edited(self) -> Iterator[Mapping[str, Floats]]:
        yield self.values

    def steps(self, group: Group, timers: Timers) -> Steps:
        graph = self._graph
        parts = graph.partition(group.rank), graph.domains, graph.targets
        stepping = Stepping(self._settings, self._specs, *parts, group, timers)
        return stepping.on_tables(self._tables)

    def probes(self) -> Iterator[Probe]:
        """One for each head, on all the edges."""
        if self._tables:
            graph = self._graph
            yield LinkProbe(self._settings, self._tables, self._edges, graph.domains, graph.targets)

    @property
    def _edges(self) -> EdgeSampler:
        weights = self._graph.weights
        return ArrayEdgeSampler(self._graph.splits["train"], weights.array if weights else None)

    @property
    def triples(self) -> int:
        return self._graph.bounds[-1]

    def evaluator(self, ranking: Ranking, group: Group) -> Evaluator:
        splits = self._graph.splits
        return Evaluator(
            ScoreSpec.of(self._settings.model),
            self.values,
            self._graph.to_rank[ranking.split].array,
            [splits[name] for name in ranking.known if name in splits],
            ranking.settings,
            ranking.compute,
            group,
            ranking.most,
            ranking.is_cancelled,
            self._graph.scope,
        )
