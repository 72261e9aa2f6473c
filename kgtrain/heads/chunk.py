"""The heart of a fused step: queries against shared candidates, to the loss and back."""

import math

import numpy as np

from kgtrain.arrays import Floats, Ids
from kgtrain.kernels import comparators
from kgtrain.kernels.buffers import Scratch
from kgtrain.kernels.distances import matched
from kgtrain.kernels.losses import loss_and_gradient
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.settings import LossSettings

NO_COLUMNS = np.empty(0, np.int64)


class ChunkLoss:
    """Scores a chunk, and leaves the gradients of those scores. One serves one thread."""

    def __init__(self, spec: ScoreSpec, loss: LossSettings, bfloat16: bool) -> None:
        self.comparator = comparators.for_training(spec, bfloat16)
        self.term = comparators.TERMS[spec.comparator]
        self._spec = spec
        temperature = loss.adversarial_temperature if loss.neg_adversarial_sampling else 0.0
        self._loss = loss.hinge, float(loss.margin), loss.pairwise, float(temperature)
        self._positives, self._negatives = Scratch(), Scratch()

    def __call__(
        self,
        queries: Floats,
        answers: Floats,
        candidates: Floats,
        weights: Floats,
        own_columns: Ids,
    ) -> tuple[tuple[float, float], Floats, Floats]:
        """Returns the (positive, negative) losses, and score gradients (m,) and (m, n).

        queries, answers: (m, d). candidates: (n, d), where answer i is at `own_columns[i]`, or
        that is NO_COLUMNS.
        """
        spec = self._spec
        positives = self._positives(1, len(queries))[0]
        negatives = self._negatives(len(queries), len(candidates))
        matched(self.term, queries, answers, spec.offset, positives)
        self.comparator.forward(queries, candidates, negatives)

        clamped = []
        if math.isfinite(spec.limit):
            clamped = [(scores, np.abs(scores) > spec.limit) for scores in (positives, negatives)]
        for scores, _ in clamped:
            comparators.clamp(scores, spec.limit)
        losses = loss_and_gradient(positives, negatives, weights, own_columns, *self._loss)
        for gradients, outside in clamped:
            gradients[outside] = 0
        return losses, positives, negatives
