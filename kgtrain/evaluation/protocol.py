"""How a ranking departs from the standard protocol: filtered, both ends, among all entities."""

from collections.abc import Mapping
from typing import Any

from kgtrain.options import EvalSettings

Protocol = dict[str, Any]  # in types that JSON has. It is empty for the standard one.

_MOST_NAMED = 3


def protocol_of(
    settings: EvalSettings, entities: int, listed: int, triples: int, most: int = 0
) -> Protocol:
    """`listed` counts the candidates of a list. `triples` are those of the question."""
    sampled, ranked = settings.neg_sample_size_eval, settings.ranked(triples, most)
    departures = {
        "sampled_candidates": sampled if 0 < sampled < (listed or entities) else None,
        "typed": settings.typed_eval,
        "listed_candidates": listed,
        "relations": [*settings.eval_relations],
        "side": settings.eval_side if settings.eval_side != "both" else None,
        "unfiltered": not settings.eval_filter,
        "sampled_triples": ranked if ranked < triples else None,
    }
    return {name: value for name, value in departures.items() if value}


def in_words(protocol: Mapping[str, Any]) -> str:
    """To stand beside a figure. Empty for the standard protocol."""
    words = {
        "trained_on": lambda _: "training triples",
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
