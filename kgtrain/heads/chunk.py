"""The heart of a fused step: queries against shared candidates, to the loss and back."""

import math
from typing import NamedTuple

import numpy as np

from kgtrain.arrays import Floats, Ids
from kgtrain.heads.link import Operands, Shared
from kgtrain.kernels import comparators, sampled
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.distances import matched
from kgtrain.kernels.losses import (
    ABSENT,
    loss_and_gradient,
    softmax_and_gradient,
    strike,
    strike_types,
)
from kgtrain.options import LossSettings
from kgtrain.sampling.batches import ANCHOR_TYPE
from kgtrain.scoring.spec import ScoreSpec

NO_COLUMNS = np.empty(0, np.int64)


class Slopes(NamedTuple):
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
        self,
        triples: Operands,
        shared: Shared,
        queries: Floats,
        anchors: Floats,
        answers: Floats,
        candidates: Floats,
        own_columns: Ids,
    ) -> tuple[tuple[float, float], Slopes]:
        """Returns the (positive, negative) losses, and the gradients of the scores.

        queries, anchors, answers: (m, d). candidates: (n, d), where answer i is at
        `own_columns[i]`, or that is NO_COLUMNS.
        """
        spec, own = self._spec, self._own(2, len(queries))
        scores = Slopes(own[0], own[1], self._negatives(len(queries), len(candidates)))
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
            strike_types(scores.candidates, triples.takes, shared.types)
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
        self, triples: Operands, q: Floats, c: Floats, slopes: Floats, dq: Floats, dc: Floats
    ) -> None:
        """Write the gradients of the last call's queries and candidates, from their scores'."""
        if self._samples:
            sampled.backward(self._samples, triples.dither, q, c, slopes, dq, dc)
        else:
            self.comparator.backward(q, c, slopes, dq, dc)


def _softmax(triples: Operands, shared: Shared, scores: Slopes) -> float:
    """A triple's answer and anchor count once each, whether or not they were drawn."""
    order = np.argsort(shared.candidates, kind="stable")
    ordered = shared.candidates[order]
    for ids in (triples.answers.ids, triples.anchors.ids):
        bounds = np.searchsorted(ordered, ids), np.searchsorted(ordered, ids, side="right")
        strike(scores.candidates, order, *bounds)
    scores.anchors[triples.anchors.ids == triples.answers.ids] = ABSENT
    return softmax_and_gradient(*scores, shared.shifts, triples.weights)
