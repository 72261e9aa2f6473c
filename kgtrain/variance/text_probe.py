"""The retrieval head as a probe. Its encoder stands still, and no negatives are mined."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kgtrain.arrays import Floats, Ids, Rows, Triples
from kgtrain.distributed.group import Group
from kgtrain.distributed.shared import SharedArray
from kgtrain.heads.choice import uses_bfloat16
from kgtrain.heads.retrieval import RetrievalHead
from kgtrain.heads.retrieval_steps import RATES, rates
from kgtrain.options import RETRIEVAL
from kgtrain.sampling.contrasts import Contrast, Contrasts
from kgtrain.sampling.edges import EdgeSampler
from kgtrain.scoring import text
from kgtrain.scoring.spec import RELATIONS
from kgtrain.settings import Settings
from kgtrain.store.dense import DenseStore
from kgtrain.store.gradients import BlockSpec, Gradients
from kgtrain.timers import Timers
from kgtrain.variance.probes import Point, Probe, Random

DENSE = "dense"


class TextProbe(Probe):
    """Its batch is that of all workers together, since they take each step so."""

    head, turns = RETRIEVAL, 1

    def __init__(
        self,
        settings: Settings,
        values: Mapping[str, SharedArray],
        states: Mapping[str, SharedArray],
        edges: EdgeSampler,
        train: Triples,
    ) -> None:
        self.settings, self.edges, self._values, self._states = settings, edges, values, states
        own, workers = settings.retrieval, settings.compute.num_proc
        self.entities = len(values[text.VECTORS].array)
        self.triples = workers * own.retrieval_batch_size
        self._negatives = workers * own.retrieval_neg_sample_size
        shapes = {name: values[name].array.shape for name in text.LEARNED}
        self.blocks = {name: BlockSpec(name, rows, width) for name, (rows, width) in shapes.items()}
        self.rows = {name: shape[0] for name, shape in shapes.items()}
        self.parts = {name: RELATIONS if name == text.STEERS else DENSE for name in shapes}
        self._sampler = Contrasts(edges, train, self.entities, 0, 0)
        # The head finds its weights here, and each point puts its own in for a step.
        self.tables = {
            name: torch.from_numpy(values[name].private().array)
            for name in (text.VECTORS, text.ANCHORS, text.PHRASES)
        }
        rest = Group(), Timers(), uses_bfloat16(settings), settings.text.head_dropout
        self._head = RetrievalHead(self.tables, train, self._sampler, *rest)

    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> Contrast:
        return Contrast(
            triples.T, weights, self._sampler.negatives(self._negatives, negatives), rest
        )

    def point(self) -> Point:
        weights = {name: torch.tensor(self._values[name].array) for name in text.LEARNED}
        stores = {
            name: DenseStore([own], self._values[name].array, self._states[name].array)
            for name, own in weights.items()
        }
        return _TextPoint(self, weights, stores)

    def backward(self, weights: Mapping[str, Tensor], batch: Contrast) -> None:
        def features(ids: Ids, *_: object) -> tuple[Tensor, Tensor]:
            return (found := self.tables[text.ANCHORS][torch.from_numpy(ids)]), found

        self.tables.update(weights)
        self._head.step(replace(batch, random=deepcopy(batch.random)), features, 0)


class _TextPoint:
    def __init__(
        self, probe: TextProbe, weights: Mapping[str, Tensor], stores: Mapping[str, DenseStore]
    ) -> None:
        self._probe, self._weights, self._stores = probe, weights, stores
        self.values = {name: own.detach().numpy() for name, own in weights.items()}
        self._slopes = {n: own.grad.numpy() for n, own in weights.items() if own.grad is not None}

    def slope(self, batch: Contrast, out: Gradients) -> None:
        self._probe.backward(self._weights, batch)
        for name, slope in self._slopes.items():  # every row, since Adam moves them all
            out[name].add(Rows(self.values[name], np.arange(len(slope))), slope)
            slope.fill(0)

    def move(self, gradients: Gradients, lr: float) -> None:
        rate, _ = rates(self._probe.settings, lr)
        for name, store in self._stores.items():
            self._slopes[name][...] = gradients[name].sums
            store.apply(Group(), rate * RATES[name])
