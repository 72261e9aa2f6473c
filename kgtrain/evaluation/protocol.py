"""How a ranking departs from the standard protocol: filtered, both ends, among all entities."""

from collections.abc import Mapping
from typing import Any

from kgtrain.arrays import Triples
from kgtrain.data.graph import Graph
from kgtrain.evaluation.held_out import among
from kgtrain.evaluation.scope import Scope
from kgtrain.options import EvalSettings

Protocol = dict[str, Any]  # in types that JSON has. It is empty for the standard one.

_MOST_NAMED = 3


def protocol_of(
    settings: EvalSettings, graph: Graph, scope: Scope, triples: Triples, most: int = 0
) -> Protocol:
    """Of ranking these `triples`, which are `within` the scope, by the model of the graph."""
    sampled, ranked = settings.neg_sample_size_eval, settings.ranked(len(triples), most)
    entities, listed = len(graph.entities), len(scope.candidates)
    departures = {
        "trained_on": bool(among(graph, triples, *graph.trained).any()),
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
    }
    found = ", ".join(say(protocol[name]) for name, say in words.items() if name in protocol)
    return f"({found})" if found else ""
