"""The fused link head for TransR, which projects candidates by each triple's relation.

The triples of a chunk that share a relation form a *group*, and share those projections.
"""

from functools import partial
from itertools import pairwise

import numpy as np

from kgtrain.config.options import LossSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Rows, runs
from kgtrain.core.timers import Timers
from kgtrain.heads.link.fused import NO_COLUMNS, ChunkLoss
from kgtrain.heads.link.loss import (
    NEGATIVE_PROJECTIONS,
    NEGATIVES,
    POSITIVE_PROJECTIONS,
    POSITIVES,
    RELATION_ROWS,
    ChunkRows,
    LinkLoss,
    Losses,
    TripleRows,
)
from kgtrain.kernels.buffers import Scratch, Threads, matrix
from kgtrain.kernels.cpu.distances import matched_backward
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.queries import make_queries, vector_queries_backward
from kgtrain.kernels.cpu.rows import accumulate, gather
from kgtrain.storage.tables import Gradients, Specs


class _Lane:
    """One thread's working memory."""

    def __init__(
        self, spec: ScoreSpec, loss: LossSettings, chunks: int, candidates: int, bfloat16: bool
    ) -> None:
        self.loss = ChunkLoss(spec, loss, bfloat16)
        self.products = Products(bfloat16)
        self.d_candidates = np.zeros((chunks, candidates, spec.entity_dim), np.float32)
        self.d_matrix = np.zeros((spec.entity_dim, spec.relation_dim), np.float32)
        self.entities, self.projected, self.d_projected = Scratch(), Scratch(), Scratch()
        self.queries, self.d_own = Scratch(), Scratch()
        self.d_entities, self.d_loops = Scratch(), Scratch()


class ProjectedLinkLoss(LinkLoss):
    def __init__(self, settings: Settings, tables: Specs, timers: Timers, bfloat16: bool) -> None:
        super().__init__(settings, tables, timers)
        self._threads, self._span = Threads(settings.compute.num_thread), settings.batch.triples
        spec, self._own = self._spec, self._in_chunk * self._chunk  # candidates that are answers
        sizes = self._span // self._chunk, self._own + self._negatives
        self._lanes = [
            _Lane(spec, self._loss, *sizes, bfloat16) for _ in range(self._threads.count)
        ]
        self._d_anchors, self._d_answers = (matrix(self._span, spec.entity_dim) for _ in range(2))
        self._d_relations = matrix(self._span, spec.relation_dim)

    def _compute(self, span: TripleRows, shared: list[ChunkRows], out: Gradients) -> Losses:
        # With its rows claimed beforehand and a relation kept to one thread, threads never meet.
        for name in (POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS):
            out[name].reserve(span.projections.ids)
        keys = span.relations.ids * len(span) + np.arange(len(span)) // self._chunk
        order = np.argsort(keys, kind="stable")
        groups = [order[start:stop] for start, stop in pairwise(runs(keys[order]))]
        run = partial(self._run, span, shared, groups, out)
        lanes = self._threads.map(run, range(len(self._lanes)))
        positive, negative = map(sum, zip(*(part for lane in lanes for part in lane), strict=True))

        self._timers.enter("backward")
        d_candidates = np.sum([lane.d_candidates for lane in self._lanes], axis=0)
        if self._in_chunk:
            self._d_answers += np.concatenate(d_candidates[:, : self._own])
        penalty = self._merge(POSITIVES, span.anchors, self._d_anchors, out)
        penalty += self._merge(POSITIVES, span.answers, self._d_answers, out)
        for chunk, d in zip(shared, d_candidates, strict=True):
            penalty += self._merge(NEGATIVES, chunk.negatives, d[self._own :], out)
        penalty += self._merge(RELATION_ROWS, span.relations, self._d_relations, out)
        return Losses(positive, negative, penalty)

    def _run(
        self,
        span: TripleRows,
        shared: list[ChunkRows],
        groups: list[Ids],
        out: Gradients,
        number: int,
    ) -> list[tuple[float, float]]:
        lane = self._lanes[number]
        lane.d_candidates.fill(0)
        mine = [at for at in groups if span.relations.ids[at[0]] % len(self._lanes) == number]
        return [self._group(lane, span, shared[at[0] // self._chunk], at, out) for at in mine]

    def _group(
        self, lane: _Lane, span: TripleRows, shared: ChunkRows, at: Ids, out: Gradients
    ) -> tuple[float, float]:
        self._timers.enter("forward")
        spec, group, size = self._spec, span.part(at), len(at)
        # One product projects them all.
        ids = np.concatenate([group.anchors.ids, group.answers.ids, shared.candidates])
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
        own_columns = at % self._chunk if self._in_chunk else NO_COLUMNS
        rows = queries, projected[:size], answers, candidates
        losses, grads = lane.loss(group, shared, rows, own_columns)

        self._timers.enter("backward")
        d_projected = lane.d_projected(*projected.shape)
        d_projected[:size] = 0
        d_anchors, d_answers = d_projected[:size], d_projected[size : 2 * size]
        backward = partial(matched_backward, lane.loss.term, queries)
        backward(answers, grads.answers, d_anchors, d_answers, False)
        # As its own answer, an anchor cancels from the distance, and only the relation is moved.
        d_loops, unused = np.split(lane.d_loops(2 * size, spec.relation_dim), 2)
        d_loops[:] = 0
        if self._loss.softmax:
            backward(projected[:size], grads.anchors, d_loops, unused, False)
        # Adagrad wants each triple's own gradient of the matrix, from each pass. For the negative
        # pass, the triple's anchor is put just before the candidates, to join their product.
        operands = entities[2 * size - 1 :]
        d_own = lane.d_own(len(candidates) + 1, spec.relation_dim)
        for i in range(size):
            pair = slice(i, 2 * size, size)
            self._add_matrix(lane, entities[pair], d_projected[pair], matrix_rows, out, True)
        for i in range(size):
            one = slice(i, i + 1)
            lane.loss.comparator.backward(
                queries[one], candidates, grads.candidates[one], d_own[:1], d_own[1:]
            )
            operands[0] = entities[i]
            self._add_matrix(lane, operands, d_own, matrix_rows, out, False)
            d_anchors[i] += d_own[0]
            accumulate(d_own[1:], d_projected[2 * size :], i > 0)

        accumulate(d_anchors, d_loops, True)
        vector_queries_backward(spec, span.side, anchors, group.relations, d_loops, queries)
        self._d_relations[at] = queries
        d_entities = lane.d_entities(*entities.shape)
        lane.products.a_bt(d_projected, projection, d_entities)
        self._d_anchors[at], self._d_answers[at] = d_entities[:size], d_entities[size : 2 * size]
        accumulate(d_entities[2 * size :], lane.d_candidates[at[0] // self._chunk], True)
        return losses

    @staticmethod
    def _add_matrix(
        lane: _Lane, entities: Floats, d: Floats, row: Rows, out: Gradients, positive: bool
    ) -> None:
        lane.products.at_b(entities, d, lane.d_matrix)
        block = out[POSITIVE_PROJECTIONS if positive else NEGATIVE_PROJECTIONS]
        block.add(row, lane.d_matrix.reshape(1, -1))
