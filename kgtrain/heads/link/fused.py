"""The link loss by the CPU's kernels: for candidates as they stand, and for projected ones."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from kgtrain.config.options import LossSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import NO_IDS, OTHER_SIDE, Floats, Ids, Rows
from kgtrain.core.timers import Timers
from kgtrain.heads.link.loss import (
    NEGATIVES,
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
from kgtrain.kernels.cpu.matrices import Runs
from kgtrain.kernels.cpu.queries import make_queries, vector_queries_backward
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty, gather, scale
from kgtrain.storage.tables import Gradients, Specs

Parts = tuple[float, float]  # the positive and the negative loss
_FLOATS_IN_CACHE = 1 << 17  # of RESCAL's matrices, beside as many of their gradients


class ScoreGradients(NamedTuple):
    """The gradients of a chunk's scores."""

    answers: Floats  # (m,)
    anchors: Floats  # (m,): of each triple with its anchor for an answer. Only a softmax has them.
    candidates: Floats  # (m, n)


class ChunkLoss:
    """Scores a chunk, and leaves the gradients of those scores. One serves one thread."""

    def __init__(self, spec: ScoreSpec, loss: LossSettings, precision: str) -> None:
        self.comparator = comparators.for_training(spec, precision)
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
    mask(scores.candidates, shared.candidates, triples.answers.ids, triples.anchors.ids)
    scores.anchors[triples.anchors.ids == triples.answers.ids] = ABSENT
    return softmax_and_gradient(*scores, shared.logq, triples.weights)


def summed(by_thread: list[list[Parts]]) -> Parts:
    positive, negative = map(sum, zip(*chain(*by_thread), strict=True))
    return positive, negative


class FusedLinkLoss(LinkLoss):
    def __init__(self, settings: Settings, tables: Specs, timers: Timers, precision: str) -> None:
        super().__init__(settings, tables, timers)
        spec, triples, size = self._spec, settings.batch.triples, self._chunk
        # A chunk for each thread stays in cache. RESCAL's matrices never do, so there it is better
        # to read each of them once for the whole batch.
        self._threads = threads = Threads(min(settings.compute.num_thread, triples // size))
        is_whole = spec.model.has_matrices or spec.has_module  # which may normalise by the batch
        self._span = triples if is_whole else threads.count * size
        self._operator = None
        if not spec.model.fused:
            from kgtrain.heads.link.operators import AutogradOperator

            self._operator = AutogradOperator(spec)
        self._losses = [ChunkLoss(spec, self._loss, precision) for _ in threads.numbers]
        self._queries, self._d_queries = (matrix(self._span, spec.query_dim) for _ in range(2))
        # A chunk's anchors, answers and negatives, so in-chunk negatives are just a longer run.
        shape = 2 * size + self._negatives, spec.entity_dim
        self._entities = [matrix(*shape) for _ in threads.numbers]
        self._d_entities = [matrix(*shape) for _ in range(self._span // size)]

        softmax = LossSettings(loss_genre="Softmax", gradient_samples=self._loss.gradient_samples)
        self._relation_loss = ChunkLoss(spec, softmax, precision)
        self._by_triple = [Scratch() for _ in range(4)]
        self._by_relation = [Scratch() for _ in range(2)]

    def _compute(self, span: TripleRows, shared: Chunks, out: Gradients) -> Losses:
        self._timers.enter("forward")
        queries = self._queries[: len(span)]
        self._make_queries(span, queries)
        size = self._chunk
        chunks = [span.part(slice(start, start + size)) for start in range(0, len(span), size)]
        compare = partial(self._compare, chunks, shared)
        losses = summed(self._threads.map(compare, self._threads.numbers))
        return Losses(*losses, self._merge_span(span, chunks, shared, out))

    def _make_queries(self, span: TripleRows, out: Floats) -> None:
        make = self._operator.forward if self._operator else partial(make_queries, self._spec)
        make(span.side, span.anchors, span.relations, out)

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
                out[self._ends].add(chunk.anchors, d[:size])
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
        if self._operator:
            d_anchors, d_relations = self._operator.backward(d_queries)
            return d_anchors, block.add(relations, d_relations, penalty)
        if not self._spec.model.has_matrices:
            d_relations = spare[:, : self._spec.relation_dim]
            vector_queries_backward(self._spec, side, anchors, relations, d_queries, d_relations)
            return d_queries, block.add(relations, d_relations, penalty)
        runs, value = Runs(side, anchors, relations), 0.0
        # A span is the whole batch, so only DURA has more gradients to come for its matrices.
        apply = None if self._loss.regularizer == "DURA" else block.apply_early
        size = max(1, _FLOATS_IN_CACHE // block.spec.width) if apply else len(runs.relations)
        d_sorted = runs.sorted(d_queries)
        for first in range(0, len(runs.relations), size):
            merged = *block.claim(runs.relations[first : first + size]), block.sums, block.squares
            value += runs.backward(first, d_sorted, penalty, *merged)
            if apply:
                apply()
        runs.copy_results(spare)
        return spare, value

    def _penalise_queries(self, batch: TripleRows, weight: float, out: Gradients) -> float:
        queries, spare = (each(len(batch), self._spec.entity_dim) for each in self._by_triple[:2])
        penalty = 0.0
        for each in batch, replace(batch, side=OTHER_SIDE[batch.side], anchors=batch.answers):
            self._make_queries(each, queries)
            penalty += weight * scale(queries, 2 * weight)
            d_anchors, _ = self._queries_backward(each, queries, spare, NO_PENALTY, out)
            out[self._ends].add(each.anchors, d_anchors)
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
        out[self._ends].add(batch.answers, d_rows)
        make_queries(spec, OTHER_SIDE[side], batch.answers, mixed, d_rows)
        out[self._ends].add(batch.anchors, d_rows)
        return value
