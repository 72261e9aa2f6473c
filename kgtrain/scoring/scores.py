"""Query operators and comparators. Rows are the last dimension, and the others broadcast.

They take PyTorch's tensors or NumPy's arrays, so that an answer need not wait for PyTorch's import.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from kgtrain.arrays import Side
from kgtrain.scoring.spec import ScoreSpec

Array: TypeAlias = Any

_TINY = 1e-30  # keeps the gradient of a root finite at zero


def _library(rows: Array) -> Any:
    return np if isinstance(rows, np.ndarray) else import_module("torch")


def _halves(rows: Array) -> Sequence[Array]:
    return np.split(rows, 2, -1) if isinstance(rows, np.ndarray) else rows.chunk(2, -1)


def _matrices(rows: Array, height: int) -> Array:
    return rows.reshape(*rows.shape[:-1], height, rows.shape[-1] // height)


def project(entities: Array, projections: Array) -> Array:
    """(..., n, De) entities through (..., De * Dr) row-major matrices, to (..., n, Dr)."""
    return entities @ _matrices(projections, entities.shape[-1])


def _times(anchors: Array, real: Array, imaginary: Array, side: Side) -> Array:
    """The complex product with the relation, which is conjugated to ask for a head."""
    a, b = _halves(anchors)
    imaginary = imaginary if side == "tail" else -imaginary
    return _library(a).concat([a * real - b * imaginary, a * imaginary + b * real], -1)


def query(spec: ScoreSpec, anchors: Array, relations: Array, side: Side) -> Array:
    """The vector with which candidates for `side` are compared."""
    library = _library(anchors)
    match spec.operator:
        case "translate":
            return anchors + relations if side == "tail" else anchors - relations
        case "scale":
            return anchors * relations
        case "complex":
            real, imaginary = _halves(relations)
            return _times(anchors, real, imaginary, side)
        case "rotate":
            angles = relations * (math.pi / spec.init_range)
            return _times(anchors, library.cos(angles), library.sin(angles), side)
        case "simple":
            as_head, as_tail = _halves(anchors)
            forward, inverse = _halves(relations)
            first, second = (inverse, forward) if side == "tail" else (forward, inverse)
            return library.concat([as_tail * first, as_head * second], -1) / 2
        case "bilinear":
            matrices = _matrices(relations, spec.entity_dim)
            turned = matrices if side == "tail" else matrices.mT
            return (anchors[..., None, :] @ turned)[..., 0, :]
        case "own":
            raise AssertionError("a user's function makes no query")


def matched(comparator: str, queries: Array, candidates: Array) -> Array:
    """Each query (..., d) compared with its own candidate (..., d)."""
    if comparator == "dot":
        return (queries * candidates).sum(-1)
    gaps, library = queries - candidates, _library(queries)
    if comparator == "l1":
        return -abs(gaps).sum(-1)
    if comparator == "l2":
        return -library.sqrt(library.square(gaps).sum(-1).clip(min=_TINY))
    real, imaginary = _halves(gaps)
    return -library.sqrt(library.square(real) + library.square(imaginary) + _TINY).sum(-1)


def pairwise(comparator: str, queries: Array, candidates: Array) -> Array:
    """(..., m, n): queries (..., m, d) compared with candidates (..., n, d)."""
    if comparator == "dot":
        return queries @ candidates.mT
    return matched(comparator, queries[..., None, :], candidates[..., None, :, :])


def bounded(spec: ScoreSpec, compared: Array) -> Array:
    """The scores of what has been compared. On a GPU, each idle operation would be a launch."""
    scores = spec.offset + compared if spec.offset else compared
    return scores.clip(-spec.limit, spec.limit) if math.isfinite(spec.limit) else scores


def compare(spec: ScoreSpec, queries: Array, candidates: Array) -> Array:
    """The scores (..., m, n) of queries (..., m, d) against candidates (..., n, d)."""
    return bounded(spec, pairwise(spec.comparator, queries, candidates))


def scored(
    spec: ScoreSpec, anchors: Array, relations: Array, candidates: Array, side: Side
) -> Array:
    """The same from the anchors and relations (..., m, d) of the queries, for any model."""
    if not spec.own:
        return compare(spec, query(spec, anchors, relations, side), candidates)
    ends = anchors[..., None, :], candidates[..., None, :, :]
    heads, tails = ends if side == "tail" else ends[::-1]
    return spec.own.function(heads, relations[..., None, :], tails)
