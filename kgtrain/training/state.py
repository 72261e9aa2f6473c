"""What the workers of one training hold between them: its edges, and its heads' parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from kgtrain.config.buffer import BufferLayout
from kgtrain.config.cost import TRIPLES_A_SAMPLE, table_specs
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import NO_TRIPLES, Floats, Ids, SharedArray
from kgtrain.core.scorer import PartialTable, Scorer
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.graph import SPLITS, Graph, degrees_of
from kgtrain.distributed.group import Group
from kgtrain.heads.base import Arrays, Inputs, Shapes, Worker
from kgtrain.heads.steps import JointSteps, Probe, Steps
from kgtrain.inference.evaluator import (
    TRIPLES_PER_BLOCK,
    Evaluator,
    IsCancelled,
    Ranking,
    ShardedEvaluator,
)
from kgtrain.inference.mixtures import HAS_ROW, MIX, fit_mix
from kgtrain.inference.model import mixture_shapes
from kgtrain.inference.ranking import ranking_scorer
from kgtrain.inference.scope import Scope, protocol_of
from kgtrain.storage.buckets import Buckets
from kgtrain.storage.disk import DiskTables
from kgtrain.storage.sharded_tables import ShardedTables
from kgtrain.storage.tables import IsFrozen, SharedTables, Specs, Tables
from kgtrain.training.graph_shard import GraphShard
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.warm_start import Growth


@dataclass(frozen=True)
class RankedSplit:
    """A split to rank, or the `most` of it, and the splits whose triples do not compete."""

    split: str
    known: Sequence[str]
    settings: EvalSettings
    compute: ComputeSettings
    most: int

    @classmethod
    def of(cls, settings: Settings, split: str, is_final: bool = False) -> Self:
        """As a run ranks the split. A final validation is ranked as the test is."""
        validation, ranking = settings.validation, settings.eval
        # Samples do not follow the run's seed, so that the figures of runs can be compared.
        compute = replace(settings.compute, seed=ComputeSettings().seed)
        if split == "test":
            return cls(split, SPLITS, ranking, compute, 0)
        if (count := validation.neg_sample_size_valid) and not is_final:
            ranking = replace(ranking, neg_sample_size_eval=count, batch_size_eval=TRIPLES_A_SAMPLE)
        # What is chosen on validation scores must owe nothing to the test split, not even a filter.
        known = ("train", "valid") if validation.decides and not is_final else SPLITS
        return cls(split, known, ranking, compute, validation.valid_size)

    def of_graph(self, graph: Graph | SharedGraph | None, entities: int, scope: Scope) -> Ranking:
        """Among ranks, only the first has a graph."""
        triples, splits = (graph.to_rank(self.split), graph.splits) if graph else (NO_TRIPLES, {})
        known = [splits[name] for name in self.known if name in splits]
        return Ranking(entities, triples, known, self.settings, self.compute, scope, self.most)

    def whole(self, graph: Graph, settings: Settings) -> Evaluator:
        """For this process alone."""
        scope = Scope.of(graph, settings.eval, Domains.for_run(graph, settings))
        return Evaluator(self.of_graph(graph, len(graph.entities), scope))

    def protocol(self, graph: Graph) -> dict[str, Any]:
        scope, is_held_out = Scope.of(graph, self.settings, None), self.split in graph.held_out
        triples = scope.within(graph.to_rank(self.split))
        found = protocol_of(self.settings, graph, scope, triples, self.most, is_held_out)
        lacks_test = "test" in graph.splits and "test" not in self.known
        return found | ({"test_unfiltered": True} if lacks_test else {})


def array_shapes(settings: Settings, entities: int, relations: int, inputs: Inputs) -> list[Shapes]:
    """Of the heads' arrays that no store holds, and of their state."""
    values, states = mixture_shapes(settings.model, entities), Shapes()
    for head in settings.heads:
        values |= (own := head.arrays(settings, entities, relations, inputs))
        states |= head.states(settings, own)
    return [values, states]


class TrainingState:
    """In one host's memory, where every worker sees it all. The rows of `frozen` stay as set.

    `values`, `states` and `initialise` are for the process that has the run folder.
    """

    def __init__(
        self,
        settings: Settings,
        graph: SharedGraph | GraphShard,
        inputs: Inputs,
        frozen: Growth | None,
    ) -> None:
        self.settings, self.graph, self._inputs = settings, graph, inputs
        self.sizes = graph.entities, graph.relations
        self.is_refit = settings.validation.refit and not settings.validation.valid
        is_frozen = partial(frozen.knows, relations=graph.relations) if frozen else None
        self.tables = self._allocate(table_specs(settings, *self.sizes), is_frozen)
        self._values, self._states = (
            {name: SharedArray.zeros(shape, np.float32) for name, shape in shapes.items()}
            for shapes in array_shapes(settings, *self.sizes, inputs)
        )

    def _allocate(self, specs: Specs, is_frozen: IsFrozen | None) -> Tables:
        settings = self.settings
        return SharedTables(specs, settings.train.row_wise, settings.compute.seed, is_frozen)

    @property
    def arrays(self) -> dict[str, Floats]:
        return {name: each.array for name, each in self._values.items()}

    @property
    def values(self) -> dict[str, Any]:
        return {**self.tables.values, **self.arrays}

    @property
    def states(self) -> dict[str, Any]:
        return {**self.tables.states, **{name: each.array for name, each in self._states.items()}}

    def initialise(self) -> None:
        self.tables.randomise()
        for head in self.settings.heads:
            head.initialise(self.settings, self.values)
        if HAS_ROW in self.arrays:
            is_trained = degrees_of(self.graph.train, self.graph.entities) > 0
            self.arrays[HAS_ROW][:, 0] = is_trained | (not self.settings.model.is_inductive)

    def _worker(self, group: Group, timers: Timers, partition: int | None) -> Worker:
        graph, own = self.graph, (self.tables, self._values, self._states, self._inputs)
        edges = graph.entities, graph.partition(partition), graph.train, graph.domains
        return Worker(self.settings, *own, *edges, group, timers, writes=group.rank == 0)

    def synchronise(self, with_states: bool) -> None:
        """Give every worker the arrays, which only the first has read from a checkpoint."""

    def steps(self, group: Group, timers: Timers) -> Steps:
        worker, mix = self._worker(group, timers, group.rank), partial(self._mix, group)
        first, *others = heads = {head.name: head.steps(worker) for head in self.settings.heads}
        return JointSteps(self.settings, heads, mix) if others else heads[first]

    def probes(self) -> list[Probe]:
        """Of the heads that have one, on all the edges."""
        worker = self._worker(Group(), Timers(), None)
        return [probe for head in self.settings.heads if (probe := head.probe(worker))]

    def evaluator(
        self, split: RankedSplit, group: Group, is_cancelled: IsCancelled = bool
    ) -> Evaluator:
        graph = self.graph
        assert isinstance(graph, SharedGraph)
        return Evaluator(split.of_graph(graph, graph.entities, graph.scope), group, is_cancelled)

    def ranks(self, evaluator: Evaluator) -> Ids:
        """By the parameters as they stand. Every worker of its group calls it."""
        model, checks = self.settings.model, evaluator.group.rank == 0
        return evaluator.ranks(ranking_scorer(model, self.values, self.settings.compute, checks))

    def _mix(self, group: Group) -> None:
        """Fit the weights of two heads. A refit has no validation, and keeps the first model's."""
        group.barrier()
        if group.rank == 0 and not self.is_refit:

            def scorers(entities: Ids) -> list[Scorer]:
                model, values = self.settings.model, self._values_of(entities)
                return [head.scorer(model, values, None) for head in model.heads]

            splits = {"train": self.graph.train, "valid": self.graph.to_rank("valid")}
            has_row, beat = self.arrays[HAS_ROW][:, 0] > 0, group.heartbeat.beat
            self.arrays[MIX][0] = fit_mix(scorers, has_row, splits, self.graph.scope, beat)

    def _values_of(self, entities: Ids) -> Arrays:
        return self.values


class DiskState(TrainingState):
    """With the entity table and the edges in nameless files, in `folder`."""

    def __init__(
        self,
        settings: Settings,
        graph: SharedGraph,
        inputs: Inputs,
        frozen: Growth | None,
        folder: Path,
    ) -> None:
        self._layout = BufferLayout.of(graph.entities, settings.memory.buffer_rows)
        self._folder = folder
        super().__init__(settings, graph, inputs, frozen)
        self._buckets = Buckets(self._layout, graph.partition(None), settings.compute.seed, folder)

    def _allocate(self, specs: Specs, is_frozen: IsFrozen | None) -> Tables:
        own = self.settings.train.row_wise, self.settings.compute.seed, is_frozen
        return DiskTables(specs, *own, self._layout, self._folder)

    def _worker(self, group: Group, timers: Timers, partition: int | None) -> Worker:
        return replace(super()._worker(group, timers, partition), buckets=self._buckets)


class ShardedState(TrainingState):
    """One rank's. Every rank makes it at the same point, and has its own copy of the arrays."""

    graph: GraphShard
    tables: ShardedTables

    def _allocate(self, specs: Specs, is_frozen: IsFrozen | None) -> Tables:
        settings, graph = self.settings, self.graph
        rows = max(2 * TRIPLES_PER_BLOCK, *(h.rows_pulled(settings, specs) for h in settings.heads))
        placements = {name: graph.placement(name, spec.rows) for name, spec in specs.items()}
        own = settings.train.row_wise, settings.compute.seed, is_frozen
        return ShardedTables(specs, *own, placements, rows, graph.group)

    def _worker(self, group: Group, timers: Timers, partition: int | None) -> Worker:
        own = super()._worker(group, timers, partition)
        return replace(own, writes=True, locality=self.graph.locality)  # its arrays are its own

    def synchronise(self, with_states: bool) -> None:
        for each in [*self._values.values(), *(self._states.values() if with_states else ())]:
            self.graph.group.broadcast(each.array)

    def evaluator(
        self, split: RankedSplit, group: Group, is_cancelled: IsCancelled = bool
    ) -> Evaluator:
        """No rank can rank alone, whatever the `group`."""
        graph = self.graph
        ranking = split.of_graph(graph.whole, graph.entities, graph.scope)
        return ShardedEvaluator(ranking, graph.group, is_cancelled, self.tables)

    def ranks(self, evaluator: Any) -> Ids:
        arrays = evaluator.arrays() | self.arrays
        return evaluator.ranks(ranking_scorer(self.settings.model, arrays, self.settings.compute))

    def _mix(self, group: Group) -> None:
        super()._mix(group)
        group.barrier()  # at which the other ranks serve their rows
        group.broadcast(self.arrays[MIX])

    def _values_of(self, entities: Ids) -> Arrays:
        found: dict[str, Any] = {n: t[:] for n, t in self.tables.values.items() if n != ENTITIES}
        if table := self.tables.values.get(ENTITIES):
            found[ENTITIES] = PartialTable(table[entities], len(table), entities.searchsorted)
        return found | self.arrays
