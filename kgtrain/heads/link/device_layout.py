"""A step's fixed shapes: the rows that it reads, and how their gradients are merged.

Merging needs the occurrences of each row side by side. That depends on the ids alone, so it is
worked out with the batch, and the step itself sorts nothing.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec, TableSpec
from kgtrain.core.errors import require
from kgtrain.heads.link.loss import NEGATIVES, POSITIVES, RELATION_ROWS, row_penalties
from kgtrain.kernels.cuda.updates import Runs, Update


class StepLayout:
    """A batch is a row of int64 *words*, and a row of floats: its weights, and then its shifts."""

    def __init__(self, settings: Settings, specs: Mapping[str, TableSpec]) -> None:
        require(not settings.batch.typed_negatives, "--typed_negatives is for the CPU: drop --gpu")
        batch, self.specs = settings.batch, specs
        self._spec = ScoreSpec.of(settings.model)
        self.triples, self.chunks = batch.triples, batch.triples // batch.chunk
        self.negatives = settings.negatives(specs[ENTITIES].rows)
        self.floats = self.triples * (1 + batch.neg_deg_sample) + self.chunks * self.negatives
        self._every = specs[RELATIONS].rows if settings.loss.relation_prediction else 0
        self.reads = {
            ENTITIES: 2 * self.triples + self.chunks * self.negatives,
            RELATIONS: self.triples + self._every,
        }
        if PROJECTIONS in specs:  # once for the positive scores, and once for the negative
            self.reads[PROJECTIONS] = 2 * self.triples
        self.updates = [update for update in self._updates(settings) if update.size]
        self.capacities = [min(u.size, specs[u.table].rows) for u in self.updates]
        self._sizes = [*self.reads.values()]
        for update, capacity in zip(self.updates, self.capacities, strict=True):
            self._sizes += [update.size, capacity + 1, capacity]
        self.words = sum(self._sizes)

    def _updates(self, settings: Settings) -> list[Update]:
        penalties, size = row_penalties(self._spec, settings), self.triples
        on_ends, on_negatives = penalties[POSITIVES], penalties[NEGATIVES]
        ends, entities, single = 2 * size, self.reads[ENTITIES], 2 * size * on_ends.once
        if settings.train.row_wise:
            updates = [
                Update(ENTITIES, slice(0, ends), True, on_ends, ends, single),
                Update(ENTITIES, slice(ends, entities), False, on_negatives, entities - ends),
            ]
            projections = [slice(0, size), slice(size, 2 * size)]
        else:
            penalised = entities if on_negatives.coefficient else ends
            updates = [Update(ENTITIES, slice(0, entities), False, on_ends, penalised, single)]
            projections = [slice(0, 2 * size)]
        relations = slice(0, self.reads[RELATIONS])
        updates.append(Update(RELATIONS, relations, False, penalties[RELATION_ROWS], size))
        return updates + [Update(PROJECTIONS, span) for span in projections if self._spec.projected]

    def ids(
        self, turn: int, anchors: Tensor, relations: Tensor, answers: Tensor, negatives: Tensor
    ) -> dict[str, Tensor]:
        """Each table's occurrences (..., n), in batches that ask for tails (`turn` 0) or heads."""
        if self._spec.inverse and turn:
            relations = relations + self.specs[RELATIONS].rows // 2
        every = torch.arange(self._every, device=relations.device)
        ids = {
            ENTITIES: torch.cat([anchors, answers, negatives.flatten(-2)], -1),
            RELATIONS: torch.cat([relations, every.expand(*relations.shape[:-1], -1)], -1),
        }
        return ids | {PROJECTIONS: relations.tile(2)} if self._spec.projected else ids

    def pack(self, ids: Mapping[str, Tensor]) -> Tensor:
        parts = [ids[name] for name in self.reads]
        for update, capacity in zip(self.updates, self.capacities, strict=True):
            parts += Runs.of(ids[update.table][..., update.span], capacity)
        return torch.cat(parts, -1)

    def unpack(self, words: Tensor) -> tuple[dict[str, Tensor], list[Runs]]:
        parts = iter(words.split(self._sizes))
        ids = {name: next(parts) for name in self.reads}
        return ids, [Runs(*(next(parts) for _ in Runs._fields)) for _ in self.updates]
