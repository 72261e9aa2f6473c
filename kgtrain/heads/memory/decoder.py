"""The memory decoder: a link loss whose softmax also follows a memory's sparse targets."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from kgtrain.config.options import SUPPORT_WIDTH
from kgtrain.config.settings import Settings
from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import Floats, find
from kgtrain.core.errors import KgtrainError
from kgtrain.core.timers import Timers
from kgtrain.data.targets import Targets, query_codes
from kgtrain.heads.link.fused import FusedLinkLoss
from kgtrain.heads.link.loss import NEGATIVES, POSITIVES, RELATION_ROWS, Losses, Operands, Shared
from kgtrain.heads.link.sampler import ANCHOR_TYPE, Batch, Sampler, Support
from kgtrain.kernels.buffers import matrix
from kgtrain.kernels.cpu import support as kernels
from kgtrain.kernels.cpu.losses import ABSENT, softmax_and_gradient
from kgtrain.kernels.cpu.queries import make_queries
from kgtrain.kernels.cpu.rows import gather
from kgtrain.storage.gradients import Gradients

_SIEVE = 1 << 16


def collating(sampler: Sampler, targets: Targets, entities: int) -> Callable[[int], Batch]:
    # A store that fetches ahead asks for each batch twice.
    return lru_cache(2)(lambda step: collated(sampler.batch(step), targets, entities))


def collated(batch: Batch, targets: Targets, entities: int) -> Batch:
    queries, offsets, known, *parts, _ = targets.arrays.values()
    rows, found = find(queries, query_codes(batch.side, batch.relations, batch.anchors))
    shape, (chunks, count) = (len(rows), SUPPORT_WIDTH), batch.shifts.shape
    own: Any = [np.empty(shape, dtype) for dtype in (np.int64, np.float32, np.bool_)]
    (ids, chances, counted), rivals = own, np.ones((len(rows), count), bool)
    if not found.all() or (
        kernels.collate(rows, batch.anchors, batch.answers, offsets, known, *parts, *own) >= 0
    ):
        raise KgtrainError("the memory has no target for a training triple: build it again")
    if not 0 <= ids.min() <= ids.max() < entities:
        raise KgtrainError("the memory's targets name an entity that the graph lacks")
    candidates = np.hstack([batch.answers.reshape(chunks, -1), batch.negatives])[:, -count:]
    size = len(rows) // chunks
    for number, shared in enumerate(candidates):
        at, order = slice(number * size, (number + 1) * size), np.argsort(shared)
        sieve = np.zeros(_SIEVE, bool)
        sieve[shared % _SIEVE] = True
        kernels.strike_shared(
            rows[at], offsets, known, ids[at], shared[order], order, sieve, rivals[at]
        )
        if batch.takes is not None and batch.types is not None:
            rivals[at] &= batch.takes[at][:, batch.types[number]]
            is_target = chances[at, kernels.ANCHOR] > 0
            counted[at, kernels.ANCHOR] &= batch.takes[at, ANCHOR_TYPE] | is_target
    return replace(batch, support=Support(ids, chances, counted, rivals))


class FusedDecoderLoss(FusedLinkLoss):
    def __init__(
        self, settings: Settings, tables: Mapping[str, TableSpec], timers: Timers, bfloat16: bool
    ) -> None:
        super().__init__(settings.changed(num_thread=1), tables, timers, bfloat16)
        self._shared = self._negatives + self._chunk * self._in_chunk
        self._scores = matrix(self._chunk, self._shared + SUPPORT_WIDTH)

    def _compute(self, span: Operands, shared: list[Shared], out: Gradients) -> Losses:
        self._timers.enter("forward")
        (chunk,), (products,), size = shared, self._losses, self._chunk
        assert chunk.support
        queries, d_queries, table = self._queries, self._d_queries, chunk.negatives.table
        candidates, d_candidates = (
            each[0][-self._shared :] for each in (self._entities, self._d_entities)
        )
        common, own = np.split(self._scores, [self._shared], axis=1)
        make_queries(self._spec, span.side, span.anchors, span.relations, queries)
        gather(table, chunk.candidates, candidates)
        products.comparator.forward(queries, candidates, common)
        kernels.keep(common, chunk.support.rivals)
        counted = chunk.support.counted
        pairs = np.arange(size).repeat(counted.sum(axis=1)), chunk.support.entities[counted]
        kernels.forward(queries, table, *pairs, values := np.empty(len(pairs[0]), np.float32))
        own[...], own[counted] = 0, values
        loss = self._loss_and_slopes(span.weights, chunk.shifts, chunk.support)

        self._timers.enter("backward")
        products.backward(span, queries, candidates, common, d_queries, d_candidates)
        block = out[NEGATIVES]
        slots, first = block.claim(pairs[1])
        kernels.backward(
            queries, table, *pairs, own[counted], d_queries, slots, first, block.sums, block.squares
        )
        d_anchors, penalty = self._queries_backward(
            *(span.side, span.anchors, span.relations, d_queries, queries),
            *(self._penalties[RELATION_ROWS], out),
        )
        d = self._d_entities[0]  # whose answers stay zero, unless they are candidates
        penalty += self._merge(POSITIVES, span.anchors, d_anchors, out)
        penalty += self._merge(POSITIVES, span.answers, d[size : 2 * size], out)
        penalty += self._merge(NEGATIVES, chunk.negatives, d[2 * size :], out)
        return Losses(loss, loss, penalty)

    def _loss_and_slopes(self, weights: Floats, shifts: Floats, support: Support) -> float:
        """Replace the scores by their gradients.

        The loss is the cross-entropy, plus a part that the partition function has no share in.
        """
        own, chances = self._scores[:, self._shared :], support.chances
        answers, shares = own[:, kernels.ANSWER].copy(), np.float32(self._distillation) * weights
        surprise = np.log(chances, where=chances > 0, out=np.zeros_like(chances)) - own
        loss = float(shares @ ((chances * surprise).sum(axis=1) + answers))
        own[~support.counted] = own[:, kernels.ANSWER] = ABSENT
        shifts, no_rivals = np.pad(shifts, (0, SUPPORT_WIDTH)), np.full_like(answers, ABSENT)
        loss += softmax_and_gradient(answers, no_rivals, self._scores, shifts, weights)
        own[:, kernels.ANSWER] = answers + shares
        own -= shares[:, None] * chances
        return loss
