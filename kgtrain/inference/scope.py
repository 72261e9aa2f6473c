"""Which ends of which triples are ranked among what, and how that departs from the standard."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from kgtrain.config.options import EvalSettings
from kgtrain.core.arrays import ANSWER_COLUMN, NO_IDS, SIDES, Ids, Mask, Triples, blocks_of
from kgtrain.core.errors import require
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import among
from kgtrain.data.name_lists import ids_among, ids_of

Protocol = dict[str, Any]  # in types that JSON has. It is empty for the standard one.
_MOST_NAMED = 3


class Scope(NamedTuple):
    side: str = "both"
    relations: Ids = NO_IDS  # empty for all
    candidates: Ids = NO_IDS  # likewise, and sorted
    domains: Domains | None = None  # if ranking is typed

    @classmethod
    def of(
        cls, graph: Graph, settings: EvalSettings, domains: Domains | None, says: bool = False
    ) -> Self:
        relations = ids_of(settings.eval_relations, graph.relations, "the graph has no relation")
        names, candidates = settings.eval_candidates, NO_IDS
        if names:
            candidates = ids_among(names, graph.entities, "--eval_candidates", graph.labels, says)
        typed = domains if settings.typed_eval else None
        return cls(settings.eval_side, relations, candidates, typed)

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


def protocol_of(
    settings: EvalSettings,
    graph: Graph,
    scope: Scope,
    triples: Triples,
    most: int = 0,
    is_held_out: bool = False,
) -> Protocol:
    """Of ranking these `triples`, which are `within` the scope, by the model of the graph.

    If the caller knows that each `is_held_out`, that spares a pass over the training triples.
    """
    sampled, ranked = settings.neg_sample_size_eval, settings.ranked(len(triples), most)
    entities, listed = len(graph.entities), len(scope.candidates)
    departures = {
        "trained_on": not is_held_out and bool(among(graph, triples, *graph.trained).any()),
        "unknown_training": graph.has_unknown_ancestor or "train" not in graph.splits,
        "sampled_candidates": sampled if 0 < sampled < (listed or entities) else None,
        "typed": settings.typed_eval,
        "listed_candidates": listed,
        "relations": [*settings.eval_relations],
        "side": settings.eval_side if settings.eval_side != "both" else None,
        "unfiltered": not settings.eval_filter,
        "sampled_triples": ranked if ranked < len(triples) else None,
    }
    return {name: value for name, value in departures.items() if value}


def in_words(protocol: Mapping[str, Any]) -> str:
    """To stand beside a figure. Empty for the standard protocol."""
    words = {
        "trained_on": lambda _: "with triples that were trained on",
        "unknown_training": lambda _: "maybe with triples that were trained on",
        "sampled_candidates": "among {:,} sampled entities".format,
        "given_negatives": lambda _: "against the given negatives, unfiltered",
        "typed": lambda _: "among the relation's types",
        "listed_candidates": "among {:,} listed entities".format,
        "relations": lambda names: (
            f"only {', '.join(map(repr, names))}"
            if len(names) <= _MOST_NAMED
            else f"only {len(names):,} relations"
        ),
        "side": "only {}s".format,
        "unfiltered": lambda _: "unfiltered",
        "test_unfiltered": lambda _: "test facts not filtered",
        "sampled_triples": "a sample of {:,} triples".format,
        "not_reranked": lambda _: "without the reranker",
    }
    found = ", ".join(say(protocol[name]) for name, say in words.items() if name in protocol)
    return f"({found})" if found else ""
