"""Query operators and comparators. Rows are the last dimension, and the others broadcast."""

import math

import torch
from torch import Tensor

from kgtrain.arrays import Side
from kgtrain.scoring.spec import ScoreSpec

_TINY = 1e-30  # keeps the gradient of a root finite at zero


def project(entities: Tensor, projections: Tensor) -> Tensor:
    """(..., n, De) entities through (..., De * Dr) row-major matrices, to (..., n, Dr)."""
    return entities @ projections.unflatten(-1, (entities.shape[-1], -1))


def _times(anchors: Tensor, real: Tensor, imaginary: Tensor, side: Side) -> Tensor:
    """The complex product with the relation, which is conjugated to ask for a head."""
    a, b = anchors.chunk(2, -1)
    imaginary = imaginary if side == "tail" else -imaginary
    return torch.cat([a * real - b * imaginary, a * imaginary + b * real], -1)


def query(spec: ScoreSpec, anchors: Tensor, relations: Tensor, side: Side) -> Tensor:
    """The vector with which candidates for `side` are compared."""
    match spec.operator:
        case "translate":
            return anchors + relations if side == "tail" else anchors - relations
        case "scale":
            return anchors * relations
        case "complex":
            real, imaginary = relations.chunk(2, -1)
            return _times(anchors, real, imaginary, side)
        case "rotate":
            angles = relations * (math.pi / spec.init_range)
            return _times(anchors, angles.cos(), angles.sin(), side)
        case "simple":
            as_head, as_tail = anchors.chunk(2, -1)
            forward, inverse = relations.chunk(2, -1)
            first, second = (inverse, forward) if side == "tail" else (forward, inverse)
            return torch.cat([as_tail * first, as_head * second], -1) / 2
        case "bilinear":
            matrices = relations.unflatten(-1, (spec.entity_dim, spec.entity_dim))
            return (anchors.unsqueeze(-2) @ (matrices if side == "tail" else matrices.mT))[
                ..., 0, :
            ]
        case "own":
            raise AssertionError("a user's function makes no query")


def matched(comparator: str, queries: Tensor, candidates: Tensor) -> Tensor:
    """Each query (..., d) compared with its own candidate (..., d)."""
    if comparator == "dot":
        return (queries * candidates).sum(-1)
    gaps = queries - candidates
    if comparator == "l1":
        return -gaps.abs().sum(-1)
    if comparator == "l2":
        return -gaps.square().sum(-1).clamp_min(_TINY).sqrt()
    real, imaginary = gaps.chunk(2, -1)
    return -(real.square() + imaginary.square() + _TINY).sqrt().sum(-1)


def pairwise(comparator: str, queries: Tensor, candidates: Tensor) -> Tensor:
    """(..., m, n): queries (..., m, d) compared with candidates (..., n, d)."""
    if comparator == "dot":
        return queries @ candidates.mT
    return matched(comparator, queries.unsqueeze(-2), candidates.unsqueeze(-3))


def bounded(spec: ScoreSpec, compared: Tensor) -> Tensor:
    """The scores of what has been compared. On a GPU, each idle operation would be a launch."""
    scores = spec.offset + compared if spec.offset else compared
    return scores.clamp(-spec.limit, spec.limit) if math.isfinite(spec.limit) else scores


def compare(spec: ScoreSpec, queries: Tensor, candidates: Tensor) -> Tensor:
    """The scores (..., m, n) of queries (..., m, d) against candidates (..., n, d)."""
    return bounded(spec, pairwise(spec.comparator, queries, candidates))


def scored(
    spec: ScoreSpec, anchors: Tensor, relations: Tensor, candidates: Tensor, side: Side
) -> Tensor:
    """The same from the anchors and relations (..., m, d) of the queries, for any model."""
    if not spec.own:
        return compare(spec, query(spec, anchors, relations, side), candidates)
    ends = anchors.unsqueeze(-2), candidates.unsqueeze(-3)
    heads, tails = ends if side == "tail" else ends[::-1]
    return spec.own.function(heads, relations.unsqueeze(-2), tails)
