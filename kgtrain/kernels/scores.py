"""Scores by any model's query and comparator, on PyTorch's tensors or NumPy's arrays."""

import math

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import Side
from kgtrain.core.score_models.parts import TINY, Array, halves, library, matrices, unit


def project(entities: Array, projections: Array) -> Array:
    """(..., n, De) entities through (..., De * Dr) row-major matrices, to (..., n, Dr)."""
    return entities @ matrices(projections, entities.shape[-1])


def query(spec: ScoreSpec, anchors: Array, relations: Array, side: Side) -> Array:
    """The vector with which candidates for `side` are compared."""
    assert spec.model.query
    if spec.model.has_angles:
        relations = relations * (math.pi / spec.init_range)
    return spec.model.query(anchors, relations, 1 if side == "tail" else -1)


def matched(comparator: str, queries: Array, candidates: Array) -> Array:
    """Each query (..., d) compared with its own candidate (..., d)."""
    if comparator == "dot":
        return (queries * candidates).sum(-1)
    if comparator == "scaled_l1":
        queries, scales = halves(queries)
        return matched("l1", queries, scales * unit(candidates))
    gaps, on = queries - candidates, library(queries)
    if comparator == "l1":
        return -abs(gaps).sum(-1)
    if comparator == "l2":
        return -on.sqrt(on.square(gaps).sum(-1).clip(min=TINY))
    real, imaginary = halves(gaps)
    return -on.sqrt(on.square(real) + on.square(imaginary) + TINY).sum(-1)


def pairwise(comparator: str, queries: Array, candidates: Array) -> Array:
    """(..., m, n): queries (..., m, d) compared with candidates (..., n, d)."""
    if comparator == "dot":
        return queries @ candidates.mT
    return matched(comparator, queries[..., None, :], candidates[..., None, :, :])


def bounded(spec: ScoreSpec, compared: Array) -> Array:
    """The scores of what has been compared. On a GPU, each needless operation would be a launch."""
    scores = spec.offset + compared if spec.offset else compared
    return scores.clip(-limit, limit) if math.isfinite(limit := spec.model.limit) else scores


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
