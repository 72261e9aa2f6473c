"""The link-prediction head: what it reads and writes, however it is computed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kgtrain.config.options import LossSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.config.weights import WEIGHTS
from kgtrain.core.arrays import Floats, Ids, Mask, Rows, Side
from kgtrain.core.timers import Timers
from kgtrain.heads.link.sampler import Batch, Support
from kgtrain.kernels.cpu.rows import NO_PENALTY, Penalty
from kgtrain.storage.tables import Gradients, GradientSpec, Specs

# The blocks of a step's update, in DGL-KE's order.
POSITIVES, NEGATIVES, RELATION_ROWS = "positives", "negatives", "relations"
POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS = "positive projections", "negative projections"
# `Objective.support_losses`, on tensors.
SupportLosses = Callable[[Any, Any, Any, Any], Any]


def damping(table: str, settings: Settings) -> float:
    """So that the steps which are taken from the same rows together go no further than one may.

    Few of those meet the same entity. A sharded update is already the sum of a round's steps.
    """
    workers = settings.compute.num_proc
    steps = workers * (1 + settings.train.async_update)
    summed = workers if settings.shards.sharded else 1
    return 0.0 if table == ENTITIES else (steps**2 - 1) / summed**2


def gradient_blocks(
    tables: Specs, settings: Settings, support_width: int = 0
) -> dict[str, GradientSpec]:
    """The last block of each table can hold the rows of all its blocks."""

    def block(table: str, occurrences: int, once: bool = False) -> GradientSpec:
        rows, width = min(occurrences, tables[table].rows), tables[table].width
        return GradientSpec(table, rows, width, once, damping(table, settings))

    triples = settings.batch.triples
    negatives = triples // settings.batch.chunk * settings.negatives(tables[ENTITIES].rows)
    negatives += triples * support_width
    relations = tables[RELATIONS].rows if settings.loss.relation_prediction else triples
    blocks = {
        POSITIVES: block(ENTITIES, 2 * triples, once=True),
        NEGATIVES: block(ENTITIES, 2 * triples + negatives),
        RELATION_ROWS: block(RELATIONS, relations),
    }
    if PROJECTIONS in tables:
        for name in (POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS):
            blocks[name] = block(PROJECTIONS, triples)
    if WEIGHTS in tables:
        rate = settings.train.module_lr / (settings.train.lr or math.inf)
        blocks[WEIGHTS] = replace(block(WEIGHTS, tables[WEIGHTS].rows), rate=rate)
    return blocks


def row_penalties(spec: ScoreSpec, settings: Settings) -> dict[str, Penalty]:
    """The penalty on the rows of each block. DURA has another part, on queries."""
    loss = settings.loss
    entities = negatives = relations = NO_PENALTY
    per_triple = loss.regularization_coef / settings.batch.triples
    if loss.regularizer == "N3":
        entities = relations = Penalty(per_triple, 3, is_complex=spec.model.fused == "complex")
    elif loss.regularizer == "DURA":
        entities = Penalty(per_triple * spec.dura_weights[0], 2)
    elif loss.penalised:
        negatives = relations = Penalty(loss.regularization_coef, loss.regularization_norm)
        entities = negatives._replace(once=True)
    return {POSITIVES: entities, NEGATIVES: negatives, RELATION_ROWS: relations}


def named_losses(
    loss: LossSettings, positive: float, negative: float, relation: float, penalty: float
) -> dict[str, float]:
    """Those that a run with these settings reports."""
    losses = {} if loss.pairwise or loss.softmax else {"pos_loss": positive, "neg_loss": negative}
    losses["loss"] = (positive + negative) / 2
    if loss.relation_prediction:
        losses["relation_loss"] = relation
    return losses | {"regularization": penalty} if loss.penalised else losses


@dataclass(frozen=True)
class TripleRows:
    """The rows of some triples of a batch."""

    side: Side
    anchors: Rows
    answers: Rows
    relations: Rows
    projections: Rows  # the relations again, in a model that has none
    weights: Floats  # of each triple in the batch's loss
    dither: Floats
    takes: Mask | None  # as in a batch

    def __len__(self) -> int:
        return len(self.weights)

    def part(self, at: slice | Ids) -> "TripleRows":
        rows = (self.anchors, self.answers, self.relations, self.projections)
        anchors, answers, relations, projections = (each.part(at) for each in rows)
        rest = self.weights[at], self.dither[at], None if self.takes is None else self.takes[at]
        return TripleRows(self.side, anchors, answers, relations, projections, *rest)


class ChunkRows(NamedTuple):
    """What the triples of one chunk are compared with."""

    negatives: Rows
    candidates: Ids  # the negatives' ids, after those of the chunk's answers if these count too
    logq: Floats  # the correction of the candidates' scores in a softmax
    types: Ids | None = None  # of the candidates, if a triple takes only some
    support: Support | None = None  # whose entities are rows of the negatives' table


Chunks = list[ChunkRows]


class Losses(NamedTuple):
    positive: float
    negative: float
    penalty: float


class LinkLoss(ABC):
    def __init__(self, settings: Settings, tables: Specs, timers: Timers) -> None:
        self._spec, self._loss, self._timers = ScoreSpec.of(settings.model), settings.loss, timers
        self._chunk, self._in_chunk = settings.batch.chunk, settings.batch.neg_deg_sample
        self._negatives = settings.negatives(tables[ENTITIES].rows)
        self._relation_rows = tables[RELATIONS].rows
        self._penalties = row_penalties(self._spec, settings)
        # Adagrad by coordinate takes a table's sum, so one block spares it a pass over the rows.
        is_apart = settings.train.row_wise or self._penalties[POSITIVES].once
        self._ends = POSITIVES if is_apart else NEGATIVES  # the block of the triples' own entities
        self._span = self._chunk  # triples computed at a time: whole chunks
        self._weights = {WEIGHTS: np.arange(tables[WEIGHTS].rows)} if WEIGHTS in tables else {}
        self.module = None
        if self._spec.has_module:
            from kgtrain.heads.link.modules import TrainedModule

            self.module = TrainedModule(self._spec, settings.train.dropout)
            self._spec = self.module.spec

    def needs(self, batch: Batch) -> dict[str, Ids]:
        own = [batch.support.entities] if batch.support else []
        entities = np.concatenate([batch.anchors, batch.answers, batch.negatives, *own], axis=None)
        _, relations = self._spec.directed(batch.side, batch.relations, self._relation_rows)
        if self._loss.relation_prediction:
            relations = np.concatenate([relations, np.arange(self._relation_rows)])
        needs = {ENTITIES: entities, RELATIONS: relations, **self._weights}
        return needs | {PROJECTIONS: relations} if self._spec.projected else needs

    def step(self, batch: Batch, rows: Mapping[str, Rows], out: Gradients) -> dict[str, float]:
        loss, size, module = self._loss, len(batch.weights), self.module
        whole, shared = self._split(batch, rows)
        parts = []
        with module.stepping(rows.get(WEIGHTS), batch.dither, out) if module else nullcontext():
            for start in range(0, size, self._span):
                span, first = whole.part(slice(start, start + self._span)), start // self._chunk
                chunks = shared[first : first + len(span) // self._chunk]
                parts.append(self._compute(span, chunks, out))
        positive, negative, penalty = map(math.fsum, zip(*parts, strict=True))

        relation = 0.0
        if loss.relation_prediction:
            every_relation = rows[RELATIONS].part(slice(size, None))
            relation = self._predict_relations(whole, every_relation, out)
        if loss.regularizer == "DURA":
            weight = loss.regularization_coef / size * self._spec.dura_weights[1]
            penalty += self._penalise_queries(whole, weight, out)
        return named_losses(loss, positive, negative, relation, penalty)

    def _split(self, batch: Batch, rows: Mapping[str, Rows]) -> tuple[TripleRows, Chunks]:
        size, entities = len(batch.weights), rows[ENTITIES]
        side, _ = self._spec.directed(batch.side, batch.relations, self._relation_rows)
        anchors, answers = entities.part(slice(size)), entities.part(slice(size, 2 * size))
        relations = rows[RELATIONS].part(slice(size))
        weights = batch.weights / np.float32(size)
        projections = rows.get(PROJECTIONS, relations)
        rest = weights, batch.dither, batch.takes
        whole = TripleRows(side, anchors, answers, relations, projections, *rest)
        drawn, supported = np.split(entities.ids[2 * size :], [batch.negatives.size])
        candidates = negatives = drawn.reshape(batch.negatives.shape)
        if self._in_chunk:
            candidates = np.hstack([answers.ids.reshape(len(negatives), -1), negatives])
        types = [None] * len(negatives) if batch.types is None else [*batch.types]
        supports: list[Any] = [None] * len(negatives)
        if batch.support:
            parts = supported.reshape(size, -1), *batch.support[1:]
            supports = [*map(Support, *(np.split(part, len(negatives)) for part in parts))]
        chunks = zip(negatives, candidates, batch.logq, types, supports, strict=True)
        return whole, [ChunkRows(Rows(entities.table, each[0]), *each[1:]) for each in chunks]

    @abstractmethod
    def _compute(self, span: TripleRows, shared: Chunks, out: Gradients) -> Losses:
        """Add the gradients of a span into `out`, and return its part of the batch's losses."""

    def _predict_relations(self, batch: TripleRows, every: Rows, out: Gradients) -> float:
        """Add the gradients of the softmax over `every` relation. Returns its weighted loss."""
        raise NotImplementedError

    def _penalise_queries(self, batch: TripleRows, weight: float, out: Gradients) -> float:
        """The same for weight * the squared norms of the queries from both ends of each triple."""
        raise NotImplementedError

    def _merge(self, block: str, rows: Rows, gradients: Floats, out: Gradients) -> float:
        """Add gradients into a block, with those of its penalty, which is returned."""
        into = self._ends if block == POSITIVES else block
        return out[into].add(rows, gradients, self._penalties[block])
