"""The retrieval head at work: a worker's steps, and a probe, whose encoder stands still."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.options import JointSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import RELATIONS
from kgtrain.config.weights import rows_for
from kgtrain.core.arrays import Floats, Ids, Rows
from kgtrain.core.errors import log
from kgtrain.data.edges import ArrayEdgeSampler, edge_sampler
from kgtrain.distributed.group import Group, all_gather, broadcast_rows
from kgtrain.heads.base import Inputs, Shapes, Worker
from kgtrain.heads.steps import Point, Probe, Random, Steps
from kgtrain.heads.text import network as text
from kgtrain.heads.text.encoder import TUNED, Corpus, Encoder, Files, Tuner, encoded
from kgtrain.heads.text.loss import ContrastiveBatch, ContrastiveSampler, RetrievalLoss
from kgtrain.heads.text.recipe import TextSettings, own_part, step_seconds
from kgtrain.kernels.cpu.precision import uses_bfloat16
from kgtrain.kernels.cuda.devices import device_of
from kgtrain.storage.dense import DenseStore, moments_for
from kgtrain.storage.tables import Gradients, GradientSpec

BEGUN = "text_begun"  # of the state: whether the texts have been encoded
_RATES = {text.LAYERS: 1.0, text.FILM: 10.0, text.SCALE: 10.0}  # rows meet few of the queries
_RATE_BESIDE_ENCODER = 0.2  # of the head's, whose batches are then smaller
_ENTITIES_AT_ONCE = 1 << 11  # for each worker. A stop waits for them.
_SECONDS_BETWEEN_LINES = 20
DENSE = "dense"


def rates(settings: Settings, lr: float) -> tuple[float, float]:
    """Of the head and of the encoder, which follow `lr`: the run's, times the head's weight."""
    own, first, encoder = own_part(settings), settings.train.lr, settings.of(TextSettings)
    share = lr / first if first else own.retrieval_weight
    rate = share * own.retrieval_lr * (_RATE_BESIDE_ENCODER if encoder.fine_tune else 1.0)
    return rate, share * encoder.encoder_lr


def array_shapes(entities: int, relations: int, inputs: Inputs, encoders: int) -> Shapes:
    rows, width = rows_for((corpus := Corpus(inputs)).weights)
    tuned = {TUNED: (encoders * rows, width)} if encoders else {}
    return {**text.shapes(entities, relations, corpus.width), **tuned}


def state_shapes(arrays: Shapes, encoders: int) -> Shapes:
    states = {name: moments_for(arrays[name]) for name in text.LEARNED} | {BEGUN: (1, 1)}
    if TUNED in arrays:
        rows, width = moments_for((arrays[TUNED][0] // encoders, arrays[TUNED][1]))
        states[TUNED] = encoders * rows, width
    return states


def _computing(settings: Settings) -> tuple[torch.device, bool]:
    """This worker's device, and whether products are bfloat16 there."""
    if not settings.compute.gpus:
        return torch.device("cpu"), uses_bfloat16(settings)
    device, wanted = device_of(settings.compute), settings.numerics.precision
    is_wanted = device.has_tensor_cores if wanted == "auto" else wanted == "bfloat16"
    return device.place, is_wanted and settings.compute.fused


def loss_of(
    worker: Worker, tables: Mapping[str, Tensor], sampler: ContrastiveSampler, bfloat16: bool
) -> RetrievalLoss:
    """Beside another head, --typed_negatives is that one's."""
    settings, parts = worker.settings, (worker.train, sampler, worker.group, worker.timers)
    is_typed = settings.batch.typed_negatives and len(settings.heads) == 1
    domains = worker.domains if is_typed else None
    return RetrievalLoss(tables, *parts, bfloat16, settings.of(TextSettings).head_dropout, domains)


class RetrievalSteps(Steps):
    """Workers take each together. The host's tables hold the weights once they are published."""

    def __init__(self, worker: Worker) -> None:
        self._settings, rank = (settings := worker.settings), worker.group.rank
        self._text, self._corpus = settings.of(TextSettings), Corpus(worker.inputs)
        self._group, self._timers, self._writes = worker.group, worker.timers, worker.writes
        self._values = {name: each.array for name, each in worker.values.items()}
        self._states = {name: each.array for name, each in worker.states.items()}
        self._place, self._bfloat16 = _computing(settings)
        if gpus := settings.compute.gpus:
            shares = not settings.shards.sharded and worker.group.size > len({*gpus})
            worker.group.link_devices(self._place, settings.compute.hang_timeout, shares)
        self.precision = "bfloat16" if self._bfloat16 else "float32"
        edges, key = edge_sampler(*worker.edges, worker.entities), (settings.compute.seed, rank)
        self._sampler = ContrastiveSampler(edges, worker.train, worker.entities, *key)
        # On the CPU these are the host's own. All workers write them alike, and at the same time.
        self._tables = {n: self._sent(self._values[n]) for n in text.ENCODED + text.LEARNED}
        self._stores = {
            name: DenseStore([self._tables[name]], self._values[name], self._states[name])
            for name in text.LEARNED
        }
        self._head = loss_of(worker, self._tables, self._sampler, self._bfloat16)
        self._tuners: list[Tuner] = []  # for entities, and last for queries
        self._loss, self._is_fresh = 0.0, False

    def _loaded(self, files: Files) -> Encoder:
        encoder = Encoder.of(files, for_gpu=bool(self._settings.compute.gpus))
        encoder.model.to(self._place)
        return encoder

    def begin(self, rounds: int) -> None:
        is_begun, tunes = bool(self._states[BEGUN].all()), self._text.fine_tune
        encoders = [*map(self._loaded, self._corpus.encoders)] if tunes or not is_begun else []
        if not is_begun:
            found = encoded(encoders[0], self._corpus.relations, self._bfloat16).cpu().numpy()
            known = self._values[text.PREDICATES]  # from an earlier model, or else zeros
            found = broadcast_rows(self._group, np.where(known.any(1, keepdims=True), known, found))
            self._tables[text.PREDICATES].copy_(self._sent(found))
            self._renew(encoders)
        if tunes:
            if not is_begun:
                self._warm_up()
            more = self._corpus.encoders * (self._text.tuned - len(encoders))
            self._tune([*encoders, *map(self._loaded, more)], is_begun)
        self._group.barrier()
        self._states[BEGUN][...] = 1

    def _warm_up(self) -> None:
        """A head that knows nothing yet would send the encoder gradients that only harm it."""
        steps, usual = self._text.warmup_steps, JointSettings()
        if steps and self._group.rank == 0:
            log.info(f"The head first takes {steps:,} steps on the frozen encoder.")
        rounds = -(-steps // self._group.size)
        for step in range(rounds):
            sizes = usual.retrieval_batch_size, usual.retrieval_neg_sample_size
            rate = own_part(self._settings).retrieval_lr * (1 - step / rounds)
            self._learn(self._sampler.batch(step, *sizes, stage=1), rate)
        if rounds:
            self._renew([])

    def _tune(self, encoders: list[Encoder], is_begun: bool) -> None:
        settings, both = self._text, (self._values, self._states)
        values, moments = (np.split(own[TUNED], len(encoders)) for own in both)
        for number, encoder in enumerate(encoders):
            encoder.model.train(settings.encoder_dropout)
            own = values[number], moments[number]
            self._stores[f"{TUNED}{number}"] = DenseStore(encoder.tunable(), *own, is_set=is_begun)
            beat = self._group.heartbeat.beat
            self._tuners.append(Tuner(encoder, settings.encode_chunk_size, self._bfloat16, beat))

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        own, (rate, encoder_rate) = own_part(self._settings), rates(self._settings, lr)
        self._timers.enter("sample")
        batch = self._sampler.batch(step, own.retrieval_batch_size, own.retrieval_neg_sample_size)
        self._learn(batch, rate, encoder_rate, self._text.hard_negatives)

    def _learn(
        self, batch: ContrastiveBatch, rate: float, encoder_rate: float = 0.0, mined: int = 0
    ) -> None:
        self._timers.enter("forward")
        self._loss = self._head.step(batch, self._features, mined)
        for tuner in self._tuners:
            tuner.backward()
        self._timers.enter("update")
        for name, store in self._stores.items():
            store.apply(self._group, rate * _RATES[name] if name in _RATES else encoder_rate)
        self._timers.enter(None)
        self._group.heartbeat.beat()
        self._is_fresh = False

    def _features(
        self, ids: Ids, are_anchors: bool, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        if not self._tuners:
            found = [self._tables[text.ANCHORS].index_select(0, self._sent(ids))]
        else:
            tuners, tokens = self._tuners[: 1 + are_anchors], self._corpus.entities[ids]
            found = [tuner.features(tokens, random) for tuner in tuners]
        return found[0], found[-1]

    def losses(self) -> dict[str, float]:
        return {"loss": self._loss}

    def publish(self) -> None:
        if self._writes:
            for store in self._stores.values():
                store.publish()
            for name in text.ENCODED:
                if self._tables[name].is_cuda:
                    torch.from_numpy(self._values[name]).copy_(self._tables[name])

    def refresh(self, is_cancelled: Callable[[], bool] = bool) -> bool:
        if not self._is_fresh:
            self._renew([tuner.encoder for tuner in self._tuners], is_cancelled)
        self.publish()
        return self._is_fresh

    @torch.no_grad()
    def _renew(self, encoders: list[Encoder], is_cancelled: Callable[[], bool] = bool) -> None:
        """Every entity's vector, from its text or, with no encoders, from its features."""
        start = said = perf_counter()
        anchors, vectors = self._tables[text.ANCHORS], self._tables[text.VECTORS]
        if says := bool(encoders) and self._group.rank == 0:
            log.info(f"Encoding the texts of {len(anchors):,} entities.")
        for whole, mine in self._blocks(len(anchors)):
            self._group.sum(cancelled := np.array([is_cancelled()], np.int64))
            if cancelled[0]:
                return
            if says and perf_counter() - said > _SECONDS_BETWEEN_LINES:
                said = perf_counter()
                log.info(f"  {whole.start:,} in {said - start:.0f} s")
            tokens, beat = self._corpus.entities[mine], self._group.heartbeat.beat
            found = [encoded(e, tokens, self._bfloat16, beat) for e in encoders if len(tokens)]
            found = found or [anchors[mine]]
            own = torch.cat(
                [text.entity_vectors(found[0], self._tables[text.LAYERS]), found[-1]], 1
            )
            every = self._sent(all_gather(self._group, own.cpu().numpy())[0])
            vectors[whole], anchors[whole] = every.chunk(2, 1)
        self._group.barrier()  # none reads a row that another is yet to write
        self._is_fresh = True
        if encoders:
            each = (perf_counter() - start) / len(encoders)
            self.refresh_seconds = each * self._text.tuned

    def _blocks(self, count: int) -> Iterator[tuple[slice, slice]]:
        """Of the entities, each with this worker's part."""
        rank, size = self._group.rank, self._group.size
        for start in range(0, count, _ENTITIES_AT_ONCE * size):
            length = min(_ENTITIES_AT_ONCE * size, count - start)
            first, last = (start + length * number // size for number in (rank, rank + 1))
            yield slice(start, start + length), slice(first, last)

    def _sent(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._place)


class TextProbe(Probe):
    """Its batch is that of all workers together, since they take each step so."""

    head, turns, is_sampled, has_chunks = "retrieval", 1, True, False
    step_seconds = staticmethod(step_seconds)

    def __init__(self, worker: Worker) -> None:
        self.settings = settings = worker.settings
        self.edges, self.entities = ArrayEdgeSampler(*worker.edges), worker.entities
        self._worker, own, workers = worker, own_part(settings), settings.compute.num_proc
        lead, flags = "retrieval_" * (len(settings.heads) > 1), settings.flat()
        self.sizes = {lead + name: flags[lead + name] for name in ("batch_size", "neg_sample_size")}
        self.triples = workers * own.retrieval_batch_size
        self._negatives = workers * own.retrieval_neg_sample_size
        shapes = {name: worker.values[name].array.shape for name in text.LEARNED}
        self.blocks = {name: GradientSpec(name, n, d) for name, (n, d) in shapes.items()}
        self.rows = {name: shape[0] for name, shape in shapes.items()}
        self.parts = {name: RELATIONS if name == text.FILM else DENSE for name in shapes}
        self._sampler = ContrastiveSampler(self.edges, worker.train, self.entities, 0, 0)
        # The loss finds its weights here, and each point puts its own in for a step.
        self.tables = {n: torch.from_numpy(worker.values[n].private().array) for n in text.ENCODED}
        self._head = loss_of(worker, self.tables, self._sampler, uses_bfloat16(settings))

    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> ContrastiveBatch:
        drawn = self._sampler.negatives(self._negatives, negatives)
        return ContrastiveBatch(triples.T, weights, drawn, rest)

    def point(self) -> Point:
        return _TextPoint(self, self._worker)

    def backward(self, weights: Mapping[str, Tensor], batch: ContrastiveBatch) -> None:
        def features(ids: Ids, *_: object) -> tuple[Tensor, Tensor]:
            return (found := self.tables[text.ANCHORS][torch.from_numpy(ids)]), found

        self.tables.update(weights)
        self._head.step(replace(batch, random=deepcopy(batch.random)), features, 0)


class _TextPoint:
    def __init__(self, probe: TextProbe, worker: Worker) -> None:
        self._probe, values, states = probe, worker.values, worker.states
        self._weights = weights = {name: torch.tensor(values[name].array) for name in text.LEARNED}
        self._stores = {
            n: DenseStore([weights[n]], values[n].array, states[n].array) for n in weights
        }
        self.values = {name: own.detach().numpy() for name, own in weights.items()}
        self._grads = {n: own.grad.numpy() for n, own in weights.items() if own.grad is not None}

    def add_gradients(self, batch: ContrastiveBatch, out: Gradients) -> None:
        self._probe.backward(self._weights, batch)
        for name, grad in self._grads.items():  # every row, since Adam moves them all
            out[name].add(Rows(self.values[name], np.arange(len(grad))), grad)
            grad.fill(0)

    def update(self, gradients: Gradients, lr: float) -> None:
        settings = self._probe.settings
        rate, _ = rates(settings, lr * own_part(settings).retrieval_weight)
        for name, store in self._stores.items():
            self._grads[name][...] = gradients[name].sums
            store.apply(Group(), rate * _RATES[name])
