"""The link head's losses and gradients on a device: by autograd, or by fused kernels."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import OTHER_SIDE, SIDES, Side
from kgtrain.heads.link.device_batches import StepLayout
from kgtrain.heads.link.loss import SupportLosses
from kgtrain.heads.link.sampler import ANCHOR_TYPE
from kgtrain.kernels.cuda import choice
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.products import ALIGNMENT, Matrices
from kgtrain.kernels.losses import sampled_softmax_losses, triple_losses
from kgtrain.kernels.scores import bounded, matched, query
from kgtrain.storage.device import Gradients

Tensors = Mapping[str, Tensor]
Ends = tuple[Tensor, ...]
_OWN_PROJECTED = 3  # of a triple: its answer and anchor, and the anchor again for the negatives
_CHECKED_CHUNK = 3
_CHECKED_NEGATIVES = 1096  # and a few, at the most: more than a kernel takes at once
_FUSED_OPERATORS = "translate", "scale", "complex", "simple", "rotate"


class DeviceLoss:
    """Triples are shaped (C, m): by chunk. The penalties on rows are left to the merge."""

    def __init__(
        self, settings: Settings, layout: StepLayout, device: Device, support_losses: SupportLosses
    ) -> None:
        self._spec, self.settings = ScoreSpec.of(settings.model), settings.loss
        self._layout, self._support_losses = layout, support_losses
        self.precision, self._pairwise = choice.comparator(settings, device)
        self._in_chunk, chunk = settings.batch.neg_deg_sample, settings.batch.chunk
        self._zero, self._totals = device.zeros(), device.zeros(4)
        self._shares = device.send(np.array([0.5, 0.5, 1, 1], np.float32))  # of the four losses
        if layout.matrices:
            count = _OWN_PROJECTED + layout.candidates if self._spec.projected else 1
            sizes = count, self._spec.entity_dim, self._spec.relation_dim
            with device.products(self.precision):
                self._kernels = choice.matrix_kernels(layout, sizes, device, settings.compute.fused)
        if not self.settings.softmax:
            shape = chunk, layout.candidates
            self._counted = ~(torch.eye(*shape, device=device.place).bool() & self._in_chunk)

    def gradients(self, turn: int, tables: Tensors, ids: Tensors, inputs: Tensors) -> Gradients:
        """Of each occurrence in these tables. It adds to the totals."""
        gathered = (name for name in ids if name != self._layout.matrices)
        leaves = {
            name: tables[name].index_select(0, ids[name]).requires_grad_() for name in gathered
        }
        rest = {n: Matrices(tables[n], ids[n], self._kernels) for n in ids if n not in leaves}
        losses = self.losses(turn, {**leaves, **rest}, ids, inputs)
        found = torch.autograd.grad(losses, [*leaves.values()], self._shares)
        self._totals += losses.detach()
        return {**dict(zip(leaves, found, strict=True)), **rest}

    def totals(self) -> Tensor:
        """The sum of the `losses` since the last call."""
        totals = self._totals.clone()
        self._totals.zero_()
        return totals

    def _side(self, turn: int) -> Side:
        return "tail" if self._spec.inverse else SIDES[turn]

    def losses(self, turn: int, rows: Mapping[str, Any], ids: Tensors, inputs: Tensors) -> Tensor:
        """(4,): the positive, the negative and the relation loss, and the penalty on queries."""
        size, chunks, loss = self._layout.triples, self._layout.chunks, self.settings
        side = self._side(turn)
        weights, logq = inputs["floats"][:size] / size, inputs["floats"][size:].view(chunks, 1, -1)
        answers, anchors, candidates, support = ends = self._ends(rows[ENTITIES])
        relations, comparator = rows[RELATIONS], self._spec.comparator
        if loss.relation_prediction:
            relations, every = relations.split([size, len(relations) - size])
        if isinstance(relations, Tensor):
            relations = relations.unflatten(0, (chunks, -1))

        if self._spec.projected:
            scores = self._projected(side, ends, relations, rows[PROJECTIONS])
        else:
            queries = self._query(anchors, relations, side)
            scores = [matched(comparator, queries, answers)]
            scores.append(self._pairwise(comparator, queries, candidates))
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
            both = triple_losses(loss, positive, negative, counted)
            parts = [weights @ each.flatten() for each in both]

        relation_loss = penalty = self._zero
        if loss.relation_prediction:
            heads, tails = (anchors, answers) if side == "tail" else (answers, anchors)
            by_triple = self._relation_losses(heads, tails, every, ids[RELATIONS])
            relation_loss = loss.relation_prediction * (weights @ by_triple)
        if loss.regularizer == "DURA":
            back = self._query(answers, relations, OTHER_SIDE[side])
            weight = loss.regularization_coef / size * self._spec.dura_weights[1]
            penalty = weight * (queries.square().sum() + back.square().sum())
        return torch.stack([*parts, relation_loss, penalty])

    def _query(self, anchors: Tensor, relations: Tensor | Matrices, side: Side) -> Tensor:
        if isinstance(relations, Matrices):
            return relations.times(anchors.unsqueeze(2), transposes=side == "head").squeeze(2)
        return query(self._spec, anchors, relations, side)

    def _ends(self, entities: Tensor) -> Ends:
        """Rows or ids: of answers (C, m), anchors, candidates (C, n) and supports (C, m, w)."""
        layout = self._layout
        chunk = layout.chunks, layout.triples // layout.chunks
        shapes = chunk, chunk, (layout.chunks, layout.negatives), (*chunk, layout.support_width)
        parts = entities.split([*map(math.prod, shapes)])
        anchors, answers, drawn, support = map(torch.unflatten, parts, [0] * 4, shapes)
        candidates = torch.cat([answers, drawn], 1) if self._in_chunk else drawn
        return answers, anchors, candidates, support

    def _admitted(self, takes: Tensor, types: Tensor) -> Tensor:
        """(C, m, 1 + n): whether a triple takes the type of its anchor, and of each candidate."""
        takes = takes.unflatten(0, (len(types), -1))
        shared = takes.gather(2, types[:, None].expand(-1, takes.shape[1], -1))
        return torch.cat([takes[..., ANCHOR_TYPE, None], shared], -1)

    def _projected(self, side: Side, ends: Ends, relations: Tensor, own: Matrices) -> list[Tensor]:
        """Each triple sees candidates of its own, so there are no pairs for a kernel to share."""
        answers, anchors, candidates, _ = ends
        every = candidates.unsqueeze(1).expand(-1, anchors.shape[1], -1, -1)
        found = own.times(torch.cat([torch.stack([answers, anchors, anchors], 2), every], 2))
        both, again, others = found.split([2, 1, every.shape[2]], 2)
        scores = [
            matched(self._spec.comparator, query(self._spec, a, relations.unsqueeze(2), side), c)
            for a, c in ((both[:, :, 1:], both), (again, others))
        ]
        positive, loop = scores[0].unbind(2)
        return [positive, scores[1], loop]

    def _relation_losses(self, heads: Tensor, tails: Tensor, every: Tensor, ids: Tensor) -> Tensor:
        # These models' scores are linear in the relation, and this is its coefficient.
        queries = query(self._spec, tails, heads, "head").flatten(0, 1)
        scores = bounded(self._spec, self._pairwise("dot", queries[None], every[None])[0])
        is_true = ids[: len(queries), None] == ids[len(queries) :]
        return scores.logsumexp(-1) - (scores * is_true).sum(-1)


class FusedLoss(DeviceLoss):
    """The same gradients from `triton_step`, in far fewer launches."""

    def __init__(
        self, settings: Settings, layout: StepLayout, device: Device, support_losses: SupportLosses
    ) -> None:
        super().__init__(settings, layout, device, support_losses)
        operands = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        parts = self._spec, self.settings, layout.chunks, self._in_chunk, operands, self._pairwise
        self._step = choice.triton_module("step").Step(*parts)
        self._by_triple = device.zeros(2, layout.triples)

    def gradients(self, turn: int, tables: Tensors, ids: Tensors, inputs: Tensors) -> Gradients:
        names, sign = (ENTITIES, RELATIONS), 1.0 if self._side(turn) == "tail" else -1.0
        operands = ([each[name] for name in names] for each in (tables, ids))
        found = self._step.gradients(sign, *operands, inputs["floats"], self._by_triple)
        return dict(zip(names, found, strict=True))

    def totals(self) -> Tensor:
        totals = torch.nn.functional.pad(self._by_triple.sum(1), (0, 2))
        self._by_triple.zero_()
        return totals


def device_loss(
    settings: Settings, layout: StepLayout, device: Device, support_losses: SupportLosses
) -> DeviceLoss:
    """The fused one, if it has all the terms of this loss and agrees with the other."""
    loss, has_masks = settings.loss, settings.batch.typed_negatives or layout.support_width
    has_kernels = settings.model.score.fused in _FUSED_OPERATORS and not layout.matrices
    is_plain = has_masks or loss.relation_prediction or loss.regularizer == "DURA"
    is_fused = settings.compute.fused and device.has_triton and has_kernels and not is_plain
    trial = partial(_stepped, settings, layout, device, support_losses)
    plain = DeviceLoss(settings, layout, device, support_losses)
    share = choice.ROUNDED_SHARE if plain.precision == "bfloat16" else choice.SHARE
    if is_fused and choice.agrees("step", trial, lambda: FusedLoss, DeviceLoss, share):
        return FusedLoss(settings, layout, device, support_losses)
    return plain


def _stepped(
    settings: Settings,
    whole: StepLayout,
    device: Device,
    support_losses: SupportLosses,
    kind: type[DeviceLoss],
) -> list[Tensor]:
    """The gradients and losses of a few triples on each side, whose scores are far from equal."""
    model, specs, noise = settings.model, whole.specs, choice.fixed_noise(device)
    # Sizes that are aligned as the run's are get the run's binaries.
    triples = _CHECKED_CHUNK * math.gcd(whole.triples, ALIGNMENT)
    drawn = whole.candidates - _CHECKED_CHUNK * settings.batch.neg_deg_sample
    negatives = min(drawn + ALIGNMENT * (drawn < 1), _CHECKED_NEGATIVES + drawn % ALIGNMENT)
    sizes = {"batch_size": triples, "chunk_size": _CHECKED_CHUNK, "neg_sample_size": negatives}
    settings, rows = settings.changed(**sizes), negatives + 2
    layout = StepLayout(settings, {n: replace(s, rows=rows + rows % 2) for n, s in specs.items()})
    scale = model.entity_dim ** (-1 / 6) if model.score.is_product else model.init_range
    tables = {name: scale * noise(each.rows, each.width) for name, each in layout.specs.items()}
    ids = {n: (9 * noise(count)).long() % rows for n, count in layout.reads.items()}
    loss = kind(settings, layout, device, support_losses)
    inputs = {"floats": noise(layout.floats).abs()}
    with torch.autograd.set_multithreading_enabled(False):  # as in a step
        found = [loss.gradients(turn, tables, ids, inputs) for turn in (0, 1)]
    return [loss.totals(), *(cast(Tensor, each) for own in found for each in own.values())]
