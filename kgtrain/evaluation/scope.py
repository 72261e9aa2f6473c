"""The user's own question: which ends of which triples are ranked, and among what."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from kgtrain.arrays import ANSWER_COLUMN, SIDES, Ids, Mask, Triples
from kgtrain.blocks import blocks_of
from kgtrain.data.graph import Graph
from kgtrain.data.name_lists import ids_among, ids_of
from kgtrain.options import EvalSettings
from kgtrain.sampling.domains import Domains
from kgtrain.sections import require


def _every() -> Ids:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Scope:
    side: str = "both"
    relations: Ids = field(default_factory=_every)  # empty for all
    candidates: Ids = field(default_factory=_every)  # likewise, and sorted
    domains: Domains | None = None  # if ranking is typed

    @classmethod
    def of(
        cls, graph: Graph, settings: EvalSettings, domains: Domains | None, says: bool = False
    ) -> Self:
        relations = ids_of(settings.eval_relations, graph.relations, "the graph has no relation")
        names, candidates = settings.eval_candidates, _every()
        if names:
            candidates = ids_among(names, graph.entities, "--eval_candidates", graph.labels, says)
        return cls(
            settings.eval_side, relations, candidates, domains if settings.typed_eval else None
        )

    @property
    def is_whole(self) -> bool:
        """Whether every triple is asked about."""
        return not (len(self.relations) or len(self.candidates))

    def asks(self, triples: Triples) -> Mask:
        """(2, n): for the tail of each, then for its head. The answer must be a candidate."""
        asked = np.ones((len(SIDES), len(triples)), bool)
        for own, side in zip(asked, SIDES, strict=True):
            own &= self.side in (side, "both")
            for column, ids in [(1, self.relations), (ANSWER_COLUMN[side], self.candidates)]:
                if len(ids):
                    own &= np.isin(triples[:, column], ids)
        return asked

    def positions(self, triples: Triples) -> Ids:
        """Of those that are asked about."""
        masks = (self.asks(block).any(axis=0) for block in blocks_of(triples))
        return np.flatnonzero(np.concatenate([np.empty(0, bool), *masks]))

    def within(self, triples: Triples) -> Triples:
        return triples if self.is_whole else triples[self.positions(triples)]

    def require_some(self, triples: Triples, split: str) -> None:
        require(
            len(self.within(triples)) > 0,
            f"no {split} triple is left to rank: one must be of --eval_relations, and have one of "
            "--eval_candidates on the --eval_side",
        )
