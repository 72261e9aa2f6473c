"""The link head's step on a device. It reads nothing back, so it can be replayed."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import OTHER_SIDE, SIDES, Side
from kgtrain.core.timers import Timers
from kgtrain.heads.link.device_batches import StepLayout
from kgtrain.heads.link.loss import SupportLosses, named_losses
from kgtrain.heads.link.sampler import ANCHOR_TYPE
from kgtrain.heads.steps import Steps
from kgtrain.kernels.cuda import choice
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.losses import sampled_softmax_losses, triple_losses
from kgtrain.kernels.scores import bounded, matched, project, query
from kgtrain.storage.device import DeviceBatch, DeviceStore

Tensors = Mapping[str, Tensor]
Ends = tuple[Tensor, ...]


class DeviceLoss:
    """Triples are shaped (C, m): by chunk. The penalties on rows are left to the merge."""

    def __init__(
        self, settings: Settings, layout: StepLayout, device: Device, support_losses: SupportLosses
    ) -> None:
        self._spec, self.settings = ScoreSpec.of(settings.model), settings.loss
        self._layout, self._support_losses = layout, support_losses
        self.precision, self._pairwise = choice.comparator(settings, device)
        self._in_chunk, chunk = settings.batch.neg_deg_sample, settings.batch.chunk
        self._zero = device.zeros()
        if not self.settings.softmax:
            shape = chunk, layout.negatives + chunk * self._in_chunk
            self._counted = ~(torch.eye(*shape, device=device.place).bool() & self._in_chunk)

    def losses(self, turn: int, rows: Tensors, ids: Tensors, inputs: Tensors) -> Tensor:
        """(4,): the positive, the negative and the relation loss, and the penalty on queries."""
        size, chunks, loss = self._layout.triples, self._layout.chunks, self.settings
        side: Side = "tail" if self._spec.inverse else SIDES[turn]
        weights, logq = inputs["floats"][:size] / size, inputs["floats"][size:].view(chunks, 1, -1)
        answers, anchors, candidates, support = ends = self._ends(rows[ENTITIES])
        relations, comparator = rows[RELATIONS], self._spec.comparator
        if loss.relation_prediction:
            relations, every = relations.split([size, len(relations) - size])
        relations = relations.unflatten(0, (chunks, -1))

        if self._spec.projected:
            scores = self._projected(side, ends, relations, rows)
        else:
            queries = query(self._spec, anchors, relations, side)
            scores = [
                matched(comparator, queries, answers),
                self._pairwise(comparator, queries, candidates),
            ]
            if loss.softmax:
                scores.append(matched(comparator, queries, anchors))
        positive, negative, *loop = (bounded(self._spec, each) for each in scores)
        admitted = self._admitted(inputs["takes"], inputs["types"]) if "takes" in inputs else None
        if self._layout.support_width:
            own = bounded(self._spec, matched(comparator, queries[:, :, None], support))
            own, shared = own.flatten(0, 1), (negative + logq).flatten(0, 1)
            losses = self._support_losses(own, inputs["probabilities"], shared, inputs["counted"])
            parts = [weights @ losses] * 2
        elif loss.softmax:
            scores = [positive, loop[0], negative + logq]
            losses = sampled_softmax_losses(scores, self._ends(ids[ENTITIES]), admitted)
            parts = [weights @ losses.flatten()] * 2
        else:
            counted = self._counted if admitted is None else self._counted & admitted[..., 1:]
            parts = [
                weights @ x.flatten() for x in triple_losses(loss, positive, negative, counted)
            ]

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

    def _ends(self, entities: Tensor) -> Ends:
        """Rows or ids: of answers (C, m), anchors, candidates (C, n) and supports (C, m, w)."""
        layout = self._layout
        chunk = layout.chunks, layout.triples // layout.chunks
        shapes = chunk, chunk, (layout.chunks, layout.negatives), (*chunk, layout.support_width)
        parts = entities.split([*map(math.prod, shapes)])
        anchors, answers, drawn, support = (
            p.unflatten(0, s) for p, s in zip(parts, shapes, strict=True)
        )
        return (
            answers,
            anchors,
            torch.cat([answers, drawn], 1) if self._in_chunk else drawn,
            support,
        )

    def _admitted(self, takes: Tensor, types: Tensor) -> Tensor:
        """(C, m, 1 + n): whether a triple takes the type of its anchor, and of each candidate."""
        takes = takes.unflatten(0, (len(types), -1))
        shared = takes.gather(2, types[:, None].expand(-1, takes.shape[1], -1))
        return torch.cat([takes[..., ANCHOR_TYPE, None], shared], -1)

    def _projected(self, side: Side, ends: Ends, relations: Tensor, rows: Tensors) -> list[Tensor]:
        """Each triple sees candidates of its own, so there are no pairs for a kernel to share."""
        answers, anchors, candidates, _ = ends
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

    def _relation_losses(self, heads: Tensor, tails: Tensor, every: Tensor, ids: Tensor) -> Tensor:
        # These models' scores are linear in the relation, and this is its coefficient.
        queries = query(self._spec, tails, heads, "head").flatten(0, 1)
        scores = bounded(self._spec, self._pairwise("dot", queries[None], every[None])[0])
        is_true = ids[: len(queries), None] == ids[len(queries) :]
        return scores.logsumexp(-1) - (scores * is_true).sum(-1)


@dataclass(eq=False)
class DeviceSteps(Steps):
    batches: Callable[[int], DeviceBatch]
    store: DeviceStore = field()  # with no default
    loss: DeviceLoss
    timers: Timers
    is_queued = True

    def __post_init__(self) -> None:
        self.precision, device = self.loss.precision, self.store.device
        self._lr, self._totals = device.zeros(), device.zeros(4)
        self._shares = device.send(np.array([0.5, 0.5, 1, 1], np.float32))  # of the four losses
        me = weakref.proxy(self)  # a cycle would keep the tables on the device after their run
        self._works = device.replayed(*(partial(DeviceSteps._compute, me, turn) for turn in (0, 1)))

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        self.store.pull(partial(self._batch, step))
        self.timers.enter("forward")
        if step is not None:
            self.run(step % 2, lr)
        self.timers.enter("update")
        self.store.push(lr, partial(self._batch, upcoming))

    def run(self, turn: int, lr: float) -> None:
        """Queue the step whose batch is in that turn's slot."""
        self._lr.fill_(lr)
        self._works[turn]()

    def losses(self) -> dict[str, float]:
        self.timers.enter("forward")
        totals = self._totals.tolist()
        self._totals.zero_()
        return named_losses(self.loss.settings, *totals)

    def _batch(self, step: int | None) -> DeviceBatch | None:
        self.timers.enter("sample")
        batch = None if step is None else self.batches(step)
        self.timers.enter("update")
        return batch

    def _compute(self, turn: int) -> None:
        rows, ids, inputs = self.store.gather(turn)
        leaves = {name: each.detach().requires_grad_() for name, each in rows.items()}
        with (
            self.store.device.products(self.precision),
            torch.autograd.set_multithreading_enabled(False),
        ):
            losses = self.loss.losses(turn, leaves, ids, inputs)
            gradients = torch.autograd.grad(losses, [*leaves.values()], self._shares)
        by_table = dict(zip(leaves, gradients, strict=True))
        self._totals += losses.detach()
        self._totals[3:] += self.store.apply(turn, rows, by_table, self._lr)
