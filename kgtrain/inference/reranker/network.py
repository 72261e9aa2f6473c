"""A small network that scores a shortlist, with its gradients and its training.

It is written in NumPy, which starts at once, and at these sizes takes a third of autograd's time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kgtrain.core.arrays import Floats, Ids, Mask, find
from kgtrain.inference.calibration import Calibrator, logistic

_HIDDEN, _TOP = 64, 32
_BATCH, _RATE, _DECAY, _RELATION_DECAY, _BETAS = 32, 0.004, 0.2, 1.0, (0.9, 0.99)
_EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 5, 300, 20
_POINTWISE = 0.1  # the weight of the loss that makes scores comparable between queries
_MOST_DEVIATIONS, _FIRST_LOGIT = 8, -4.0
FIXED_POINT = 2048  # examples are kept as int16, which converts faster than float16


class Weights:
    """Views of one flat array. A relation's row of `own` adds to `shared`.

    Those hold the first layer's bias, and the output's weights on the second layer and the input.
    """

    def __init__(self, flat: np.ndarray, features: int) -> None:
        self.flat, self.features, row = flat, features, _HIDDEN + _TOP + features
        sizes = [features * _HIDDEN, _HIDDEN * _TOP, _HIDDEN * _TOP, _TOP, 1, row]
        first, second, context, self.bias, self.offset, self.shared, own = np.split(
            flat, np.cumsum(sizes)
        )
        self.first, self.own = first.reshape(features, _HIDDEN), own.reshape(-1, row)
        self.second, self.context = second.reshape(_HIDDEN, _TOP), context.reshape(_HIDDEN, _TOP)

    @classmethod
    def zeros(cls, features: int, rows: int) -> "Weights":
        common = (features + 2 * _TOP) * _HIDDEN + _TOP + 1
        size = common + (rows + 1) * (_HIDDEN + _TOP + features)
        return cls(np.zeros(size, np.float32), features)


class Forward:
    """`logits` are the (queries, candidates) log odds.

    The second layer also sees the mean of the first over the shortlist, so it knows the rivals.
    """

    def __init__(self, weights: Weights, features: Floats, relations: Ids, is_listed: Mask) -> None:
        self._weights, self._features, self._relations = weights, features, relations
        rows = (weights.shared + weights.own[relations])[:, None]
        shift, self._top, linear = np.split(rows, [_HIDDEN, _HIDDEN + _TOP], axis=2)
        self._shares = (is_listed / (is_listed.sum(1, keepdims=True) + 1)).astype(features.dtype)
        self._first = _rectified(_times(features, weights.first), shift)
        self._mean = self._shares[:, None] @ self._first
        context = self._mean @ weights.context + weights.bias
        self._second = _rectified(_times(self._first, weights.second), context)
        own = self._second @ self._top.mT + features @ linear.mT
        self.logits: Floats = own[..., 0] + weights.offset

    def backward(self, by_logit: Floats, out: Weights) -> None:
        weights, first, second, features = self._weights, self._first, self._second, self._features
        by_second = by_logit[..., None] * self._top
        by_second *= second > 0
        by_context = np.ones_like(by_logit)[:, None] @ by_second
        by_first = _times(by_second, weights.second.T)
        by_first += self._shares[..., None] * (by_context @ weights.context.T)
        by_first *= first > 0
        out.first[:] = _flat(features).T @ _flat(by_first)
        out.second[:] = _flat(first).T @ _flat(by_second)
        out.context[:] = _flat(self._mean).T @ _flat(by_context)
        out.bias[:], out.offset[:] = by_context.sum(axis=(0, 1)), by_logit.sum()
        by_shift = np.ones_like(by_logit)[:, None] @ by_first
        rows = np.concatenate(
            [by_shift, by_logit[:, None] @ second, by_logit[:, None] @ features], 2
        )
        out.shared[:], out.own[:] = rows.sum(axis=(0, 1)), 0
        used, places = np.unique(self._relations, return_inverse=True)
        out.own[used] = (places == np.arange(len(used))[:, None]) @ _flat(rows)


def _flat(values: Floats) -> Floats:
    return values.reshape(-1, values.shape[-1])


def _times(values: Floats, matrix: Floats) -> Floats:
    return (_flat(values) @ matrix).reshape(*values.shape[:-1], -1)


def _rectified(values: Floats, bias: Floats) -> Floats:
    values += bias
    return np.maximum(values, np.zeros_like(values[0]), out=values)


def loss_gradients(logits: Floats, is_listed: Mask, is_answer: Mask) -> Floats:
    """Of a softmax for each answer, plus a logistic loss for each candidate.

    As in filtered ranking, an answer competes only with the candidates that are none.
    """
    others = np.where(is_listed & ~is_answer, logits, -1e4)
    shares = np.exp(others - (top := others.max(axis=1, keepdims=True)))
    total = shares.sum(axis=1, keepdims=True)
    misses = logistic(top + np.log(total) - logits) * is_answer
    listwise = misses.sum(axis=1, keepdims=True) * shares / total - misses
    return listwise + _POINTWISE * (logistic(logits) - is_answer) * is_listed


class Examples(NamedTuple):
    features: np.ndarray  # (queries, candidates, features), standardised, times FIXED_POINT
    relations: Ids  # as `rows_of` gives them
    is_listed: Mask  # (queries, candidates)
    is_answer: Mask

    def forward(self, weights: Weights, rows: Ids) -> Forward:
        features = self.features[rows] * np.float32(1 / FIXED_POINT)
        return Forward(weights, features, self.relations[rows], self.is_listed[rows])


def train(
    examples: Examples,
    rows: Ids,
    own_rows: int,
    random: np.random.Generator,
    elapsed: Callable[[], float],
) -> Floats:
    """By AdamW, on some `rows`. It ends early once the `elapsed` share of its time is 1."""
    size = examples.features.shape[2], own_rows
    weights, gradients, decay = (Weights.zeros(*size) for _ in range(3))
    for each in (weights.first, weights.second):
        each[:] = random.normal(0, len(each) ** -0.5, each.shape)
    weights.shared[_HIDDEN : _HIDDEN + _TOP] = random.normal(0, _TOP**-0.5 / 2, _TOP)
    weights.offset[:] = _FIRST_LOGIT
    decay.flat[:], decay.own[:], decay.offset[:] = _DECAY, _RELATION_DECAY, 0
    mean, square = np.zeros((2, len(weights.flat)), np.float32)
    batches = math.ceil(len(rows) / _BATCH)
    epochs = min(max(_EPOCHS, math.ceil(_LEAST_STEPS / batches)), _MOST_EPOCHS)
    order = [b for _ in range(epochs) for b in np.array_split(random.permutation(rows), batches)]
    for step, batch in enumerate(order, 1):
        if (done := max((step - 0.5) / len(order), elapsed())) >= 1:
            break
        forward = examples.forward(weights, batch)
        labels = examples.is_listed[batch], examples.is_answer[batch]
        forward.backward(loss_gradients(forward.logits, *labels), gradients)
        # The small terms keep the moments of a relation that no batch has from turning denormal.
        mean += (1 - _BETAS[0]) * (gradients.flat + 1e-20 - mean)
        square += (1 - _BETAS[1]) * (np.square(gradients.flat) + 1e-12 - square)
        unbiased = (1 - _BETAS[1] ** step) ** 0.5 / (1 - _BETAS[0] ** step)
        change = unbiased * mean / np.sqrt(square) + decay.flat * weights.flat
        weights.flat -= _RATE * min(20 * done, 1 - done) * change
    return weights.flat


def rows_of(common: Ids, relations: Ids) -> Ids:
    """Each of the `common` relations has weights of its own, and all others share the last row."""
    places, is_common = find(common, relations)
    return np.where(is_common, places, len(common))


def standardised(features: np.ndarray, centre: Floats, spread: Floats) -> Floats:
    """Within limits, since the network has not learned what lies far outside its examples."""
    return ((features - centre) / spread).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)


@dataclass(frozen=True)
class Network:
    """The mean of several, each of which was trained without one fold of the queries."""

    centre: Floats  # of each feature
    spread: Floats
    common: Ids  # directed relations, sorted
    members: Floats  # a row of flat `Weights` for each
    knows_lone_anchors: bool  # whether it has met enough queries whose anchor has no edge
    calibrator: Calibrator  # by directed relation

    def logits(self, features: Floats, relations: Ids, is_listed: Mask) -> Floats:
        rows = rows_of(self.common, relations)
        given = standardised(features, self.centre, self.spread), rows, is_listed
        members = (Weights(each, len(self.centre)) for each in self.members)
        return np.mean([Forward(each, *given).logits for each in members], axis=0)

    def arrays(self) -> dict[str, np.ndarray]:
        by_relation = self.calibrator.by_relation
        return {
            name: np.asarray(own) for name, own in vars(self).items() if name != "calibrator"
        } | {
            "calibrated": np.array([*by_relation], np.int64),
            "calibration": np.array([self.calibrator.common, *by_relation.values()]),
        }

    @classmethod
    def of_arrays(cls, found: Mapping[str, Any]) -> "Network":
        centre, spread = np.array([found["centre"], found["spread"]], np.float32)
        relations = np.asarray(found["common"], np.int64).ravel()
        size = len(Weights.zeros(len(centre), len(relations) + 1).flat)
        members = np.asarray(found["members"], np.float32).reshape(len(found["members"]), size)
        common, *own = found["calibration"]
        by_relation = dict(zip(found["calibrated"], own, strict=True))
        calibrator = Calibrator.of_json({"common": common, "by_relation": by_relation})
        return cls(
            centre, spread, relations, members, bool(found["knows_lone_anchors"]), calibrator
        )
