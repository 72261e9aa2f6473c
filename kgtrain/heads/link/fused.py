"""The link loss by the CPU's kernels: for candidates as they stand, and for projected ones."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from kgtrain.config.options import LossSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import NO_IDS, OTHER_SIDE, Floats, Ids, Rows, runs
from kgtrain.core.timers import Timers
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
from kgtrain.heads.link.sampler import ANCHOR_TYPE
from kgtrain.kernels.buffers import Scratch, Threads, matrix
from kgtrain.kernels.cpu import comparators
from kgtrain.kernels.cpu.distances import matched, matched_backward
from kgtrain.kernels.cpu.losses import (
    ABSENT,
    loss_and_gradient,
    mask,
    mask_types,
    sampled_backward,
    softmax_and_gradient,
)
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.queries import (
    by_relation,
    make_queries,
    matrices_backward,
    vector_queries_backward,
)
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty, accumulate, gather, scale
from kgtrain.storage.tables import GradientBlock, Gradients, Specs

Parts = tuple[float, float]  # the positive and the negative loss


class ScoreGradients(NamedTuple):
    """The gradients of a chunk's scores."""

    answers: Floats  # (m,)
    anchors: Floats  # (m,): of each triple with its anchor for an answer. Only a softmax has them.
    candidates: Floats  # (m, n)


class ChunkLoss:
    """Scores a chunk, and leaves the gradients of those scores. One serves one thread."""

    def __init__(self, spec: ScoreSpec, loss: LossSettings, bfloat16: bool) -> None:
        self.comparator = comparators.for_training(spec, bfloat16)
        self.term = comparators.TERMS[spec.comparator]
        self._spec, self._softmax = spec, loss.softmax
        self._samples = loss.gradient_samples if loss.softmax else 0
        temperature = loss.adversarial_temperature if loss.neg_adversarial_sampling else 0.0
        self._loss = loss.hinge, float(loss.margin), loss.pairwise, float(temperature)
        self._own, self._negatives = Scratch(), Scratch()

    def __call__(
        self, triples: TripleRows, shared: ChunkRows, rows: Sequence[Floats], own_columns: Ids
    ) -> tuple[Parts, ScoreGradients]:
        """Returns the (positive, negative) losses, and the gradients of the scores.

        rows: the queries, anchors and answers (m, d), and the candidates (n, d), among which answer
        i is at `own_columns[i]`, or that is NO_IDS.
        """
        queries, anchors, answers, candidates = rows
        spec, own = self._spec, self._own(2, len(queries))
        scores = ScoreGradients(own[0], own[1], self._negatives(len(queries), len(candidates)))
        matched(self.term, queries, answers, spec.offset, scores.answers)
        if self._softmax:
            matched(self.term, queries, anchors, spec.offset, scores.anchors)
        self.comparator.forward(queries, candidates, scores.candidates)

        clamped = []
        if math.isfinite(spec.model.limit):
            clamped = [(part, np.abs(part) > spec.model.limit) for part in scores]
        for part, _ in clamped:
            comparators.clamp(part, spec.model.limit)
        if triples.takes is not None and shared.types is not None:
            mask_types(scores.candidates, triples.takes, shared.types)
            scores.anchors[~triples.takes[:, ANCHOR_TYPE]] = ABSENT
        if self._softmax:
            loss = _softmax(triples, shared, scores)
            losses = loss, loss
        else:
            losses = loss_and_gradient(
                scores.answers, scores.candidates, triples.weights, own_columns, *self._loss
            )
        for gradients, outside in clamped:
            gradients[outside] = 0
        return losses, scores

    def backward(
        self, triples: TripleRows, q: Floats, c: Floats, grads: Floats, dq: Floats, dc: Floats
    ) -> None:
        """Write the gradients of the last call's queries and candidates, from their scores'."""
        if self._samples:
            sampled_backward(self._samples, triples.dither, q, c, grads, dq, dc)
        else:
            self.comparator.backward(q, c, grads, dq, dc)


def _softmax(triples: TripleRows, shared: ChunkRows, scores: ScoreGradients) -> float:
    """A triple's answer and anchor count once each, whether or not they were drawn."""
    order = np.argsort(shared.candidates, kind="stable")
    ordered = shared.candidates[order]
    for ids in (triples.answers.ids, triples.anchors.ids):
        bounds = np.searchsorted(ordered, ids), np.searchsorted(ordered, ids, side="right")
        mask(scores.candidates, order, *bounds)
    scores.anchors[triples.anchors.ids == triples.answers.ids] = ABSENT
    return softmax_and_gradient(*scores, shared.logq, triples.weights)


def _summed(by_thread: list[list[Parts]]) -> Parts:
    positive, negative = map(sum, zip(*chain(*by_thread), strict=True))
    return positive, negative


class FusedLinkLoss(LinkLoss):
    def __init__(self, settings: Settings, tables: Specs, timers: Timers, bfloat16: bool) -> None:
        super().__init__(settings, tables, timers)
        spec, triples, size = self._spec, settings.batch.triples, self._chunk
        # A chunk for each thread stays in cache. RESCAL's matrices never do, so there it is better
        # to read each of them once for the whole batch.
        self._threads = threads = Threads(min(settings.compute.num_thread, triples // size))
        self._span = triples if spec.model.has_matrices else threads.count * size
        self._losses = [ChunkLoss(spec, self._loss, bfloat16) for _ in threads.numbers]
        self._queries, self._d_queries = (matrix(self._span, spec.entity_dim) for _ in range(2))
        # A chunk's anchors, answers and negatives, so in-chunk negatives are just a longer run.
        shape = 2 * size + self._negatives, spec.entity_dim
        self._entities = [matrix(*shape) for _ in threads.numbers]
        self._d_entities = [matrix(*shape) for _ in range(self._span // size)]

        softmax = LossSettings(loss_genre="Softmax", gradient_samples=self._loss.gradient_samples)
        self._relation_loss = ChunkLoss(spec, softmax, bfloat16)
        self._by_triple = [Scratch() for _ in range(4)]
        self._by_relation = [Scratch() for _ in range(2)]

    def _compute(self, span: TripleRows, shared: Chunks, out: Gradients) -> Losses:
        self._timers.enter("forward")
        queries = self._queries[: len(span)]
        make_queries(self._spec, span.side, span.anchors, span.relations, queries)
        size = self._chunk
        chunks = [span.part(slice(start, start + size)) for start in range(0, len(span), size)]
        compare = partial(self._compare, chunks, shared)
        losses = _summed(self._threads.map(compare, self._threads.numbers))
        return Losses(*losses, self._merge_span(span, chunks, shared, out))

    def _merge_span(
        self, span: TripleRows, chunks: list[TripleRows], shared: Chunks, out: Gradients
    ) -> float:
        """From the gradients of the queries and candidates on. Returns the penalty."""
        queries, d_queries = self._queries[: len(span)], self._d_queries[: len(span)]
        on_relations, size = self._penalties[RELATION_ROWS], self._chunk
        d_anchors, penalty = self._queries_backward(span, d_queries, queries, on_relations, out)
        for number, chunk in enumerate(chunks):
            own, d = d_anchors[number * size : (number + 1) * size], self._d_entities[number]
            penalty += self._merge(POSITIVES, chunk.anchors, own, out)
            penalty += self._merge(POSITIVES, chunk.answers, d[size : 2 * size], out)
            penalty += self._merge(NEGATIVES, shared[number].negatives, d[2 * size :], out)
            if self._loss.softmax and not shared[number].support:  # which has the anchor
                out[POSITIVES].add(chunk.anchors, d[:size])
        return penalty

    def _compare(self, chunks: list[TripleRows], shared: Chunks, thread: int) -> list[Parts]:
        """One thread's chunks, from their queries to the gradients of queries and candidates."""
        size, loss, entities = self._chunk, self._losses[thread], self._entities[thread]
        anchors, answers = entities[:size], entities[size : 2 * size]
        candidates = slice(size if self._in_chunk else 2 * size, None)
        own_columns = np.arange(size) if self._in_chunk else NO_IDS
        losses = []
        for number in range(thread, len(chunks), self._threads.count):
            self._timers.enter("forward")
            chunk, at = chunks[number], slice(number * size, (number + 1) * size)
            queries, d_queries = self._queries[at], self._d_queries[at]
            if self._loss.softmax:
                gather(*chunk.anchors, anchors)
            gather(*chunk.answers, answers)
            gather(*shared[number].negatives, entities[2 * size :])
            rows = queries, anchors, answers, entities[candidates]
            part, grads = loss(chunk, shared[number], rows, own_columns)
            losses.append(part)

            self._timers.enter("backward")
            d = self._d_entities[number]
            loss.backward(chunk, queries, rows[-1], grads.candidates, d_queries, d[candidates])
            backward = partial(matched_backward, loss.term, queries)
            backward(answers, grads.answers, d_queries, d[size : 2 * size], self._in_chunk)
            if self._loss.softmax:
                backward(anchors, grads.anchors, d_queries, d[:size], False)
        return losses

    def _queries_backward(
        self, span: TripleRows, d_queries: Floats, spare: Floats, penalty: Penalty, out: Gradients
    ) -> tuple[Floats, float]:
        """Merge the relations' gradients. Returns the anchors', and the relations' penalty."""
        side, anchors, relations = span.side, span.anchors, span.relations
        block = out[RELATION_ROWS]
        if not self._spec.model.has_matrices:
            d_relations = spare[:, : self._spec.relation_dim]
            vector_queries_backward(self._spec, side, anchors, relations, d_queries, d_relations)
            return d_queries, block.add(relations, d_relations, penalty)
        rows = side == "tail", *anchors, *relations, *by_relation(relations.ids)
        merged = *penalty[:2], *block.claim(relations.ids), block.sums, block.squares
        return spare, matrices_backward(*rows, d_queries, spare, *merged)

    def _penalise_queries(self, batch: TripleRows, weight: float, out: Gradients) -> float:
        queries, spare = (each(len(batch), self._spec.entity_dim) for each in self._by_triple[:2])
        penalty = 0.0
        for each in batch, replace(batch, side=OTHER_SIDE[batch.side], anchors=batch.answers):
            make_queries(self._spec, each.side, each.anchors, each.relations, queries)
            penalty += weight * scale(queries, 2 * weight)
            d_anchors, _ = self._queries_backward(each, queries, spare, NO_PENALTY, out)
            out[POSITIVES].add(each.anchors, d_anchors)
        return penalty

    def _predict_relations(self, batch: TripleRows, every: Rows, out: Gradients) -> float:
        """A score is linear in its relation, so its gradient there is a query for relations."""
        self._timers.enter("forward")
        spec, loss, side = self._spec, self._relation_loss, batch.side
        pairs, d_pairs, rows, d_rows = (s(len(batch), spec.entity_dim) for s in self._by_triple)
        relations, d_relations = (s(len(every.ids), spec.entity_dim) for s in self._by_relation)
        gather(*batch.answers, rows)
        vector_queries_backward(spec, side, batch.anchors, batch.relations, rows, pairs)
        gather(*batch.relations, rows)
        gather(*every, relations)
        weights = batch.weights * np.float32(self._loss.relation_prediction)
        asked = replace(batch, anchors=batch.relations, answers=batch.relations, weights=weights)
        shared = ChunkRows(every, every.ids, np.zeros(len(every.ids), np.float32))
        (value, _), grads = loss(asked, shared, (pairs, rows, rows, relations), NO_IDS)

        self._timers.enter("backward")
        loss.backward(batch, pairs, relations, grads.candidates, d_pairs, d_relations)
        matched_backward(loss.term, pairs, rows, grads.answers, d_pairs, d_rows, False)
        out[RELATION_ROWS].add(batch.relations, d_rows)
        out[RELATION_ROWS].add(every, d_relations)
        # And with d_pairs for its relation, each end's gradient is the query from the other end.
        mixed = Rows(d_pairs, np.arange(len(batch)))
        make_queries(spec, side, batch.anchors, mixed, d_rows)
        out[POSITIVES].add(batch.answers, d_rows)
        make_queries(spec, OTHER_SIDE[side], batch.answers, mixed, d_rows)
        out[POSITIVES].add(batch.anchors, d_rows)
        return value


class _Buffers:
    """One thread's working memory."""

    def __init__(self, spec: ScoreSpec, loss: LossSettings, sizes: Sequence[int], bfloat16: bool):
        """`sizes` count the chunks, and the candidates of each."""
        self.loss, self.products = ChunkLoss(spec, loss, bfloat16), Products(bfloat16)
        self.d_candidates = np.zeros((*sizes, spec.entity_dim), np.float32)
        self.d_matrix = np.zeros((spec.entity_dim, spec.relation_dim), np.float32)
        self.entities, self.projected, self.d_projected = Scratch(), Scratch(), Scratch()
        self.queries, self.d_own = Scratch(), Scratch()
        self.d_entities, self.d_loops = Scratch(), Scratch()

    def add_matrix(self, entities: Floats, d: Floats, row: Rows, block: GradientBlock) -> None:
        self.products.at_b(entities, d, self.d_matrix)
        block.add(row, self.d_matrix.reshape(1, -1))


class ProjectedLinkLoss(LinkLoss):
    """For TransR. A *group* is the triples of a chunk that share a relation, and so projections."""

    def __init__(self, settings: Settings, tables: Specs, timers: Timers, bfloat16: bool) -> None:
        super().__init__(settings, tables, timers)
        self._threads, self._span = Threads(settings.compute.num_thread), settings.batch.triples
        spec, self._own = self._spec, self._in_chunk * self._chunk  # candidates that are answers
        sizes = self._span // self._chunk, self._own + self._negatives
        self._buffers = [_Buffers(spec, self._loss, sizes, bfloat16) for _ in self._threads.numbers]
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

        positive, negative = _summed(self._threads.map(run, self._threads.numbers))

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
        answers, candidates = projected[size : 2 * size], projected[2 * size :]
        queries = work.queries(size, spec.relation_dim)
        make_queries(spec, span.side, anchors, group.relations, queries)
        own_columns = at % self._chunk if self._in_chunk else NO_IDS
        rows = queries, projected[:size], answers, candidates
        losses, grads = work.loss(group, shared, rows, own_columns)

        self._timers.enter("backward")
        d_projected = work.d_projected(*projected.shape)
        d_projected[:size] = 0
        d_anchors, d_answers = d_projected[:size], d_projected[size : 2 * size]
        backward = partial(matched_backward, work.loss.term, queries)
        backward(answers, grads.answers, d_anchors, d_answers, False)
        # As its own answer, an anchor cancels from the distance, and only the relation is moved.
        d_loops, unused = np.split(work.d_loops(2 * size, spec.relation_dim), 2)
        d_loops[:] = 0
        if self._loss.softmax:
            backward(projected[:size], grads.anchors, d_loops, unused, False)
        # Adagrad wants each triple's own gradient of the matrix, from each pass. For the negative
        # pass, the triple's anchor is put just before the candidates, to join their product.
        operands = entities[2 * size - 1 :]
        d_own = work.d_own(len(candidates) + 1, spec.relation_dim)
        for pair in (slice(i, 2 * size, size) for i in range(size)):
            work.add_matrix(entities[pair], d_projected[pair], row, out[POSITIVE_PROJECTIONS])
        for i in range(size):
            query, d_scores = queries[i : i + 1], grads.candidates[i : i + 1]
            work.loss.comparator.backward(query, candidates, d_scores, d_own[:1], d_own[1:])
            operands[0] = entities[i]
            work.add_matrix(operands, d_own, row, out[NEGATIVE_PROJECTIONS])
            d_anchors[i] += d_own[0]
            accumulate(d_own[1:], d_projected[2 * size :], i > 0)

        accumulate(d_anchors, d_loops, True)
        vector_queries_backward(spec, span.side, anchors, group.relations, d_loops, queries)
        self._d_relations[at] = queries
        d_entities = work.d_entities(*entities.shape)
        work.products.a_bt(d_projected, projection, d_entities)
        self._d_anchors[at], self._d_answers[at] = d_entities[:size], d_entities[size : 2 * size]
        accumulate(d_entities[2 * size :], work.d_candidates[at[0] // self._chunk], True)
        return losses
