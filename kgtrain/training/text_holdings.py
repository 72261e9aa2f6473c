"""The holdings of a run that has a retrieval head."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Floats, SharedArray
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Timers
from kgtrain.data.edges import edge_sampler
from kgtrain.data.graph import Graph, degrees_of
from kgtrain.distributed.group import Group, broadcast_arrays
from kgtrain.heads.joint import JointSteps
from kgtrain.heads.link.steps import uses_bfloat16
from kgtrain.heads.probes import Probe
from kgtrain.heads.steps import Steps
from kgtrain.heads.text import network as text
from kgtrain.heads.text.corpus import TUNED, Corpus
from kgtrain.heads.text.loss import ContrastiveSampler
from kgtrain.heads.text.probe import TextProbe
from kgtrain.heads.text.steps import BEGUN, RetrievalSteps, TextWork
from kgtrain.inference.mixing import fit_mix
from kgtrain.storage.dense import moments_for, rows_for
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.state import SharedHoldings

Shapes = dict[str, tuple[int, ...]]


def text_shapes(
    settings: Settings, entities: int, relations: int, corpus: Corpus
) -> tuple[Shapes, Shapes]:
    """Of the head's values, and of its state."""
    values: Shapes = {**text.shapes(entities, relations, corpus.width, settings.links)}
    states = {name: moments_for(values[name]) for name in text.LEARNED} | {BEGUN: (1, 1)}
    if count := settings.text.tuned:
        rows, width = one = rows_for(corpus.weights)
        values[TUNED], states[TUNED] = (count * rows, width), (count * moments_for(one)[0], width)
    return values, states


class TextHoldings(SharedHoldings):
    """Beside any link head's tables. Unless `is_shared`, every rank has a whole copy."""

    def __init__(
        self, settings: Settings, graph: SharedGraph, corpus: Corpus, is_shared: bool = True
    ) -> None:
        super().__init__(settings, graph, None)
        self._corpus, self._is_shared = corpus, is_shared
        self._values, self._states = (
            {name: SharedArray.zeros(shape, np.float32) for name, shape in shapes.items()}
            for shapes in text_shapes(settings, graph.entities, graph.relations, corpus)
        )

    @classmethod
    def copied(
        cls, settings: Settings, graph: Graph | None, corpus: Corpus | None, group: Group
    ) -> Self:
        """Every rank calls it at the same point, and the first gives the graph and the corpus."""
        own = SharedGraph.partitioned(graph, settings, group.size) if graph else None
        arrays = broadcast_arrays(group, corpus.parts if corpus else {})
        return cls(
            settings,
            SharedGraph.sent(own, settings, group),
            corpus or Corpus.of_arrays(arrays),
            False,
        )

    @property
    def values(self) -> dict[str, Floats]:
        return super().values | {name: each.array for name, each in self._values.items()}

    @property
    def states(self) -> dict[str, Floats]:
        return super().states | {name: each.array for name, each in self._states.items()}

    def randomise(self) -> None:
        super().randomise()
        text.randomise(self.values, generator(self._settings.compute.seed, Stream.RETRIEVAL))
        if self._settings.links:
            degrees = degrees_of(self._graph.splits["train"], self.entities)
            self.values[text.HAS_ROW][:, 0] = degrees > 0

    def steps(self, group: Group, timers: Timers) -> Steps:
        settings, train = self._settings, self._graph.splits["train"]
        if not self._is_shared:  # only the first rank has read the checkpoint
            for table in [*self.values.values(), *self.states.values()]:
                group.broadcast(table)
        edges = edge_sampler(*self._graph.partition(group.rank), self.entities)
        sampler = ContrastiveSampler(edges, train, self.entities, settings.compute.seed, group.rank)
        writes = group.rank == 0 or not self._is_shared
        work = TextWork(
            self._corpus, train, sampler, self.values, self.states, writes, *_computing(settings)
        )
        retrieval = RetrievalSteps(settings, work, group, timers)
        if not settings.links:
            return retrieval
        link = super().steps(group, timers)
        return JointSteps(settings.joint, link, retrieval, lambda: self._mix(group))

    def probes(self) -> Iterator[Probe]:
        yield from super().probes()
        train = self._graph.splits["train"]
        yield TextProbe(self._settings, self._values, self._states, self._edges, train)

    def _mix(self, group: Group) -> None:
        group.barrier()
        graph, validation = self._graph, self._settings.validation
        is_refit = validation.refit and not validation.valid  # which keeps the first model's mix
        if group.rank == 0 and not is_refit:
            spec, tables = ScoreSpec.of(self._settings.model), self.values
            splits = graph.splits | {"valid": graph.to_rank["valid"].array}
            tables[text.MIX][0] = fit_mix(spec, tables, splits, graph.scope, group.heartbeat.beat)


def _computing(settings: Settings) -> tuple[torch.device, bool]:
    """This worker's device, and whether products are bfloat16 there."""
    if not settings.compute.gpus:
        return torch.device("cpu"), uses_bfloat16(settings)
    from kgtrain.kernels.cuda.devices import device_of

    device, wanted = device_of(settings.compute), settings.numerics.precision
    is_halved = device.has_tensor_cores if wanted == "auto" else wanted == "bfloat16"
    return device.place, is_halved and settings.compute.fused
