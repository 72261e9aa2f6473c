"""The link head's loss on a whole batch at once, for autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import OTHER_SIDE, SIDES, Side
from kgtrain.heads.link.device_layout import StepLayout
from kgtrain.kernels.cuda.choice import Pairwise
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.losses import softmax_losses, triple_losses
from kgtrain.kernels.scores import bounded, matched, project, query


class DeviceLoss:
    """Triples are shaped (C, m): by chunk. The penalties on rows are left to the merge."""

    def __init__(
        self, settings: Settings, layout: StepLayout, pairwise: Pairwise, device: Device
    ) -> None:
        self._spec, self._loss = ScoreSpec.of(settings.model), settings.loss
        self._layout, self._pairwise = layout, pairwise
        self._in_chunk, chunk = settings.batch.neg_deg_sample, settings.batch.chunk
        self._zero = device.zeros()
        if not self._loss.softmax:
            shape = chunk, layout.negatives + chunk * self._in_chunk
            self._counted = ~(torch.eye(*shape, device=device.place).bool() & self._in_chunk)

    def losses(
        self, turn: int, rows: Mapping[str, Tensor], ids: Mapping[str, Tensor], floats: Tensor
    ) -> Tensor:
        """(4,): the positive, the negative and the relation loss, and the penalty on queries."""
        size, chunks, loss = self._layout.triples, self._layout.chunks, self._loss
        side: Side = "tail" if self._spec.inverse else SIDES[turn]
        weights, shifts = floats[:size] / size, floats[size:].view(chunks, 1, -1)
        anchors, answers, candidates = self._ends(rows[ENTITIES])
        relations = rows[RELATIONS]
        if loss.relation_prediction:
            relations, every = relations.split([size, len(relations) - size])
        relations = relations.unflatten(0, (chunks, -1))

        if self._spec.projected:
            scores = self._projected(side, anchors, answers, candidates, relations, rows)
        else:
            queries = query(self._spec, anchors, relations, side)
            scores = [
                matched(self._spec.comparator, queries, answers),
                self._pairwise(self._spec.comparator, queries, candidates),
            ]
            if loss.softmax:
                scores.append(matched(self._spec.comparator, queries, anchors))
        positive, negative, *loop = (bounded(self._spec, each) for each in scores)
        if loss.softmax:
            parts = [weights @ self._softmax(ids, positive, negative + shifts, loop[0])] * 2
        else:
            both = triple_losses(loss, positive, negative, self._counted)
            parts = [weights @ each.flatten() for each in both]

        relation_loss = penalty = self._zero
        if loss.relation_prediction:
            heads, tails = (anchors, answers) if side == "tail" else (answers, anchors)
            surprises = self._relation_losses(heads, tails, every, ids[RELATIONS])
            relation_loss = loss.relation_prediction * (weights @ surprises)
        if loss.regularizer == "DURA":
            back = query(self._spec, answers, relations, OTHER_SIDE[side])
            weight = loss.regularization_coef / size * self._spec.dura_weights[1]
            penalty = weight * (queries.square().sum() + back.square().sum())
        return torch.stack([*parts, relation_loss, penalty])

    def _ends(self, entities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows or ids: the anchors (C, m, ...), the answers, and the candidates (C, n, ...)."""
        size, chunks = self._layout.triples, self._layout.chunks
        parts = entities.split([size, size, len(entities) - 2 * size])
        anchors, answers, negatives = (p.unflatten(0, (chunks, len(p) // chunks)) for p in parts)
        return anchors, answers, torch.cat([answers, negatives], 1) if self._in_chunk else negatives

    def _projected(
        self,
        side: Side,
        anchors: Tensor,
        answers: Tensor,
        candidates: Tensor,
        relations: Tensor,
        rows: Mapping[str, Tensor],
    ) -> list[Tensor]:
        """Each triple sees candidates of its own, so there are no pairs for a kernel to share."""
        matrices = rows[PROJECTIONS].unflatten(0, (2, self._layout.chunks, -1)).unbind()
        scores = []
        for others, matrix in zip(
            (torch.stack([answers, anchors], 2), candidates.unsqueeze(1)), matrices, strict=True
        ):
            own = project(anchors.unsqueeze(2), matrix)
            queries = query(self._spec, own, relations.unsqueeze(2), side)
            scores.append(matched(self._spec.comparator, queries, project(others, matrix)))
        positive, loop = scores[0].unbind(2)
        return [positive, scores[1], loop]

    def _softmax(
        self, ids: Mapping[str, Tensor], positive: Tensor, negative: Tensor, loop: Tensor
    ) -> Tensor:
        """A triple's answer and anchor count once each, whether or not they were drawn."""
        anchors, answers, candidates = self._ends(ids[ENTITIES])
        anchors, answers, candidates = anchors[..., None], answers[..., None], candidates[:, None]
        counted = [anchors != answers, (candidates != anchors) & (candidates != answers)]
        rivals = torch.cat([loop[..., None], negative], -1)
        return softmax_losses(positive, rivals, torch.cat(counted, -1)).flatten()

    def _relation_losses(self, heads: Tensor, tails: Tensor, every: Tensor, ids: Tensor) -> Tensor:
        # These models' scores are linear in the relation, and this is its coefficient.
        queries = query(self._spec, tails, heads, "head").flatten(0, 1)
        scores = bounded(self._spec, self._pairwise("dot", queries[None], every[None])[0])
        is_true = ids[: len(queries), None] == ids[len(queries) :]
        return scores.logsumexp(-1) - (scores * is_true).sum(-1)
