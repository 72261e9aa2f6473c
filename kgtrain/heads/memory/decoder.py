"""The memory decoder: a link loss whose softmax also follows a memory's sparse targets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kgtrain.config.options import SUPPORT_WIDTH
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, find
from kgtrain.core.errors import KgtrainError
from kgtrain.core.timers import Timers
from kgtrain.data.targets import Targets, query_codes
from kgtrain.heads.link.fused import FusedLinkLoss
from kgtrain.heads.link.loss import (
    NEGATIVES,
    Chunks,
    Losses,
    TripleRows,
)
from kgtrain.heads.link.sampler import ANCHOR_TYPE, Batch, Support
from kgtrain.heads.link.steps import Objective
from kgtrain.kernels.buffers import matrix
from kgtrain.kernels.cpu import support as kernels
from kgtrain.kernels.cpu.losses import ABSENT, softmax_and_gradient
from kgtrain.kernels.cpu.precision import precision_of
from kgtrain.kernels.cpu.queries import make_queries
from kgtrain.kernels.cpu.rows import gather
from kgtrain.storage.tables import Gradients, Specs

_SIEVE = 1 << 16


@dataclass(frozen=True)
class Distillation(Objective):
    targets: Targets
    share: float  # of the loss that follows them, and not the triple
    support_width = SUPPORT_WIDTH

    def collate(self, batch: Batch, entities: int) -> Batch:
        return collated(batch, self.targets, entities)

    def fused_loss(self, settings: Settings, specs: Specs, timers: Timers) -> FusedLinkLoss:
        return FusedDecoderLoss(settings, specs, timers, self.share)

    def support_losses(self, own: Any, probabilities: Any, shared: Any, counted: Any) -> Any:
        """The share of the divergence from `probabilities`, and the rest of the cross-entropy.

        own, probabilities: (..., w). shared: (..., n). counted: (..., w + n).
        """
        import torch

        total = torch.cat([own, shared], -1).masked_fill(~counted, -torch.inf).logsumexp(-1)
        terms = torch.xlogy(probabilities, probabilities) - probabilities * own
        return self.share * (terms.sum(-1) + total) + (1 - self.share) * (total - own[..., 0])


def collated(batch: Batch, targets: Targets, entities: int) -> Batch:
    queries, offsets, known, *parts, _ = targets.arrays.values()
    rows, found = find(queries, query_codes(batch.side, batch.relations, batch.anchors))
    shape, (chunks, count) = (len(rows), SUPPORT_WIDTH), batch.logq.shape
    own: Any = [np.empty(shape, dtype) for dtype in (np.int64, np.float32, np.bool_)]
    (ids, probabilities, counted), is_counted = own, np.ones((len(rows), count), bool)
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
        lookup = shared[order], order, sieve
        kernels.mask_shared(rows[at], offsets, known, ids[at], *lookup, is_counted[at])
        if batch.takes is not None and batch.types is not None:
            is_counted[at] &= batch.takes[at][:, batch.types[number]]
            is_target = probabilities[at, kernels.ANCHOR] > 0
            counted[at, kernels.ANCHOR] &= batch.takes[at, ANCHOR_TYPE] | is_target
    return replace(batch, support=Support(ids, probabilities, counted, is_counted))


class FusedDecoderLoss(FusedLinkLoss):
    def __init__(self, settings: Settings, tables: Specs, timers: Timers, share: float) -> None:
        alone = replace(settings, compute=replace(settings.compute, num_thread=1))
        super().__init__(alone, tables, timers, precision_of(settings))
        self._distillation = share
        self._shared = self._negatives + self._chunk * self._in_chunk
        self._scores = matrix(self._chunk, self._shared + SUPPORT_WIDTH)

    def _compute(self, span: TripleRows, shared: Chunks, out: Gradients) -> Losses:
        self._timers.enter("forward")
        (chunk,), (products,), size = shared, self._losses, self._chunk
        assert chunk.support
        queries, d_queries, table = self._queries, self._d_queries, chunk.negatives.table
        last = slice(-self._shared, None)
        candidates, d_candidates = self._entities[0][last], self._d_entities[0][last]
        common, own = np.split(self._scores, [self._shared], axis=1)
        make_queries(self._spec, span.side, span.anchors, span.relations, queries)
        gather(table, chunk.candidates, candidates)
        products.comparator.forward(queries, candidates, common)
        kernels.keep(common, chunk.support.candidates)
        counted = chunk.support.counted
        pairs = np.arange(size).repeat(counted.sum(axis=1)), chunk.support.entities[counted]
        kernels.forward(queries, table, *pairs, values := np.empty(len(pairs[0]), np.float32))
        own[...], own[counted] = 0, values
        loss = self._loss_and_gradients(span.weights, chunk.logq, chunk.support)

        self._timers.enter("backward")
        products.backward(span, queries, candidates, common, d_queries, d_candidates)
        block = out[NEGATIVES]
        operands, slots = (queries, table, *pairs, own[counted]), block.claim(pairs[1])
        kernels.backward(*operands, d_queries, *slots, block.sums, block.squares)
        # The answers' gradients stay zero, unless they are candidates.
        return Losses(loss, loss, self._merge_span(span, [span], shared, out))

    def _loss_and_gradients(self, weights: Floats, logq: Floats, support: Support) -> float:
        """Replace the scores by their gradients.

        The loss is the cross-entropy, plus a part that the partition function has no share in.
        """
        own, probabilities = self._scores[:, self._shared :], support.probabilities
        answers, shares = own[:, kernels.ANSWER].copy(), np.float32(self._distillation) * weights
        logs = np.log(probabilities, where=probabilities > 0, out=np.zeros_like(probabilities))
        loss = float(shares @ ((probabilities * (logs - own)).sum(axis=1) + answers))
        own[~support.counted] = own[:, kernels.ANSWER] = ABSENT
        logq, no_anchors = np.pad(logq, (0, SUPPORT_WIDTH)), np.full_like(answers, ABSENT)
        loss += softmax_and_gradient(answers, no_anchors, self._scores, logq, weights)
        own[:, kernels.ANSWER] = answers + shares
        own -= shares[:, None] * probabilities
        return loss
