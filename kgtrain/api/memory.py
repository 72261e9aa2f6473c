"""Building a memory, and adding facts to it."""

import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kgtrain.api.predict import count_of
from kgtrain.config.reading import DESCRIBING, NAMES, Reading
from kgtrain.core import files
from kgtrain.core.arrays import NO_TRIPLES
from kgtrain.core.errors import log, require
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.holdout import among, with_ancestor
from kgtrain.data.loading import triples_of
from kgtrain.heads.memory.building import coverage, target_arrays
from kgtrain.heads.memory.datastore import Datastore, Keys, KnnSettings, in_order
from kgtrain.heads.memory.folder import (
    MemoryFolder,
    locked,
    new_memory,
    require_overlap,
    require_place,
)
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import find_model

_MOST_NEIGHBOURS = 1024


def _facts_of(source: Any, reading: Reading) -> Graph:
    reading.note_unused([*DESCRIBING, "label_columns", "weight_column"], "a memory")
    data = triples_of(source, reading, "train")
    data.split("train", "a memory")
    return data


def add_facts(path: Path, source: Any, reading: Reading) -> int:

    require(not find_model(path), f"{path} holds a model or a decoder: only a memory takes facts")
    with locked(path, to_write=True) as memory:
        data = _facts_of(source, reading)
        given = len(data.splits["train"])
        if others := [split for split in data.splits if split != "train"]:
            log.warning(f"the data's {' and '.join(others)} triples stay out")
        count = memory.add(data.renumbered("train", memory.graph, strict=True, owner="memory"))
    rest = f" It had the other {given - count:,}, or they repeat." * (count < given)
    log.info(f"Added {count:,} fact{'s' * (count != 1)} to {path}.{rest}")
    return count


@dataclass(frozen=True)
class MemoryRequest:
    """The fields are named as the flags of `kgtrain memory build` are."""

    output: Path
    data: Any
    reading: Reading
    neighbours: int | None
    temperature: Any
    exact: bool
    overwrite: bool


def build_memory(model: StoredModel, request: MemoryRequest) -> None:
    with _built(model, request):
        pass


@contextmanager
def _built(model: StoredModel, request: MemoryRequest) -> Iterator[Path]:
    """The new folder, which takes its place afterwards."""
    output, overwrite, usual = request.output, request.overwrite, KnnSettings()
    count = count_of("neighbours", request.neighbours, usual.neighbours)
    require(count <= _MOST_NEIGHBOURS, f"--neighbours must be at most {_MOST_NEIGHBOURS}")
    temperature = usual.temperature if request.temperature is None else request.temperature
    is_valid = isinstance(temperature, numbers.Real) and 0 < float(temperature) < math.inf
    require(is_valid, f"--temperature must be a number above 0, not {temperature!r}")
    require_place(folder := output.resolve(), overwrite)
    model.verify()
    splits = _splits(model, request.data, request.reading)
    train, knn = in_order(splits["train"]), KnnSettings(count, float(temperature))
    store = Datastore(Keys.of_model(model), [train])
    with files.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tqdm(total=2 * len(train), unit="answer", leave=False, delay=1, disable=None) as bar:
            targets = target_arrays(store, knn, request.exact, folder.parent, bar.update)
    graph = Graph(model.graph.entities, model.graph.relations, {"train": train})
    graph = with_ancestor(graph, model.graph) if model.graph.trained else graph  # in the keys
    with new_memory(folder, graph, store.keys, knn, targets, overwrite) as new:
        yield new
    log.info(
        f"Saved the {len(targets['queries']):,} queries of {len(train):,} triples in "
        f"{output}. Their targets drop {targets['dropped'].mean():.0%} of the probability."
    )
    for split in ("train", "valid"):
        if len(splits.get(split, ())):
            share, probability = coverage(store, knn, splits[split])
            mean = f"a mean probability of {probability:.3f}"
            log.info(f"{split}: {share:.0%} of answers get a vote, at {mean}")


def is_memory_of(model: StoredModel, path: Path) -> bool:
    """Whether most of its facts are the model's. A killed update may have changed some."""
    with locked(path) as memory:
        own, graph = memory.graph, model.graph
    shared = among(graph, own.renumbered("train", graph, strict=False), *graph.splits.values())
    return bool(2 * shared.sum() >= own.counts["train"])


def rebuild_memories(model: StoredModel, paths: Iterable[Path], removed: Graph | None) -> None:
    """From an updated model, each with its settings and its added facts. All change, or none."""
    graph, gone = model.graph, removed.in_ids_of(model.graph) if removed else NO_TRIPLES
    with ExitStack() as stack:
        for path in sorted({path.resolve() for path in paths}):
            request = MemoryRequest(path, None, Reading(), *MemoryFolder(path).knn, False, True)
            new = MemoryFolder(stack.enter_context(_built(model, request)))
            old = MemoryFolder(path)  # which is locked by now
            added = replace(old.graph, splits={"added": old.added}).in_ids_of(graph)
            new.add(added[~among(graph, added, gone)])


def _splits(model: StoredModel, source: Any, reading: Reading) -> dict[str, Any]:
    graph = model.graph
    if source is None:
        require("train" in graph.splits, "the model's folder holds no triples: give DATA")
        reading.note_unused(NAMES, "the triples that are kept with the model")
        return graph.splits
    data = _facts_of(source, reading)
    train = data.renumbered("train", graph, strict=True)
    require_overlap(graph, train, "the model and the data")
    own, held = graph.trained, [graph.splits.get(name, train[:0]) for name in SPLITS[1:]]
    # What the model was validated on must stay unknown, to fit a mixture on.
    if (is_held := among(graph, train, *held) & ~among(graph, train, *own)).any():
        log.info(f"{is_held.sum():,} triples stay out, since the model has them held out.")
    require(not is_held.all(), "the model has all those triples held out: give its training data")
    valid = graph.splits.get("valid", train[:0])
    if "valid" in data.splits.keys() - graph.splits.keys():
        valid = data.renumbered("valid", graph, strict=False)
    return {"train": train[~is_held], "valid": valid[~among(graph, valid, *own)]}
