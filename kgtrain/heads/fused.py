"""The fused link head, for models whose candidates are the entities' rows as they stand."""

from functools import partial

import numpy as np

from kgtrain.arrays import Floats
from kgtrain.heads.chunk import NO_COLUMNS, ChunkLoss
from kgtrain.heads.link import RELATION_ROWS, LinkHead, Losses, Operands
from kgtrain.kernels import bilinear
from kgtrain.kernels.buffers import matrix
from kgtrain.kernels.distances import matched_backward
from kgtrain.kernels.queries import by_relation, make_queries, vector_queries_backward
from kgtrain.kernels.rows import gather
from kgtrain.kernels.threads import Threads
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.settings import BatchSettings, LossSettings
from kgtrain.store.gradients import Gradients
from kgtrain.timers import Timers


class FusedLinkHead(LinkHead):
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
        self._threads = threads
        # A chunk for each thread stays in cache. RESCAL's matrices never do, so there it is better
        # to read each of them once for the whole batch.
        whole_batch = spec.operator == "bilinear"
        self._span = (
            batch.triples if whole_batch else min(batch.triples, threads.count * self._chunk)
        )
        self._lanes = min(threads.count, self._span // self._chunk)
        self._losses = [ChunkLoss(spec, loss, bfloat16) for _ in range(self._lanes)]
        self._queries, self._d_queries = (matrix(self._span, spec.entity_dim) for _ in range(2))
        # A chunk's answers, then its negatives: in-chunk negatives are simply the whole block.
        self._entities = [matrix(2 * self._chunk, spec.entity_dim) for _ in range(self._lanes)]
        self._d_entities = [
            matrix(2 * self._chunk, spec.entity_dim) for _ in range(self._span // self._chunk)
        ]

    def _compute(self, span: Operands, out: Gradients) -> Losses:
        self._timers.enter("forward")
        queries = self._queries[: len(span)]
        make_queries(self._spec, span.side, span.anchors, span.relations, queries)
        size = self._chunk
        chunks = [span.part(slice(start, start + size)) for start in range(0, len(span), size)]
        lanes = self._threads.map(partial(self._compare, chunks), range(self._lanes))
        positive, negative = map(sum, zip(*(part for lane in lanes for part in lane), strict=True))

        d_anchors, penalty = self._queries_backward(span, out)
        for number, chunk in enumerate(chunks):
            own, d_entities = (
                d_anchors[number * size : (number + 1) * size],
                self._d_entities[number],
            )
            penalty += self._merge_entities(chunk, out, own, d_entities[:size], d_entities[size:])
        return Losses(positive, negative, penalty)

    def _compare(self, chunks: list[Operands], lane: int) -> list[tuple[float, float]]:
        """One thread's chunks, from their queries to the gradients of queries and candidates."""
        size, loss, entities = self._chunk, self._losses[lane], self._entities[lane]
        answers = entities[:size]
        candidates = slice(0 if self._in_chunk else size, None)
        own_columns = np.arange(size) if self._in_chunk else NO_COLUMNS
        losses = []
        for number in range(lane, len(chunks), self._lanes):
            self._timers.enter("forward")
            chunk, at = chunks[number], slice(number * size, (number + 1) * size)
            queries, d_queries = self._queries[at], self._d_queries[at]
            gather(*chunk.answers, answers)
            gather(*chunk.negatives, entities[size:])
            part, d_positives, d_negatives = loss(
                queries, answers, entities[candidates], chunk.weights, own_columns
            )
            losses.append(part)

            self._timers.enter("backward")
            d_entities = self._d_entities[number]
            loss.comparator.backward(
                queries, entities[candidates], d_negatives, d_queries, d_entities[candidates]
            )
            matched_backward(
                loss.term,
                queries,
                answers,
                d_positives,
                d_queries,
                d_entities[:size],
                self._in_chunk,
            )
        return losses

    def _queries_backward(self, span: Operands, out: Gradients) -> tuple[Floats, float]:
        """Merge the relations' gradients. Returns the anchors', and the relations' penalty."""
        block, d_queries = out[RELATION_ROWS], self._d_queries[: len(span)]
        if self._spec.operator != "bilinear":
            d_relations = self._queries[: len(span), : self._spec.relation_dim]  # free by now
            vector_queries_backward(
                self._spec, span.side, span.anchors, span.relations, d_queries, d_relations
            )
            return d_queries, block.add(span.relations, d_relations, self._penalty)
        d_anchors = self._queries[: len(span)]
        penalty = bilinear.backward(
            span.side == "tail",
            *span.anchors,
            *span.relations,
            *by_relation(span.relations.ids),
            d_queries,
            d_anchors,
            *self._penalty,
            *block.claim(span.relations.ids),
            block.sums,
            block.squares,
        )
        return d_anchors, penalty
