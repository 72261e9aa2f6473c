"""The fused link head for TransR, which projects candidates by each triple's relation.

The triples of a chunk that share a relation form a *group*, and share those projections.
"""

from functools import partial
from itertools import pairwise

import numpy as np

from kgtrain.arrays import Floats, Ids, Rows, runs
from kgtrain.heads.chunk import NO_COLUMNS, ChunkLoss
from kgtrain.heads.link import (
    NEGATIVE_PROJECTIONS,
    POSITIVE_PROJECTIONS,
    RELATION_ROWS,
    LinkHead,
    Losses,
    Operands,
)
from kgtrain.kernels.buffers import Scratch, matrix
from kgtrain.kernels.distances import matched_backward
from kgtrain.kernels.products import Products
from kgtrain.kernels.queries import make_queries, vector_queries_backward
from kgtrain.kernels.rows import accumulate, gather
from kgtrain.kernels.threads import Threads
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.settings import BatchSettings, LossSettings
from kgtrain.store.gradients import Gradients
from kgtrain.timers import Timers


class _Lane:
    """One thread's working memory."""

    def __init__(self, spec: ScoreSpec, loss: LossSettings, size: int, bfloat16: bool) -> None:
        self.loss = ChunkLoss(spec, loss, bfloat16)
        self.products = Products(bfloat16)
        # Gradients of the batch's answers and negatives, as candidates.
        self.d_candidates = np.zeros((2, size, spec.entity_dim), np.float32)
        self.d_matrix = np.zeros((spec.entity_dim, spec.relation_dim), np.float32)
        self.entities, self.projected, self.d_projected = Scratch(), Scratch(), Scratch()
        self.queries, self.d_own = Scratch(), Scratch()
        self.d_entities = Scratch()


class ProjectedLinkHead(LinkHead):
    def __init__(
        self,
        spec: ScoreSpec,
        loss: LossSettings,
        batch: BatchSettings,
        timers: Timers,
        threads: Threads,
        bfloat16: bool,
    ) -> None:
        super().__init__(spec, loss, batch, timers)
        self._threads, self._span = threads, batch.triples
        self._lanes = [_Lane(spec, loss, self._span, bfloat16) for _ in range(threads.count)]
        self._d_anchors, self._d_answers = (matrix(self._span, spec.entity_dim) for _ in range(2))
        self._d_relations = matrix(self._span, spec.relation_dim)

    def _compute(self, span: Operands, out: Gradients) -> Losses:
        # With its rows claimed beforehand and a relation kept to one thread, threads never meet.
        for name in (POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS):
            out[name].reserve(span.projections.ids)
        keys = span.relations.ids * len(span) + np.arange(len(span)) // self._chunk
        order = np.argsort(keys, kind="stable")
        groups = [order[start:stop] for start, stop in pairwise(runs(keys[order]))]
        lanes = self._threads.map(partial(self._run, span, groups, out), range(len(self._lanes)))
        positive, negative = map(sum, zip(*(part for lane in lanes for part in lane), strict=True))

        self._timers.enter("backward")
        d_in_chunk, d_negatives = np.sum([lane.d_candidates for lane in self._lanes], axis=0)
        self._d_answers += d_in_chunk
        penalty = self._merge_entities(span, out, self._d_anchors, self._d_answers, d_negatives)
        penalty += out[RELATION_ROWS].add(span.relations, self._d_relations, self._penalty)
        return Losses(positive, negative, penalty)

    def _run(
        self, span: Operands, groups: list[Ids], out: Gradients, number: int
    ) -> list[tuple[float, float]]:
        lane = self._lanes[number]
        lane.d_candidates.fill(0)
        mine = [at for at in groups if span.relations.ids[at[0]] % len(self._lanes) == number]
        return [self._group(lane, span, at, out) for at in mine]

    def _group(self, lane: _Lane, span: Operands, at: Ids, out: Gradients) -> tuple[float, float]:
        self._timers.enter("forward")
        spec, group, size = self._spec, span.part(at), len(at)
        start = int(at[0]) // self._chunk * self._chunk
        chunk = slice(start, start + self._chunk)
        in_chunk = span.answers.ids[chunk] if self._in_chunk else np.empty(0, np.int64)
        # One product projects them all.
        ids = np.concatenate(
            [group.anchors.ids, group.answers.ids, in_chunk, span.negatives.ids[chunk]]
        )
        entities = lane.entities(len(ids), spec.entity_dim)
        projected = lane.projected(len(ids), spec.relation_dim)
        matrix_rows = group.projections.part(slice(1))
        projection = matrix_rows.table[matrix_rows.ids[0]].reshape(lane.d_matrix.shape)
        gather(span.anchors.table, ids, entities)
        lane.products.a_b(entities, projection, projected)

        anchors = Rows(projected, np.arange(size))
        answers, candidates = projected[size : 2 * size], projected[2 * size :]
        queries = lane.queries(size, spec.relation_dim)
        make_queries(spec, span.side, anchors, group.relations, queries)
        own_columns = at - start if self._in_chunk else NO_COLUMNS
        losses, d_positives, d_negatives = lane.loss(
            queries, answers, candidates, group.weights, own_columns
        )

        self._timers.enter("backward")
        d_projected = lane.d_projected(*projected.shape)
        d_projected[:size] = 0
        d_anchors, d_answers = d_projected[:size], d_projected[size : 2 * size]
        matched_backward(lane.loss.term, queries, answers, d_positives, d_anchors, d_answers, False)
        # Adagrad wants each triple's own gradient of the matrix, from each pass. For the negative
        # pass, the triple's anchor is put just before the candidates, to join their product.
        operands, d_own = (
            entities[2 * size - 1 :],
            lane.d_own(len(candidates) + 1, spec.relation_dim),
        )
        for i in range(size):
            pair = slice(i, 2 * size, size)
            self._add_matrix(lane, entities[pair], d_projected[pair], matrix_rows, out, True)
        for i in range(size):
            one = slice(i, i + 1)
            lane.loss.comparator.backward(
                queries[one], candidates, d_negatives[one], d_own[:1], d_own[1:]
            )
            operands[0] = entities[i]
            self._add_matrix(lane, operands, d_own, matrix_rows, out, False)
            d_anchors[i] += d_own[0]
            accumulate(d_own[1:], d_projected[2 * size :], i > 0)

        vector_queries_backward(spec, span.side, anchors, group.relations, d_anchors, queries)
        self._d_relations[at] = queries
        d_entities = lane.d_entities(*entities.shape)
        lane.products.a_bt(d_projected, projection, d_entities)
        self._d_anchors[at], self._d_answers[at] = d_entities[:size], d_entities[size : 2 * size]
        if self._in_chunk:
            accumulate(d_entities[2 * size : -self._chunk], lane.d_candidates[0, chunk], True)
        accumulate(d_entities[-self._chunk :], lane.d_candidates[1, chunk], True)
        return losses

    @staticmethod
    def _add_matrix(
        lane: _Lane, entities: Floats, d: Floats, row: Rows, out: Gradients, positive: bool
    ) -> None:
        lane.products.at_b(entities, d, lane.d_matrix)
        block = out[POSITIVE_PROJECTIONS if positive else NEGATIVE_PROJECTIONS]
        block.add(row, lane.d_matrix.reshape(1, -1))
