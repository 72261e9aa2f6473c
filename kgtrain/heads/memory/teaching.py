"""A memory as the teacher of a decoder, and the check that both are of one graph."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.core.arrays import Triples
from kgtrain.core.errors import log, require
from kgtrain.data.graph import Graph, Renaming
from kgtrain.data.holdout import among, with_ancestor
from kgtrain.heads.memory.folder import locked

_SAMPLE = 1000
_LEAST_SHARE = 0.5  # of the smaller set, since either may have grown


def require_overlap(graph: Graph, triples: Triples, whose: str) -> None:
    """`whose` names their two owners. Of a graph with no training triples, nothing is known."""
    if not (count := len(graph.splits.get("train", ()))):
        return
    sample = triples[:: max(1, len(triples) // _SAMPLE)]
    share = among(graph, sample, *graph.splits.values()).mean() * max(1, len(triples) / count)
    require(
        share >= _LEAST_SHARE,
        f"{whose} are not of one graph: they have the same names, but only {share:.0%} of their "
        "triples in common",
    )


def in_memorys_ids(data: Graph, path: Path) -> Graph:
    with locked(path) as memory:
        Renaming(data, memory.graph, f"the data and the memory {path} are not of one graph")
        return data.after(memory.graph)


def with_targets(graph: Graph, path: Path) -> tuple[Graph, Any]:
    """The graph, cut to the training triples that have targets; and the arrays of those."""
    with locked(path) as memory:
        require(
            (graph.entities, graph.relations) == (memory.graph.entities, memory.graph.relations),
            f"the memory {path} does not have the names of --init_from first: build it from that "
            "model, or from one that started from it",
        )
        taught, targets = memory.graph.splits["train"], memory.targets().parts
        graph = with_ancestor(graph, memory.graph)
    train, again = graph.splits["train"], "build it again from this data"
    foreign = len(taught) - among(graph, taught, train).sum()
    require(
        not foreign,
        f"{foreign:,} of the {len(taught):,} triples of the memory {path} are not training triples "
        f"of the data: {again}",
    )
    if memory.added_count:
        log.warning(
            f"facts that were added to the memory have no targets: it has {memory.added_count:,}"
        )
    is_taught = among(graph, train, taught)
    if is_taught.all():
        return graph, targets
    # The memory's model was validated on a cut of the training triples.
    require(
        not len(graph.splits.get("valid", ())),
        f"the memory {path} lacks {(~is_taught).sum():,} of the training triples: {again}",
    )
    log.info(f"The {(~is_taught).sum():,} triples that the memory lacks are held out of training.")
    splits = graph.splits | {"train": train[is_taught], "valid": train[~is_taught]}
    weights = None if graph.weights is None else graph.weights[is_taught]
    return replace(graph, splits=splits, weights=weights), targets
