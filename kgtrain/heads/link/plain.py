"""The link loss by autograd on the plain formulas. It serves any model, slowly."""

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import OTHER_SIDE, Rows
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
    SupportLosses,
    TripleRows,
)
from kgtrain.heads.link.operators import gradient_of
from kgtrain.heads.link.sampler import ANCHOR_TYPE
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty
from kgtrain.kernels.losses import power_sum, sampled_softmax_losses, softmax_losses, triple_losses
from kgtrain.kernels.scores import compare, project, query, scored
from kgtrain.storage.tables import Gradients, Specs


class _Leaves:
    """One leaf for each occurrence of a row, since row-wise Adagrad wants their gradients apart."""

    def __init__(self) -> None:
        self._leaves: list[tuple[str, Rows, Tensor, Penalty]] = []

    def __call__(self, block: str, rows: Rows, penalty: Penalty = NO_PENALTY) -> Tensor:
        leaf = torch.from_numpy(rows.table[rows.ids]).requires_grad_()
        self._leaves.append((block, rows, leaf, penalty))
        return leaf

    def backward(self, loss: Tensor, out: Gradients) -> float:
        """Add the gradients of the loss and of the leaves' penalties, which are returned."""
        penalties = torch.zeros(())
        for _, _, leaf, (coefficient, norm, once, is_complex) in self._leaves:
            if coefficient and not once:
                penalties = penalties + coefficient * power_sum(leaf, norm, is_complex)
        (loss + penalties).backward()
        total = penalties.item()
        for block, rows, leaf, penalty in self._leaves:
            # Only the block can tell a row's first occurrence in the batch.
            rest = penalty if penalty.once else NO_PENALTY
            total += out[block].add(rows, gradient_of(leaf), rest)
        return total


class PlainLinkLoss(LinkLoss):
    def __init__(
        self, settings: Settings, tables: Specs, timers: Timers, support_losses: SupportLosses
    ) -> None:
        super().__init__(settings, tables, timers)
        self._support_losses = support_losses
        if settings.model.score.is_one_way:  # whose module may normalise by the batch
            self._span = settings.batch.triples

    def _compute(self, span: TripleRows, shared: Chunks, out: Gradients) -> Losses:
        self._timers.enter("forward")
        spec, leaves, on_ends = self._spec, _Leaves(), self._penalties[POSITIVES]
        rows = [leaves(POSITIVES, each, on_ends) for each in (span.anchors, span.answers)]
        rows.append(leaves(RELATION_ROWS, span.relations, self._penalties[RELATION_ROWS]))
        if not (spec.own or spec.projected):
            rows.append(query(spec, rows[0], rows[2], span.side))
        losses = torch.zeros(2)
        for number, chunk in enumerate(shared):
            at = slice(number * self._chunk, (number + 1) * self._chunk)
            losses = losses + self._losses(span.part(at), chunk, [r[at] for r in rows], leaves)

        self._timers.enter("backward")
        positive, negative = losses.tolist()
        return Losses(positive, negative, leaves.backward(losses.mean(), out))

    def _losses(
        self, span: TripleRows, chunk: ChunkRows, own_rows: list[Tensor], leaves: _Leaves
    ) -> Tensor:
        """A chunk's positive and negative loss."""
        spec, (anchors, answers, relations, *queries) = self._spec, own_rows
        negatives = leaves(NEGATIVES, chunk.negatives, self._penalties[NEGATIVES])

        def score(candidates: Tensor, projection_block: str) -> Tensor:
            """(size, m) scores of candidates (m, d), or of each triple's own (size, m, d)."""
            if queries:
                return compare(spec, queries[0].unsqueeze(1), candidates).squeeze(1)
            own = anchors.unsqueeze(1)
            if spec.projected:
                matrices = leaves(projection_block, span.projections)
                own, candidates = project(own, matrices), project(candidates, matrices)
            return scored(spec, own, relations.unsqueeze(1), candidates, span.side).squeeze(1)

        positive, loop = score(torch.stack([answers, anchors], 1), POSITIVE_PROJECTIONS).unbind(1)
        candidates = torch.cat([answers, negatives]) if self._in_chunk else negatives
        negative = score(candidates, NEGATIVE_PROJECTIONS)
        admitted = torch.ones(len(span), 1 + len(candidates), dtype=torch.bool)
        if span.takes is not None and chunk.types is not None:
            admitted = torch.from_numpy(span.takes[:, np.append(ANCHOR_TYPE, chunk.types)])
        if support := chunk.support:
            rows = leaves(NEGATIVES, Rows(chunk.negatives.table, support.entities.ravel()))
            losses = self._support_losses(
                score(rows.view(*support.entities.shape, -1), NEGATIVE_PROJECTIONS),
                torch.from_numpy(support.probabilities),
                negative + torch.from_numpy(chunk.logq),
                torch.from_numpy(np.hstack([support.counted, support.candidates])),
            )
            parts = losses, losses
        elif self._loss.softmax:
            ids = [*map(torch.from_numpy, (span.answers.ids, span.anchors.ids, chunk.candidates))]
            scores = positive, loop, negative + torch.from_numpy(chunk.logq)
            losses = sampled_softmax_losses(scores, ids, admitted)
            parts = losses, losses
        else:
            is_own = torch.eye(len(span), len(candidates), dtype=torch.bool) & self._in_chunk
            parts = triple_losses(self._loss, positive, negative, ~is_own & admitted[:, 1:])
        return torch.stack(parts) @ torch.from_numpy(span.weights)

    def _penalise_queries(self, batch: TripleRows, weight: float, out: Gradients) -> float:
        leaves, penalty = _Leaves(), torch.zeros(())
        for side, ends in [(batch.side, batch.anchors), (OTHER_SIDE[batch.side], batch.answers)]:
            rows = leaves(POSITIVES, ends), leaves(RELATION_ROWS, batch.relations)
            penalty = penalty + weight * query(self._spec, *rows, side).square().sum()
        leaves.backward(penalty, out)
        return penalty.item()

    def _predict_relations(self, batch: TripleRows, every: Rows, out: Gradients) -> float:
        leaves = _Leaves()
        anchors, answers = (leaves(POSITIVES, e)[:, None] for e in (batch.anchors, batch.answers))

        def score(relations: Tensor) -> Tensor:
            queries = query(self._spec, anchors, relations, batch.side)
            return compare(self._spec, queries, answers).squeeze(2)

        positive = score(leaves(RELATION_ROWS, batch.relations).unsqueeze(1)).squeeze(1)
        counted = torch.from_numpy(every.ids != batch.relations.ids[:, None])
        losses = softmax_losses(positive, score(leaves(RELATION_ROWS, every)), counted)
        loss = self._loss.relation_prediction * torch.from_numpy(batch.weights) @ losses
        leaves.backward(loss, out)
        return loss.item()
