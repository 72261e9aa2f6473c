"""A memory as the teacher of a decoder."""

from dataclasses import replace
from pathlib import Path

from kgtrain.data.graph import Graph
from kgtrain.data.renaming import Renaming
from kgtrain.errors import log
from kgtrain.evaluation.held_out import among, with_ancestor
from kgtrain.memory.folder import locked
from kgtrain.sections import require


def in_memorys_ids(data: Graph, path: Path) -> Graph:
    with locked(path) as memory:
        Renaming(data, memory.graph, f"the data and the memory {path} are not of one graph")
        return data.after(memory.graph)


def with_targets(graph: Graph, path: Path) -> Graph:
    """The graph, which is in the memory's ids, cut to the training triples that have targets."""
    with locked(path) as memory:
        taught, targets = memory.graph.splits["train"], memory.targets()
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
        return replace(graph, targets=targets)
    # The memory's model was validated on a cut of the training triples.
    require(
        not len(graph.splits.get("valid", ())),
        f"the memory {path} lacks {(~is_taught).sum():,} of the training triples: {again}",
    )
    log.info(f"The {(~is_taught).sum():,} triples that the memory lacks are held out of training.")
    splits = graph.splits | {"train": train[is_taught], "valid": train[~is_taught]}
    weights = None if graph.weights is None else graph.weights[is_taught]
    return replace(graph, splits=splits, weights=weights, targets=targets)
