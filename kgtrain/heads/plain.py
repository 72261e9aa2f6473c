"""The link head by autograd on the plain formulas. It serves any model, slowly."""

import torch
from torch import Tensor

from kgtrain.arrays import Rows
from kgtrain.heads.link import (
    NEGATIVE_PROJECTIONS,
    NEGATIVES,
    POSITIVE_PROJECTIONS,
    POSITIVES,
    RELATION_ROWS,
    LinkHead,
    Losses,
    Operands,
)
from kgtrain.scoring.losses import penalty, triple_losses
from kgtrain.scoring.scores import compare, project, query
from kgtrain.store.gradients import Gradients


class PlainLinkHead(LinkHead):
    def _compute(self, span: Operands, out: Gradients) -> Losses:
        self._timers.enter("forward")
        spec, size = self._spec, len(span)
        # One leaf for each occurrence of a row, since Adagrad wants their gradients apart.
        leaves: list[tuple[str, Rows, Tensor]] = []

        def leaf(block: str, rows: Rows) -> Tensor:
            leaves.append((block, rows, torch.from_numpy(rows.table[rows.ids]).requires_grad_()))
            return leaves[-1][2]

        anchors, answers = leaf(POSITIVES, span.anchors), leaf(POSITIVES, span.answers)
        negatives, relations = leaf(NEGATIVES, span.negatives), leaf(RELATION_ROWS, span.relations)

        def score(candidates: Tensor, projection_block: str) -> Tensor:
            """(size, m) scores of candidates (m, d), or of each triple's own (size, m, d)."""
            own = anchors.unsqueeze(1)
            if spec.projected:
                matrices = leaf(projection_block, span.projections)
                own, candidates = project(own, matrices), project(candidates, matrices)
            queries = query(spec, own, relations.unsqueeze(1), span.side)
            return compare(spec, queries, candidates).squeeze(1)

        positive = score(answers.unsqueeze(1), POSITIVE_PROJECTIONS).squeeze(1)
        candidates = torch.cat([answers, negatives]) if self._in_chunk else negatives
        negative = score(candidates, NEGATIVE_PROJECTIONS)
        is_own = torch.eye(size, len(candidates), dtype=torch.bool) & self._in_chunk
        weights = torch.from_numpy(span.weights)
        parts = triple_losses(self._loss, positive, negative, ~is_own)
        positive_loss, negative_loss = (weights @ part for part in parts)
        # Positive entities are penalised once a batch, which only their block can tell.
        row_penalty = penalty(self._loss, negatives) + penalty(self._loss, relations)

        self._timers.enter("backward")
        total = (positive_loss + negative_loss) / 2 + row_penalty
        gradients = torch.autograd.grad(total, [tensor for _, _, tensor in leaves])
        penalties = row_penalty.item()
        for (block, rows, _), gradient in zip(leaves, gradients, strict=True):
            extra = [self._penalty] if block == POSITIVES else []
            penalties += out[block].add(rows, gradient.contiguous().numpy(), *extra)
        return Losses(positive_loss.item(), negative_loss.item(), penalties)
