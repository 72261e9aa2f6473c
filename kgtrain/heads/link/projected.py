"""TransR's loss by the CPU's kernels, which project the candidates for each relation."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from kgtrain.config.options import LossSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import NO_IDS, Floats, Ids, Rows, runs
from kgtrain.core.timers import Timers
from kgtrain.heads.link.fused import ChunkLoss, Parts, summed
from kgtrain.heads.link.loss import (
    NEGATIVE_PROJECTIONS,
    NEGATIVES,
    POSITIVE_PROJECTIONS,
    POSITIVES,
    RELATION_ROWS,
    ChunkRows,
    Chunks,
    LinkLoss,
    Losses,
    TripleRows,
)
from kgtrain.kernels.buffers import Scratch, Threads, matrix
from kgtrain.kernels.cpu.distances import matched_backward
from kgtrain.kernels.cpu.low_precision import products_in
from kgtrain.kernels.cpu.precision import FLOAT32
from kgtrain.kernels.cpu.queries import make_queries, vector_queries_backward
from kgtrain.kernels.cpu.rows import accumulate, gather, scale
from kgtrain.storage.tables import Gradients, Specs

_SAMPLED_COLUMNS = 32


class _Buffers:
    """One thread's working memory."""

    def __init__(self, spec: ScoreSpec, loss: LossSettings, sizes: Sequence[int], precision: str):
        """`sizes` count the chunks, and the candidates of each."""
        self.loss, self.products = ChunkLoss(spec, loss, precision), products_in(precision)
        self.d_candidates = np.zeros((*sizes, spec.entity_dim), np.float32)
        self.d_matrix = np.zeros((spec.entity_dim, spec.relation_dim), np.float32)
        self.entities, self.projected, self.d_projected = Scratch(), Scratch(), Scratch()
        self.queries, self.d_positive, self.d_entities = Scratch(), Scratch(), Scratch()
        self.d_loops, self._d_own, self._d_columns = Scratch(), Scratch(), Scratch()
        width = spec.relation_dim
        self._columns = width if precision == FLOAT32 else min(width, _SAMPLED_COLUMNS)

    def of_matrix(self, entities: Floats, d: Floats) -> Floats:
        """The gradient of a projection, as a row of its table."""
        self.products.at_b(entities, d, self.d_matrix)
        return self.d_matrix.reshape(1, -1)

    def negative_squares(
        self, group: TripleRows, entities: Floats, queries: Floats, candidates: Floats, g: Floats
    ) -> float:
        """What Adagrad wants: the sum of mean(g²) over each triple's own gradient of the matrix.

        That takes a product for each, so at low precision a few of its columns stand for all.
        `entities` are the anchors, answers and candidates. The last answer is overwritten.
        """
        operands, total = entities[2 * len(group) - 1 :], 0.0
        d_own = self._d_own(len(operands), self._columns)
        d_columns = self._d_columns(entities.shape[1], self._columns)
        starts = group.dither.astype(float) * (queries.shape[1] - self._columns + 1)
        for i, start in enumerate(starts.astype(int).tolist()):
            own, some = slice(i, i + 1), slice(start, start + self._columns)
            rows = queries[own, some], candidates[:, some]
            self.loss.comparator.backward(*rows, g[own], d_own[:1], d_own[1:])
            operands[0] = entities[i]
            self.products.at_b(operands, d_own, d_columns)
            total += scale(d_columns, 1.0)
        return total / d_columns.size


class ProjectedLinkLoss(LinkLoss):
    """For TransR. A *group* is the triples of a chunk that share a relation, and so projections."""

    def __init__(self, settings: Settings, tables: Specs, timers: Timers, precision: str) -> None:
        super().__init__(settings, tables, timers)
        self._threads, self._span = Threads(settings.compute.num_thread), settings.batch.triples
        spec, self._own = self._spec, self._in_chunk * self._chunk  # candidates that are answers
        sizes = self._span // self._chunk, self._own + self._negatives
        self._buffers = [
            _Buffers(spec, self._loss, sizes, precision) for _ in self._threads.numbers
        ]
        self._d_anchors, self._d_answers = (matrix(self._span, spec.entity_dim) for _ in range(2))
        self._d_relations = matrix(self._span, spec.relation_dim)

    def _compute(self, span: TripleRows, shared: Chunks, out: Gradients) -> Losses:
        # With its rows claimed beforehand and a relation kept to one thread, threads never meet.
        for name in (POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS):
            out[name].reserve(span.projections.ids)
        keys = span.relations.ids * len(span) + np.arange(len(span)) // self._chunk
        order = np.argsort(keys, kind="stable")
        groups = [order[start:stop] for start, stop in pairwise(runs(keys[order]))]

        def run(thread: int) -> list[Parts]:
            own, count = self._buffers[thread], self._threads.count
            own.d_candidates.fill(0)
            mine = [at for at in groups if span.relations.ids[at[0]] % count == thread]
            return [self._group(own, span, shared[at[0] // self._chunk], at, out) for at in mine]

        positive, negative = summed(self._threads.map(run, self._threads.numbers))

        self._timers.enter("backward")
        d_candidates = np.sum([own.d_candidates for own in self._buffers], axis=0)
        if self._in_chunk:
            self._d_answers += np.concatenate(d_candidates[:, : self._own])
        penalty = self._merge(POSITIVES, span.anchors, self._d_anchors, out)
        penalty += self._merge(POSITIVES, span.answers, self._d_answers, out)
        for chunk, d in zip(shared, d_candidates, strict=True):
            penalty += self._merge(NEGATIVES, chunk.negatives, d[self._own :], out)
        penalty += self._merge(RELATION_ROWS, span.relations, self._d_relations, out)
        return Losses(positive, negative, penalty)

    def _group(
        self, work: _Buffers, span: TripleRows, shared: ChunkRows, at: Ids, out: Gradients
    ) -> Parts:
        self._timers.enter("forward")
        spec, group, size = self._spec, span.part(at), len(at)
        # One product projects them all.
        ids = np.concatenate([group.anchors.ids, group.answers.ids, shared.candidates])
        entities = work.entities(len(ids), spec.entity_dim)
        projected = work.projected(len(ids), spec.relation_dim)
        row = group.projections.part(slice(1))
        projection = row.table[row.ids[0]].reshape(work.d_matrix.shape)
        gather(span.anchors.table, ids, entities)
        work.products.a_b(entities, projection, projected)

        anchors = Rows(projected, np.arange(size))
        ends, candidates = projected[: 2 * size], projected[2 * size :]
        answers = ends[size:]
        queries = work.queries(size, spec.relation_dim)
        make_queries(spec, span.side, anchors, group.relations, queries)
        own_columns = at % self._chunk if self._in_chunk else NO_IDS
        rows = queries, projected[:size], answers, candidates
        losses, grads = work.loss(group, shared, rows, own_columns)

        self._timers.enter("backward")
        d_projected, d_positive = work.d_projected(*projected.shape), work.d_positive(*ends.shape)
        d_anchors, d_candidates = d_projected[:size], d_projected[2 * size :]
        work.loss.comparator.backward(
            queries, candidates, grads.candidates, d_anchors, d_candidates
        )
        d_projected[size : 2 * size] = d_positive[:size] = 0
        backward = partial(matched_backward, work.loss.term, queries)
        backward(answers, grads.answers, d_positive[:size], d_positive[size:], False)
        # As its own answer, an anchor cancels from the distance, and only the relation is moved.
        (loops := work.d_loops(*ends.shape)).fill(0)
        d_loops, unused = loops[:size], loops[size:]
        if self._loss.softmax:
            backward(projected[:size], grads.anchors, d_loops, unused, False)

        # The ends' gradients are opposite, so a positive's of the matrix is one outer product.
        gaps, d_gaps = entities[:size] - entities[size : 2 * size], d_positive[:size]
        squares = float((gaps**2).sum(axis=1) @ (d_gaps**2).sum(axis=1)) / projection.size
        out[POSITIVE_PROJECTIONS].add_sum(row, work.of_matrix(gaps, d_gaps), squares)
        d_matrix = work.of_matrix(entities, d_projected)
        if size == 1:
            out[NEGATIVE_PROJECTIONS].add(row, d_matrix)
        else:
            squares = work.negative_squares(group, entities, queries, candidates, grads.candidates)
            out[NEGATIVE_PROJECTIONS].add_sum(row, d_matrix, squares)
        accumulate(d_positive, d_projected[: 2 * size], True)

        accumulate(d_anchors, d_loops, True)
        vector_queries_backward(spec, span.side, anchors, group.relations, d_loops, queries)
        self._d_relations[at] = queries
        d_entities = work.d_entities(*entities.shape)
        work.products.a_bt(d_projected, projection, d_entities)
        self._d_anchors[at], self._d_answers[at] = d_entities[:size], d_entities[size : 2 * size]
        accumulate(d_entities[2 * size :], work.d_candidates[at[0] // self._chunk], True)
        return losses
