"""The memory decoder, fused: a link head whose softmax also follows a memory's targets."""

from collections.abc import Mapping

import numpy as np

from kgtrain.arrays import Floats
from kgtrain.heads.fused import FusedLinkHead
from kgtrain.heads.link import NEGATIVES, POSITIVES, RELATION_ROWS, Losses, Operands, Shared
from kgtrain.kernels import support as kernels
from kgtrain.kernels.buffers import matrix
from kgtrain.kernels.losses import ABSENT, softmax_and_gradient
from kgtrain.kernels.queries import make_queries
from kgtrain.kernels.rows import gather
from kgtrain.options import SUPPORT_WIDTH
from kgtrain.sampling.batches import Support
from kgtrain.scoring.spec import TableSpec
from kgtrain.settings import Settings
from kgtrain.store.gradients import Gradients
from kgtrain.timers import Timers


class FusedDecoderHead(FusedLinkHead):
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
