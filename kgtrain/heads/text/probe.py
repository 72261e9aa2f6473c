"""The retrieval head as a probe. Its encoder stands still, and no negatives are mined."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.spec import RELATIONS
from kgtrain.core.arrays import Floats, Ids, Rows
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.distributed.group import Group
from kgtrain.heads.base import Worker
from kgtrain.heads.link.steps import uses_bfloat16
from kgtrain.heads.probes import Point, Probe, Random
from kgtrain.heads.text import network as text
from kgtrain.heads.text.loss import ContrastiveBatch, ContrastiveSampler
from kgtrain.heads.text.recipe import own_part, step_seconds
from kgtrain.heads.text.steps import RATES, loss_of, rates
from kgtrain.storage.dense import DenseStore
from kgtrain.storage.gradients import Gradients, GradientSpec

DENSE = "dense"


class TextProbe(Probe):
    """Its batch is that of all workers together, since they take each step so."""

    head, turns, is_sampled, has_chunks = "retrieval", 1, True, False
    step_seconds = staticmethod(step_seconds)

    def __init__(self, worker: Worker) -> None:
        self.settings, self.edges = settings, edges = (
            worker.settings,
            ArrayEdgeSampler(*worker.edges),
        )
        self._values, self._states = values, _ = worker.values, worker.states
        own, workers = own_part(settings), settings.compute.num_proc
        lead = "retrieval_" * (len(settings.heads) > 1)
        self.sizes = {
            n: settings.flat()[n] for n in (f"{lead}batch_size", f"{lead}neg_sample_size")
        }
        self.entities = len(values[text.VECTORS].array)
        self.triples = workers * own.retrieval_batch_size
        self._negatives = workers * own.retrieval_neg_sample_size
        shapes = {name: values[name].array.shape for name in text.LEARNED}
        self.blocks = {
            name: GradientSpec(name, rows, width) for name, (rows, width) in shapes.items()
        }
        self.rows = {name: shape[0] for name, shape in shapes.items()}
        self.parts = {name: RELATIONS if name == text.STEERS else DENSE for name in shapes}
        self._sampler = ContrastiveSampler(edges, worker.train, self.entities, 0, 0)
        # The head finds its weights here, and each point puts its own in for a step.
        self.tables = {
            name: torch.from_numpy(values[name].private().array)
            for name in (text.VECTORS, text.ANCHORS, text.PHRASES)
        }
        self._head = loss_of(worker, self.tables, self._sampler, uses_bfloat16(settings))

    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> ContrastiveBatch:
        return ContrastiveBatch(
            triples.T, weights, self._sampler.negatives(self._negatives, negatives), rest
        )

    def point(self) -> Point:
        weights = {name: torch.tensor(self._values[name].array) for name in text.LEARNED}
        stores = {
            name: DenseStore([own], self._values[name].array, self._states[name].array)
            for name, own in weights.items()
        }
        return _TextPoint(self, weights, stores)

    def backward(self, weights: Mapping[str, Tensor], batch: ContrastiveBatch) -> None:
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

    def slope(self, batch: ContrastiveBatch, out: Gradients) -> None:
        self._probe.backward(self._weights, batch)
        for name, slope in self._slopes.items():  # every row, since Adam moves them all
            out[name].add(Rows(self.values[name], np.arange(len(slope))), slope)
            slope.fill(0)

    def move(self, gradients: Gradients, lr: float) -> None:
        rate, _ = rates(self._probe.settings, lr)
        for name, store in self._stores.items():
            self._slopes[name][...] = gradients[name].sums
            store.apply(Group(), rate * RATES[name])
