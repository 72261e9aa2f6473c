"""Batches with their slices of a memory's sparse targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from kgtrain.arrays import find
from kgtrain.data.targets import Targets, query_codes
from kgtrain.errors import KgtrainError
from kgtrain.kernels import support as kernels
from kgtrain.options import SUPPORT_WIDTH
from kgtrain.sampling.batches import ANCHOR_TYPE, Batch, Sampler, Support

_SIEVE = 1 << 16


def collating(sampler: Sampler, targets: Targets, entities: int) -> Callable[[int], Batch]:
    # A store that fetches ahead asks for each batch twice.
    return lru_cache(2)(lambda step: collated(sampler.batch(step), targets, entities))


def collated(batch: Batch, targets: Targets, entities: int) -> Batch:
    queries, offsets, known, *parts, _ = targets.arrays.values()
    rows, found = find(queries, query_codes(batch.side, batch.relations, batch.anchors))
    shape, (chunks, count) = (len(rows), SUPPORT_WIDTH), batch.shifts.shape
    own: Any = [np.empty(shape, dtype) for dtype in (np.int64, np.float32, np.bool_)]
    (ids, chances, counted), rivals = own, np.ones((len(rows), count), bool)
    if not found.all() or (
        kernels.collate(rows, batch.anchors, batch.answers, offsets, known, *parts, *own) >= 0
    ):
        raise KgtrainError("the memory has no target for a training triple: build it again")
    if not 0 <= ids.min() <= ids.max() < entities:
        raise KgtrainError("the memory's targets name an entity that the graph lacks")
    candidates = np.hstack([batch.answers.reshape(chunks, -1), batch.negatives])[:, -count:]
    size = len(rows) // chunks
    for number, shared in enumerate(candidates):
        at, order = slice(number * size, (number + 1) * size), np.argsort(shared)
        sieve = np.zeros(_SIEVE, bool)
        sieve[shared % _SIEVE] = True
        kernels.strike_shared(
            rows[at], offsets, known, ids[at], shared[order], order, sieve, rivals[at]
        )
        if batch.takes is not None and batch.types is not None:
            rivals[at] &= batch.takes[at][:, batch.types[number]]
            is_target = chances[at, kernels.ANCHOR] > 0
            counted[at, kernels.ANCHOR] &= batch.takes[at, ANCHOR_TYPE] | is_target
    return replace(batch, support=Support(ids, chances, counted, rivals))
