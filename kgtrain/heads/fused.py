"""The fused link head, for models whose candidates are the entities' rows as they stand."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from kgtrain.arrays import OTHER_SIDE, Floats, Rows, Side
from kgtrain.heads.chunk import NO_COLUMNS, ChunkLoss
from kgtrain.heads.link import (
    NEGATIVES,
    POSITIVES,
    RELATION_ROWS,
    LinkHead,
    Losses,
    Operands,
    Shared,
)
from kgtrain.kernels import bilinear
from kgtrain.kernels.buffers import Scratch, matrix
from kgtrain.kernels.distances import matched_backward
from kgtrain.kernels.queries import by_relation, make_queries, vector_queries_backward
from kgtrain.kernels.rows import gather, scale
from kgtrain.kernels.threads import Threads
from kgtrain.options import LossSettings
from kgtrain.scoring.spec import TableSpec
from kgtrain.settings import Settings
from kgtrain.store.gradients import NO_PENALTY, Gradients, Penalty
from kgtrain.timers import Timers


class FusedLinkHead(LinkHead):
    def __init__(
        self, settings: Settings, tables: Mapping[str, TableSpec], timers: Timers, bfloat16: bool
    ) -> None:
        super().__init__(settings, tables, timers)
        spec, triples, size = self._spec, settings.batch.triples, self._chunk
        self._threads = Threads(settings.compute.num_thread)
        # A chunk for each thread stays in cache. RESCAL's matrices never do, so there it is better
        # to read each of them once for the whole batch.
        whole_batch = spec.model.has_matrices
        self._span = triples if whole_batch else min(triples, self._threads.count * size)
        self._lanes = min(self._threads.count, self._span // size)
        self._losses = [ChunkLoss(spec, self._loss, bfloat16) for _ in range(self._lanes)]
        self._queries, self._d_queries = (matrix(self._span, spec.entity_dim) for _ in range(2))
        # A chunk's anchors, answers and negatives, so in-chunk negatives are just a longer run.
        shape = 2 * size + self._negatives, spec.entity_dim
        self._entities = [matrix(*shape) for _ in range(self._lanes)]
        self._d_entities = [matrix(*shape) for _ in range(self._span // size)]

        softmax = LossSettings(loss_genre="Softmax", gradient_samples=self._loss.gradient_samples)
        self._relation_loss = ChunkLoss(spec, softmax, bfloat16)
        self._by_triple = [Scratch() for _ in range(4)]
        self._by_relation = [Scratch() for _ in range(2)]

    def _compute(self, span: Operands, shared: list[Shared], out: Gradients) -> Losses:
        self._timers.enter("forward")
        queries = self._queries[: len(span)]
        make_queries(self._spec, span.side, span.anchors, span.relations, queries)
        size = self._chunk
        chunks = [span.part(slice(start, start + size)) for start in range(0, len(span), size)]
        lanes = self._threads.map(partial(self._compare, chunks, shared), range(self._lanes))
        positive, negative = map(sum, zip(*(part for lane in lanes for part in lane), strict=True))

        d_anchors, penalty = self._queries_backward(
            *(span.side, span.anchors, span.relations, self._d_queries[: len(span)], queries),
            *(self._penalties[RELATION_ROWS], out),
        )
        for number, chunk in enumerate(chunks):
            own, d = d_anchors[number * size : (number + 1) * size], self._d_entities[number]
            penalty += self._merge(POSITIVES, chunk.anchors, own, out)
            penalty += self._merge(POSITIVES, chunk.answers, d[size : 2 * size], out)
            penalty += self._merge(NEGATIVES, shared[number].negatives, d[2 * size :], out)
            if self._loss.softmax:
                out[POSITIVES].add(chunk.anchors, d[:size])
        return Losses(positive, negative, penalty)

    def _compare(
        self, chunks: list[Operands], shared: list[Shared], lane: int
    ) -> list[tuple[float, float]]:
        """One thread's chunks, from their queries to the gradients of queries and candidates."""
        size, loss, entities = self._chunk, self._losses[lane], self._entities[lane]
        anchors, answers = entities[:size], entities[size : 2 * size]
        candidates = slice(size if self._in_chunk else 2 * size, None)
        own_columns = np.arange(size) if self._in_chunk else NO_COLUMNS
        losses = []
        for number in range(lane, len(chunks), self._lanes):
            self._timers.enter("forward")
            chunk, at = chunks[number], slice(number * size, (number + 1) * size)
            queries, d_queries = self._queries[at], self._d_queries[at]
            if self._loss.softmax:
                gather(*chunk.anchors, anchors)
            gather(*chunk.answers, answers)
            gather(*shared[number].negatives, entities[2 * size :])
            part, slopes = loss(
                chunk, shared[number], queries, anchors, answers, entities[candidates], own_columns
            )
            losses.append(part)

            self._timers.enter("backward")
            d = self._d_entities[number]
            loss.backward(
                chunk, queries, entities[candidates], slopes.candidates, d_queries, d[candidates]
            )
            backward = partial(matched_backward, loss.term, queries)
            backward(answers, slopes.answers, d_queries, d[size : 2 * size], self._in_chunk)
            if self._loss.softmax:
                backward(anchors, slopes.anchors, d_queries, d[:size], False)
        return losses

    def _queries_backward(
        self,
        side: Side,
        anchors: Rows,
        relations: Rows,
        d_queries: Floats,
        spare: Floats,
        penalty: Penalty,
        out: Gradients,
    ) -> tuple[Floats, float]:
        """Merge the relations' gradients. Returns the anchors', and the relations' penalty."""
        block = out[RELATION_ROWS]
        if not self._spec.model.has_matrices:
            d_relations = spare[:, : self._spec.relation_dim]
            vector_queries_backward(self._spec, side, anchors, relations, d_queries, d_relations)
            return d_queries, block.add(relations, d_relations, penalty)
        return spare, bilinear.backward(
            side == "tail",
            *anchors,
            *relations,
            *by_relation(relations.ids),
            d_queries,
            spare,
            penalty.coefficient,
            penalty.norm,
            *block.claim(relations.ids),
            block.sums,
            block.squares,
        )

    def _penalise_queries(self, batch: Operands, weight: float, out: Gradients) -> float:
        queries, spare = (each(len(batch), self._spec.entity_dim) for each in self._by_triple[:2])
        penalty = 0.0
        for side, ends in [(batch.side, batch.anchors), (OTHER_SIDE[batch.side], batch.answers)]:
            make_queries(self._spec, side, ends, batch.relations, queries)
            penalty += weight * scale(queries, 2 * weight)
            d_ends, _ = self._queries_backward(
                side, ends, batch.relations, queries, spare, NO_PENALTY, out
            )
            out[POSITIVES].add(ends, d_ends)
        return penalty

    def _predict_relations(self, batch: Operands, every: Rows, out: Gradients) -> float:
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
        shared = Shared(every, every.ids, np.zeros(len(every.ids), np.float32))
        (value, _), slopes = loss(asked, shared, pairs, rows, rows, relations, NO_COLUMNS)

        self._timers.enter("backward")
        loss.backward(batch, pairs, relations, slopes.candidates, d_pairs, d_relations)
        matched_backward(loss.term, pairs, rows, slopes.answers, d_pairs, d_rows, False)
        out[RELATION_ROWS].add(batch.relations, d_rows)
        out[RELATION_ROWS].add(every, d_relations)
        # And with d_pairs for its relation, each end's gradient is the query from the other end.
        mixed = Rows(d_pairs, np.arange(len(batch)))
        make_queries(spec, side, batch.anchors, mixed, d_rows)
        out[POSITIVES].add(batch.answers, d_rows)
        make_queries(spec, OTHER_SIDE[side], batch.answers, mixed, d_rows)
        out[POSITIVES].add(batch.anchors, d_rows)
        return value
