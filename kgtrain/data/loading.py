"""DATA as a graph: any source of triples, or a partition folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.config.reading import DESCRIBING, FILES, Reading, Weights
from kgtrain.core.errors import require

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph


def load_data(source: Any, reading: Reading, weights: Weights, split: str = "train") -> "Graph":
    from kgtrain.data.descriptions import described
    from kgtrain.data.partition_folder import partition_method, read_partition
    from kgtrain.data.sources import load_graph

    if not (isinstance(source, str | os.PathLike) and partition_method(Path(source))):
        return load_graph(source, reading, weights, split)
    reading.note_formless("a partition folder")
    graph = described(read_partition(Path(source)), reading)
    if graph.weights is None:
        require(weights is not Weights.READ, f"{source} has no weights: drop --has_edge_importance")
    else:
        require(weights is not Weights.REFUSED, f"{source} has weights: add --has_edge_importance")
    return graph if weights is Weights.READ else replace(graph, weights=None)


def with_lists(typed: dict[str, Any], encoding: str | None) -> dict[str, Any]:
    """Settings hold the names, not their file, so that a run does not hang on that."""
    if "eval_candidates" not in typed:
        return typed
    from kgtrain.data.name_lists import listed

    names = listed(typed["eval_candidates"], encoding, "--eval_candidates")
    return typed | {"eval_candidates": names}


def triples_of(source: Any, reading: Reading, split: str) -> "Graph":
    """Types and labels are left for the model's entities, of which the data may have only a few."""
    return load_data(source, replace(reading, **dict.fromkeys(DESCRIBING)), Weights.IGNORED, split)


def with_descriptions(graph: "Graph", reading: Reading) -> "Graph":
    from kgtrain.data.descriptions import described

    is_described = any(getattr(reading, name) for name in DESCRIBING)
    return described(graph, reading.of_entities) if is_described else graph


def note_encoding(reading: Reading, has_file: bool) -> None:
    if not (has_file or reading.given().keys() & FILES):
        reading.note_unused(["encoding"], "a command that reads no text file")
