"""The memory folder, and the targets that it gives a decoder. A rename of its index adds facts."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.options import ModelSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS
from kgtrain.core import atomic, files
from kgtrain.core.arrays import NO_TRIPLES, Triples
from kgtrain.core.atomic import DAMAGED, FolderFormat, write_files
from kgtrain.core.errors import log, require
from kgtrain.core.system import IS_WINDOWS, LOCK, folder_locked
from kgtrain.data.files import (
    TARGET_FILES,
    array_files,
    graph_counts,
    graph_file_names,
    graph_files,
    map_array,
    open_tables,
    read_graph_files,
    read_targets,
    read_triples,
)
from kgtrain.data.graph import Graph, Renaming
from kgtrain.data.holdout import among, with_ancestor
from kgtrain.data.targets import Targets
from kgtrain.heads.memory.datastore import Datastore, Keys, KnnSettings, in_order

INDEX = "memory.json"
_ADDED = re.compile(r"added-\d+\.npy|\.(added-\d+\.npy|memory\.json)\.\d+")  # or half written
_GRAPH_FILES = graph_file_names({"triples": ["train"], "ancestor_triples": 1})
_KEY_FILES = {table: f"key_{table}.npy" for table in (ENTITIES, RELATIONS, PROJECTIONS)}
_FILES = {LOCK, *_GRAPH_FILES, *_KEY_FILES.values(), *TARGET_FILES}
_SAMPLE = 1000
_LEAST_SHARE = 0.5  # of the smaller set, since either may have grown


def _added_files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _ADDED.fullmatch(path.name)}


MEMORY = FolderFormat(
    "memory",
    INDEX,
    version=1,
    damaged=DAMAGED + "; build the memory again",
    unlisted=lambda folder: _FILES | _added_files(folder),
    also_lost=lambda folder: ", and facts that were added to it" * any(folder.glob("added-*")),
)
is_memory, require_place = MEMORY.is_at, MEMORY.require_place


@contextmanager
def new_memory(
    folder: Path,
    graph: Graph,
    keys: Keys,
    knn: KnnSettings,
    targets: Mapping[str, np.ndarray],
    overwrite: bool,
) -> Iterator[Path]:
    """It is whole in here, and then takes its place. `graph` has the triples `in_order`."""
    tables = {_KEY_FILES[name]: files.array_blocks(table) for name, table in keys.tables.items()}
    with ExitStack() as stack, MEMORY.replacing(folder, overwrite) as new:
        index = {
            **graph_counts(graph),
            "keys": keys.settings and keys.settings.stored(),
            "reach": knn._asdict(),
            "checksums": write_files(new, graph_files(graph) | tables | array_files(targets)),
            "added": 0,
            "additions": [],
        }
        MEMORY.write_index(new, _sealed(index))
        if is_memory(folder) and not IS_WINDOWS:  # which could not rename it then
            stack.enter_context(folder_locked(folder, to_write=True))  # facts may be on their way
        yield new


@contextmanager
def locked(path: Path, to_write: bool = False) -> Iterator["MemoryFolder"]:
    """No other process adds to it meanwhile."""
    require(is_memory(path), f"{path} is not a memory: it has no {INDEX}")
    with folder_locked(path, to_write):
        yield MemoryFolder(path)


class MemoryFolder:
    """Get one from `locked`. A file is verified when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = index = MEMORY.read_index(path)
        checksum = index.pop("checksum", None)
        MEMORY.compare(path / INDEX, _checksum(index), checksum)
        self.knn, self.added_count = KnnSettings(**index["reach"]), index["added"]
        self.additions: list[int] = index["additions"]  # the added triples' checksum, after each

    @property
    def identity(self) -> str:
        """Of its names, training triples and keys. Added facts leave it as it is."""
        sums = self._index["checksums"]
        return _checksum({name: sums[name] for name in sums if name not in TARGET_FILES})

    @cached_property
    def graph(self) -> Graph:
        """With the training triples that it was built from."""
        self._verify(graph_file_names(self._index))
        return read_graph_files(self.path, self._index)

    @cached_property
    def added(self) -> Triples:
        if not self.added_count:
            return NO_TRIPLES
        MEMORY.verify(self.path, {(name := f"added-{self.added_count}.npy"): self.additions[-1]})
        sizes = len(self.graph.entities), len(self.graph.relations)
        return read_triples(self.path / name, self.added_count, *sizes)

    def datastore(self) -> Datastore:
        self._verify(name for name in _KEY_FILES.values() if name in self._index["checksums"])
        paths = {table: self.path / name for table, name in _KEY_FILES.items()}
        if model := self._index["keys"]:
            tables = open_tables(paths, settings := ModelSettings(**model), self.graph)
            keys = Keys(settings, {name: table.array for name, table in tables.items()})
        else:
            keys = Keys(None, {ENTITIES: map_array(paths[ENTITIES])})
        return Datastore(keys, [self.graph.splits["train"], self.added])

    def targets(self) -> Targets:
        self._verify(TARGET_FILES)
        return read_targets(self.path)

    def add(self, triples: Triples) -> int:
        """Under `locked`. Returns how many were new."""
        triples = triples[~among(self.graph, triples, self.graph.splits["train"])]
        added = in_order(np.concatenate([self.added, triples]))
        if count := len(added) - self.added_count:
            with atomic.new_file(path := self.path / f"added-{len(added)}.npy") as new:
                checksum = files.write(new, files.array_blocks(added))
            index = self._index | {"added": len(added), "additions": [*self.additions, checksum]}
            MEMORY.commit(self.path, _sealed(index))
            for name in _added_files(self.path) - {path.name}:
                (self.path / name).unlink()
        return count

    def _verify(self, names: Iterable[str]) -> None:
        MEMORY.verify(self.path, self._index["checksums"], names)


def _sealed(index: Mapping[str, Any]) -> dict[str, Any]:
    """With a checksum of its own."""
    return {**index, "checksum": _checksum({"format_version": MEMORY.version, **index})}


def _checksum(values: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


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
            f"the memory {path} does not have the names of --init_from first: grow that model "
            "with --objective link, and build the memory from the result",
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
    if added := memory.added_count:
        log.warning(f"facts that were added to the memory have no targets: it has {added:,}")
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
