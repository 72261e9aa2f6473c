"""The link-prediction head: what it reads and writes, however it is computed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from kgtrain.arrays import Floats, Ids, Rows, Side
from kgtrain.sampling.batches import Batch
from kgtrain.scoring.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec, TableSpec
from kgtrain.settings import BatchSettings, LossSettings
from kgtrain.store.gradients import NO_PENALTY, BlockSpec, Gradients
from kgtrain.timers import Timers

# The blocks of a step's update, in DGL-KE's order.
POSITIVES, NEGATIVES, RELATION_ROWS = "positives", "negatives", "relations"
POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS = "positive projections", "negative projections"


class Head(Protocol):
    def needs(self, batch: Batch) -> dict[str, Ids]:
        """The ids that the batch reads in each table."""

    def step(self, batch: Batch, rows: Mapping[str, Rows], out: Gradients) -> dict[str, float]:
        """Add the batch's gradients into `out`. Returns named losses, "loss" among them."""


def gradient_blocks(tables: Mapping[str, TableSpec], batch: BatchSettings) -> dict[str, BlockSpec]:
    def block(table: str, occurrences: int, once: bool = False) -> BlockSpec:
        return BlockSpec(table, min(occurrences, tables[table].rows), tables[table].width, once)

    blocks = {
        POSITIVES: block(ENTITIES, 2 * batch.triples, once=True),
        NEGATIVES: block(ENTITIES, batch.triples),
        RELATION_ROWS: block(RELATIONS, batch.triples),
    }
    if PROJECTIONS in tables:
        for name in (POSITIVE_PROJECTIONS, NEGATIVE_PROJECTIONS):
            blocks[name] = block(PROJECTIONS, batch.triples)
    return blocks


@dataclass(frozen=True)
class Operands:
    """The rows of some triples of a batch, and of the negatives at the same positions."""

    side: Side
    anchors: Rows
    answers: Rows
    negatives: Rows
    relations: Rows
    projections: Rows  # the relations again, in a model that has none
    weights: Floats  # of each triple in the batch's loss

    def __len__(self) -> int:
        return len(self.weights)

    def part(self, at: slice | Ids) -> "Operands":
        rows = (self.anchors, self.answers, self.negatives, self.relations, self.projections)
        anchors, answers, negatives, relations, projections = (each.part(at) for each in rows)
        return Operands(
            self.side, anchors, answers, negatives, relations, projections, self.weights[at]
        )


class Losses(NamedTuple):
    positive: float
    negative: float
    penalty: float


class LinkHead(ABC):
    def __init__(
        self, spec: ScoreSpec, loss: LossSettings, batch: BatchSettings, timers: Timers
    ) -> None:
        self._spec, self._loss, self._timers = spec, loss, timers
        self._chunk, self._in_chunk = batch.neg_sample_size, batch.neg_deg_sample
        self._penalty = (
            (loss.regularization_coef, loss.regularization_norm) if loss.penalised else NO_PENALTY
        )
        self._span = self._chunk  # triples computed at a time: whole chunks

    def needs(self, batch: Batch) -> dict[str, Ids]:
        entities = np.concatenate([batch.anchors, batch.answers, batch.negatives])
        needs = {ENTITIES: entities, RELATIONS: batch.relations}
        return needs | {PROJECTIONS: batch.relations} if self._spec.projected else needs

    def step(self, batch: Batch, rows: Mapping[str, Rows], out: Gradients) -> dict[str, float]:
        size = len(batch.weights)
        anchors, answers, negatives = (
            Rows(rows[ENTITIES].table, ids) for ids in rows[ENTITIES].ids.reshape(3, size)
        )
        relations = rows[RELATIONS]
        projections = rows.get(PROJECTIONS, relations)
        weights = batch.weights / np.float32(size)
        whole = Operands(batch.side, anchors, answers, negatives, relations, projections, weights)
        spans = (slice(start, start + self._span) for start in range(0, size, self._span))
        parts = [self._compute(whole.part(span), out) for span in spans]
        positive, negative, penalty = map(sum, zip(*parts, strict=True))

        losses: dict[str, float]
        losses = {} if self._loss.pairwise else {"pos_loss": positive, "neg_loss": negative}
        losses["loss"] = (positive + negative) / 2
        return losses | {"regularization": penalty} if self._loss.penalised else losses

    @abstractmethod
    def _compute(self, span: Operands, out: Gradients) -> Losses:
        """Add the gradients of a span into `out`, and return its part of the batch's losses."""

    def _merge_entities(
        self, span: Operands, out: Gradients, anchors: Floats, answers: Floats, negatives: Floats
    ) -> float:
        """Add the gradients of a span's entities, with their penalty, which is returned."""
        return (
            out[POSITIVES].add(span.anchors, anchors, self._penalty)
            + out[POSITIVES].add(span.answers, answers, self._penalty)
            + out[NEGATIVES].add(span.negatives, negatives, self._penalty)
        )
