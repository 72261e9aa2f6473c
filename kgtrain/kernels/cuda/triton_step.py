"""A step's gradients in three Triton kernels, around the comparison of queries and candidates.

The first gathers rows and makes queries, the second takes the scores through the loss, and the
third goes back to the rows. A program holds a row as two halves, as the complex operators need it.
L2 distances are made here, from dot products and squared norms.

Entities are ordered as in a step's layout: B anchors, B answers, and each chunk's drawn negatives.
A chunk has m triples and n candidates. The first `own` of those are its answers: m, or none.

Widths are constants, since a load takes four floats at once only where Triton can prove alignment.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kgtrain.config.options import LossSettings
from kgtrain.config.spec import ScoreSpec
from kgtrain.kernels.cuda.products import ALIGNMENT, RESOLUTION, bmm

_FLOATS, _SCORES = 512, 1024  # of a half, and of a triple, that a program takes at once
_WARPS, _BY_WARP = 4, 128
# One binary serves all of these, so the one that a run has checked is the one that it uses.
_VARYING = "entity_ids", "relation_ids", "size", "m", "n", "own"
Pair = tuple[tl.tensor, tl.tensor]  # in quotes below, or Triton would take it for a function


@triton.jit
def _load(row: tl.tensor, k: tl.tensor, half: tl.tensor, width: tl.tensor) -> "Pair":
    second = tl.load(row + half + k, (k < half) & (half + k < width), 0.0)
    return tl.load(row + k, k < half, 0.0), second


@triton.jit
def _store(row: tl.tensor, k: tl.tensor, half: tl.tensor, width: tl.tensor, x: "Pair") -> None:
    tl.store(row + k, x[0], k < half)
    tl.store(row + half + k, x[1], (k < half) & (half + k < width))


@triton.jit
def _directed(r: "Pair", sign: tl.tensor, radians: tl.tensor, OPERATOR: tl.constexpr) -> "Pair":
    """The relation as it asks for tails, where `sign` is 1, or for heads."""
    if OPERATOR == "translate":
        r = sign * r[0], sign * r[1]
    elif OPERATOR == "complex":
        r = r[0], sign * r[1]
    elif OPERATOR == "rotate":
        r = tl.cos(radians * r[0]), sign * tl.sin(radians * r[0])
    elif OPERATOR == "simple":
        r = tl.where(sign > 0, r[1], r[0]) / 2, tl.where(sign > 0, r[0], r[1]) / 2
    return r


@triton.jit
def _query(a: "Pair", r: "Pair", OPERATOR: tl.constexpr) -> "Pair":
    if OPERATOR == "translate":
        q = a[0] + r[0], a[1] + r[1]
    elif OPERATOR == "scale":
        q = a[0] * r[0], a[1] * r[1]
    elif OPERATOR == "simple":
        q = a[1] * r[0], a[0] * r[1]
    else:
        q = a[0] * r[0] - a[1] * r[1], a[0] * r[1] + a[1] * r[0]
    return q


@triton.jit
def _query_gradients(
    g: "Pair", a: "Pair", r: "Pair", sign: tl.tensor, radians: tl.tensor, OPERATOR: tl.constexpr
) -> "tuple[Pair, Pair]":
    """From that of the query: those of the anchor, and of the relation as it is stored."""
    if OPERATOR == "translate":
        da, dr = g, g
    elif OPERATOR == "scale":
        da, dr = (g[0] * r[0], g[1] * r[1]), (g[0] * a[0], g[1] * a[1])
    elif OPERATOR == "simple":
        da, dr = (g[1] * r[1], g[0] * r[0]), (g[0] * a[1], g[1] * a[0])
    else:
        da = g[0] * r[0] + g[1] * r[1], g[1] * r[0] - g[0] * r[1]
        dr = g[0] * a[0] + g[1] * a[1], g[1] * a[0] - g[0] * a[1]
    if OPERATOR == "rotate":
        dr = sign * radians * (dr[1] * r[0] - dr[0] * r[1]), dr[1]  # it has no second half
    else:
        dr = _directed(dr, sign, radians, OPERATOR)  # which is linear, and its own transpose
    return da, dr


@triton.jit
def _terms(q: "Pair", e: "Pair", COMPARATOR: tl.constexpr) -> tl.tensor:
    """Their sum is the dot product, the distance, or for L2 its square."""
    x, y = q[0] - e[0], q[1] - e[1]
    if COMPARATOR == "dot":
        terms = q[0] * e[0] + q[1] * e[1]
    elif COMPARATOR == "l1":
        terms = tl.abs(x) + tl.abs(y)
    elif COMPARATOR == "l2":
        terms = x * x + y * y
    else:
        terms = tl.sqrt(x * x + y * y)
    return terms


@triton.jit
def _match_gradients(
    q: "Pair", e: "Pair", grad: tl.tensor, COMPARATOR: tl.constexpr
) -> "tuple[Pair, Pair]":
    """Of a query and an entity, from that of their score. L2's is divided by the distance."""
    if COMPARATOR == "dot":
        dq, de = (grad * e[0], grad * e[1]), (grad * q[0], grad * q[1])
    else:
        x, y = q[0] - e[0], q[1] - e[1]
        if COMPARATOR == "l1":
            x = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))
            y = tl.where(y > 0, 1.0, tl.where(y < 0, -1.0, 0.0))
        elif COMPARATOR == "modulus":
            scale = tl.rsqrt(x * x + y * y + 1e-30)
            x, y = x * scale, y * scale
        dq, de = (-grad * x, -grad * y), (grad * x, grad * y)
    return dq, de


@triton.jit
def _candidate(
    number: tl.tensor, size: tl.tensor, m: tl.tensor, n: tl.tensor, own: tl.tensor
) -> tl.tensor:
    """Where a triple's answer, or for `number` past the triples a negative, is a candidate."""
    drawn, negative = tl.maximum(n - own, 1), number - size
    of_negative = negative // drawn * n + own + negative % drawn
    return tl.where(number < size, number // m * n + number % m, of_negative)


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    entities: tl.tensor,
    relations: tl.tensor,
    entity_ids: tl.tensor,
    relation_ids: tl.tensor,
    queries: tl.tensor,
    candidates: tl.tensor,
    candidate_ids: tl.tensor,
    by_triple: tl.tensor,
    by_candidate: tl.tensor,
    size: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    own: tl.tensor,
    half: tl.constexpr,
    width: tl.constexpr,
    relation_width: tl.constexpr,
    sign: tl.tensor,
    radians: tl.tensor,
    OPERATOR: tl.constexpr,
    COMPARATOR: tl.constexpr,
    FLOATS: tl.constexpr,
) -> None:
    """by_triple (3, B): the `_terms` of answer and anchor, and the query's squared norm.

    by_candidate (chunks, n): their squared norms.
    """
    number = tl.program_id(0).to(tl.int64)
    is_triple, place = number < size, _candidate(number, size, m, n, own)
    is_candidate = (number >= size) | (own > 0)
    entity_id = tl.load(entity_ids + size + number)
    tl.store(candidate_ids + place, entity_id, is_candidate)
    entity = entities + entity_id * width
    anchor = entities + tl.load(entity_ids + number, is_triple, 0) * width
    relation = relations + tl.load(relation_ids + number, is_triple, 0) * relation_width
    positive, loop = tl.zeros((FLOATS,), tl.float32), tl.zeros((FLOATS,), tl.float32)
    of_query, of_entity = tl.zeros((FLOATS,), tl.float32), tl.zeros((FLOATS,), tl.float32)
    start = 0
    while start < half:
        k = start + tl.arange(0, FLOATS)
        e = _load(entity, k, half, width)
        of_entity += _terms(e, e, "dot")
        if is_candidate:
            _store(candidates + place * width, k, half, width, e)
        if is_triple:
            a, r = _load(anchor, k, half, width), _load(relation, k, half, relation_width)
            q = _query(a, _directed(r, sign, radians, OPERATOR), OPERATOR)
            _store(queries + number * width, k, half, width, q)
            positive += _terms(q, e, COMPARATOR)
            loop += _terms(q, a, COMPARATOR)
            of_query += _terms(q, q, "dot")
        start += FLOATS
    tl.store(by_triple + number, tl.sum(positive), is_triple)
    tl.store(by_triple + size + number, tl.sum(loop), is_triple)
    if COMPARATOR == "l2":
        tl.store(by_triple + 2 * size + number, tl.sum(of_query), is_triple)
        tl.store(by_candidate + place, tl.sum(of_entity), is_candidate)


@triton.jit
def _score(
    value: tl.tensor, floor: tl.tensor, offset: tl.tensor, IS_L2: tl.constexpr, LIMIT: tl.constexpr
) -> "Pair":
    """And the factor of its gradient. `value` is what has been compared, or L2's square."""
    slope = tl.full(value.shape, 1.0, tl.float32)
    if IS_L2:
        distance = tl.sqrt(tl.maximum(value, floor, tl.PropagateNan.ALL))
        value, slope = -distance, tl.where(value < floor, 0.0, 1 / distance)
    score = offset + value
    if LIMIT > 0:
        slope = tl.where(tl.abs(score) > LIMIT, 0.0, slope)
        score = tl.where(score > LIMIT, LIMIT, tl.where(score < -LIMIT, -LIMIT, score))
    return score, slope


@triton.jit
def _shortfall(x: tl.tensor, margin: tl.tensor, HINGE: tl.constexpr) -> "Pair":
    """The loss of a margin `x`, and minus its derivative."""
    if HINGE:
        both = tl.maximum(margin - x, 0.0, tl.PropagateNan.ALL), tl.where(x < margin, 1.0, 0.0)
    else:
        small = tl.exp(-tl.abs(x))
        both = tl.maximum(-x, 0.0) + tl.log(1 + small), tl.where(x > 0, small, 1.0) / (1 + small)
    return both


@triton.jit(do_not_specialize=["entity_ids", "size", "m", "n", "own"])
def _losses(
    scores: tl.tensor,
    entity_ids: tl.tensor,
    candidate_ids: tl.tensor,
    floats: tl.tensor,
    by_triple: tl.tensor,
    by_candidate: tl.tensor,
    grads: tl.tensor,
    own_grads: tl.tensor,
    losses: tl.tensor,
    size: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    own: tl.tensor,
    offset: tl.tensor,
    margin: tl.tensor,
    temperature: tl.tensor,
    COMPARATOR: tl.constexpr,
    LIMIT: tl.constexpr,
    SOFTMAX: tl.constexpr,
    PAIRWISE: tl.constexpr,
    HINGE: tl.constexpr,
    RESOLUTION: tl.constexpr,
    SCORES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """grads (B, n) are those of the scores. own_grads (3, B): the answer's, the anchor's, and the
    sum of a triple's `grads`. It adds to the positive and negative `losses` (2, B).
    """
    triple = tl.program_id(0).to(tl.int64)
    n, size = n // ALIGNMENT * ALIGNMENT, size // ALIGNMENT * ALIGNMENT  # which only tells Triton
    chunk, weight = triple // m, tl.load(floats + triple) / size
    anchor = tl.load(entity_ids + triple).to(tl.int32)
    answer = tl.load(entity_ids + size + triple).to(tl.int32)
    IS_L2: tl.constexpr = COMPARATOR == "l2"
    SIGN: tl.constexpr = 1.0 if COMPARATOR == "dot" or COMPARATOR == "l2" else -1.0
    positive, by_positive = _score(SIGN * tl.load(by_triple + triple), 1e-30, offset, IS_L2, LIMIT)
    loop, by_loop = _score(SIGN * tl.load(by_triple + size + triple), 1e-30, offset, IS_L2, LIMIT)
    loop = tl.where(anchor == answer, -1e30, loop)
    # The first pass finds a softmax's greatest logit and its sum, and the second uses its shares.
    top, total = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    if SOFTMAX:
        top = tl.maximum(positive, loop)
        total = tl.exp(positive - top) + tl.exp(loop - top)
    shortfalls, slopes = tl.zeros((SCORES,), tl.float32), tl.zeros((SCORES,), tl.float32)
    grad_sums = tl.zeros((SCORES,), tl.float32)
    for PASS in tl.static_range(2):
        start = 0
        while start < n:
            j = start + tl.arange(0, SCORES)
            value, floor = tl.load(scores + triple * n + j, j < n, 0.0), 0.0
            if IS_L2:
                norms = tl.load(by_candidate + chunk * n + j, j < n, 0.0)
                norms += tl.load(by_triple + 2 * size + triple)
                value, floor = norms - 2 * value, norms * RESOLUTION + 1e-30
            score, slope = _score(value, floor, offset, IS_L2, LIMIT)
            if SOFTMAX:
                candidate = tl.load(candidate_ids + chunk * n + j, j < n, 0)
                counts = (j < n) & (candidate != anchor) & (candidate != answer)
                logit = score + tl.load(floats + size + chunk * n + j, j < n, 0.0)
            else:
                counts, logit = (j < n) & ((j >= own) | (j != triple % m)), temperature * score
            logit = tl.where(counts, logit, -1e30)
            if PASS == 0:
                before, top = top, tl.maximum(top, tl.max(logit))
                total = total * tl.exp(before - top)
                total += tl.sum(tl.where(counts, tl.exp(logit - top), 0.0))
            else:
                share = tl.where(counts, tl.exp(logit - top) * (1 / tl.maximum(total, 1.0)), 0.0)
                if not SOFTMAX:
                    each, falls = _shortfall(
                        positive - score if PAIRWISE else -score, margin, HINGE
                    )
                    shortfalls += share * each
                    share *= falls if PAIRWISE else falls / 2
                    slopes += share
                tl.store(grads + triple * n + j, weight * share * slope, j < n)
                grad_sums += weight * share * slope
            start += SCORES
    second, d_positive, d_loop = tl.sum(shortfalls), -tl.sum(slopes), 0.0
    if SOFTMAX:
        second = top - positive + tl.log(total)
        d_positive, d_loop = tl.exp(positive - top) / total - 1, tl.exp(loop - top) / total
    first = second
    if not (SOFTMAX or PAIRWISE):
        first, rises = _shortfall(positive, margin, HINGE)
        d_positive = -rises / 2
    tl.store(own_grads + triple, weight * d_positive * by_positive)
    tl.store(own_grads + size + triple, weight * d_loop * by_loop)
    tl.store(own_grads + 2 * size + triple, tl.sum(grad_sums))
    tl.store(losses + triple, tl.load(losses + triple) + weight * first)
    tl.store(losses + size + triple, tl.load(losses + size + triple) + weight * second)


@triton.jit(do_not_specialize=_VARYING)
def _backward(
    entities: tl.tensor,
    relations: tl.tensor,
    entity_ids: tl.tensor,
    relation_ids: tl.tensor,
    d_queries: tl.tensor,
    d_candidates: tl.tensor,
    own_grads: tl.tensor,
    candidate_sums: tl.tensor,
    d_entities: tl.tensor,
    d_relations: tl.tensor,
    size: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    own: tl.tensor,
    half: tl.constexpr,
    width: tl.constexpr,
    relation_width: tl.constexpr,
    sign: tl.tensor,
    radians: tl.tensor,
    OPERATOR: tl.constexpr,
    COMPARATOR: tl.constexpr,
    FLOATS: tl.constexpr,
) -> None:
    """candidate_sums (chunks, n): for L2, each one's sum of the scores' gradients."""
    number, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * FLOATS + tl.arange(0, FLOATS)
    e = _load(entities + tl.load(entity_ids + size + number) * width, k, half, width)
    de0, de1 = tl.zeros((FLOATS,), tl.float32), tl.zeros((FLOATS,), tl.float32)
    if (number >= size) | (own > 0):
        place = _candidate(number, size, m, n, own)
        de0, de1 = _load(d_candidates + place * width, k, half, width)
        if COMPARATOR == "l2":  # the part of the squared norm
            by_norm = tl.load(candidate_sums + place)
            de0, de1 = de0 - by_norm * e[0], de1 - by_norm * e[1]
    if number < size:
        a = _load(entities + tl.load(entity_ids + number) * width, k, half, width)
        relation = relations + tl.load(relation_ids + number) * relation_width
        r = _directed(_load(relation, k, half, relation_width), sign, radians, OPERATOR)
        q = _query(a, r, OPERATOR)
        g0, g1 = _load(d_queries + number * width, k, half, width)
        if COMPARATOR == "l2":
            by_query = tl.load(own_grads + 2 * size + number)
            g0, g1 = g0 - by_query * q[0], g1 - by_query * q[1]
        by_answer, answer = _match_gradients(q, e, tl.load(own_grads + number), COMPARATOR)
        by_loop, loop = _match_gradients(q, a, tl.load(own_grads + size + number), COMPARATOR)
        g = g0 + by_answer[0] + by_loop[0], g1 + by_answer[1] + by_loop[1]
        da, dr = _query_gradients(g, a, r, sign, radians, OPERATOR)
        _store(d_entities + number * width, k, half, width, (da[0] + loop[0], da[1] + loop[1]))
        _store(d_relations + number * relation_width, k, half, relation_width, dr)
        de0, de1 = de0 + answer[0], de1 + answer[1]
    _store(d_entities + (size + number) * width, k, half, width, (de0, de1))


class Step(NamedTuple):
    spec: ScoreSpec
    loss: LossSettings
    chunks: int
    in_chunk: bool  # a chunk's answers are candidates too
    operands: torch.dtype  # of the products
    pairwise: Callable[[str, Tensor, Tensor], Tensor]  # for the comparators that have no products

    def gradients(
        self, sign: float, tables: list[Tensor], ids: list[Tensor], floats: Tensor, losses: Tensor
    ) -> list[Tensor]:
        """Of the occurrences `ids` in the two `tables`. It adds to the `losses` (2, B)."""
        spec, loss, empty, size = self.spec, self.loss, floats.new_empty, len(ids[1])
        m, programs = size // self.chunks, len(ids[0]) - size
        own = m * self.in_chunk
        n, width = own + (programs - size) // self.chunks, spec.entity_dim
        half, is_l2 = triton.cdiv(width, 2), spec.comparator == "l2"
        block = min(triton.next_power_of_2(half), _FLOATS)
        warps = max(1, block // _BY_WARP)
        rest = (
            *(size, m, n, own, half, width, spec.relation_dim, sign, math.pi / spec.init_range),
            *(spec.model.fused, spec.comparator, block),
        )
        compared = [empty((self.chunks, count, width), dtype=self.operands) for count in (m, n)]
        candidate_ids = empty(n * self.chunks, dtype=torch.int32)
        by_triple, own_grads, by_candidate = (
            empty((3, size)),
            empty((3, size)),
            empty(n * self.chunks),
        )
        _forward[programs,](
            *tables, *ids, *compared, candidate_ids, by_triple, by_candidate, *rest, num_warps=warps
        )

        if has_products := spec.comparator in ("dot", "l2"):
            scores = bmm(compared[0], compared[1].mT)
        else:
            scores = self.pairwise(spec.comparator, *(each.requires_grad_() for each in compared))
        grads = torch.empty_like(scores, dtype=self.operands)
        _losses[size,](
            *(scores.detach(), ids[0], candidate_ids, floats, by_triple, by_candidate),
            *(grads, own_grads, losses),
            *(size, m, n, own, spec.offset, float(loss.margin)),
            float(loss.adversarial_temperature * loss.neg_adversarial_sampling),
            *(spec.comparator, spec.model.limit if math.isfinite(spec.model.limit) else 0),
            *(loss.softmax, loss.pairwise, loss.hinge, RESOLUTION[torch.float32], _SCORES),
            math.gcd(n, size, ALIGNMENT),
            num_warps=_WARPS,
        )
        if has_products:
            back = [bmm(grads, compared[1]), bmm(grads.mT, compared[0])]
        else:
            back = [each.contiguous() for each in torch.autograd.grad(scores, compared, grads)]

        sums = grads.sum(1, dtype=torch.float32) if is_l2 else by_candidate
        out = [empty((len(each), table.shape[1])) for each, table in zip(ids, tables, strict=True)]
        _backward[programs, triton.cdiv(half, block)](
            *tables, *ids, *back, own_grads, sums, *out, *rest, num_warps=warps
        )
        return out
