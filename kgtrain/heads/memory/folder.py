"""The memory folder. One file names the others, with their checksums, so a rename adds facts."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.options import ModelSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core import atomic, files
from kgtrain.core.arrays import SharedArray, Triples
from kgtrain.core.errors import require
from kgtrain.core.system import IS_WINDOWS, LOCK, folder_locked
from kgtrain.data.files import (
    graph_counts,
    graph_file_names,
    graph_files,
    map_array,
    read_graph_files,
    read_triples,
    table_file,
)
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import among
from kgtrain.data.targets import DTYPES, Targets
from kgtrain.heads.memory.datastore import Datastore, Keys, KnnSettings, in_order
from kgtrain.inference.model_folder import open_tables

FORMAT_VERSION = 1
INDEX = "memory.json"
_ADDED = re.compile(r"added-\d+\.npy|\.(added-\d+\.npy|memory\.json)\.\d+")  # or half written
_GRAPH_FILES = graph_file_names({"triples": ["train"], "ancestor_triples": 1})


def is_memory(path: Path) -> bool:
    return (path / INDEX).is_file()


def _key_file(table: str) -> str:
    return f"key_{table}.npy"


def _seal(index: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(index, sort_keys=True).encode()):08x}"


def _sealed(index: Mapping[str, Any]) -> dict[str, Any]:
    return {**index, "checksum": _seal(index)}


class MemoryFolder:
    """Get one from `locked`. A file is checked when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = index = files.read_versioned(path / INDEX, FORMAT_VERSION)
        with files.reading(path / INDEX):
            checksum = index.pop("checksum")
            require(checksum == _seal(index), "it has been damaged or changed since it was written")
        self.reach, self.added_count = KnnSettings(**index["reach"]), index["added"]
        self.additions: list[int] = index["additions"]  # the added triples' checksum, after each

    @property
    def identity(self) -> str:
        """Of its names, training triples and keys. Added facts leave it as it is."""
        sums = self._index["checksums"]
        return _seal({name: sums[name] for name in sums if name.split(".")[0] not in DTYPES})

    def _checked(self, name: str, checksum: int | None = None) -> Path:
        with files.reading(path := self.path / name):
            require(
                files.checksum(path)
                == (self._index["checksums"][name] if checksum is None else checksum),
                "it has been damaged or changed since it was written; build the memory again",
            )
        return path

    @cached_property
    def graph(self) -> Graph:
        """With the training triples that it was built from."""
        for name in graph_file_names(self._index):
            self._checked(name)
        return read_graph_files(self.path, self._index)

    @cached_property
    def added(self) -> Triples:
        if not self.added_count:
            return np.empty((0, 3), np.int32)
        path = self._checked(f"added-{self.added_count}.npy", self.additions[-1])
        sizes = len(self.graph.entities), len(self.graph.relations)
        return read_triples(path, self.added_count, *sizes)

    def datastore(self) -> Datastore:
        if model := self._index["keys"]:
            settings = ModelSettings(**model)
            paths = {t: self._checked(_key_file(t)) for t in ScoreSpec.of(settings).tables(0, 0)}
            tables = open_tables(paths, settings, self.graph)
            keys = Keys(settings, {name: table.array for name, table in tables.items()})
        else:
            keys = Keys(None, {ENTITIES: map_array(self._checked(_key_file(ENTITIES)))})
        return Datastore(keys, [self.graph.splits["train"], self.added])

    def targets(self) -> Targets:
        for name in DTYPES:
            self._checked(table_file(self.path, name).name)
        return read_targets(self.path)

    def add(self, triples: Triples) -> int:
        """Under `locked`. Returns how many were new."""
        triples = triples[~among(self.graph, triples, self.graph.splits["train"])]
        added = in_order(np.concatenate([self.added, triples]))
        if count := len(added) - self.added_count:
            with atomic.new_file(path := self.path / f"added-{len(added)}.npy") as new:
                checksum = files.write(new, files.array_blocks(added))
            index = self._index | {"added": len(added), "additions": [*self.additions, checksum]}
            with atomic.new_file(self.path / INDEX) as new:
                files.write(new, files.json_blocks(_sealed(index)))
            files.flush(self.path)
            for old in self.path.iterdir():
                if _ADDED.fullmatch(old.name) and old != path:
                    old.unlink()
        return count


@contextmanager
def locked(path: Path, to_write: bool = False) -> Iterator[MemoryFolder]:
    """No other process adds to it meanwhile."""
    require(is_memory(path), f"{path} is not a memory: it has no {INDEX}")
    with folder_locked(path, to_write):
        yield MemoryFolder(path)


def read_targets(folder: Path) -> Targets:
    with files.reading(folder):
        targets = Targets({name: SharedArray.of_file(table_file(folder, name)) for name in DTYPES})
        targets.check()
    return targets


def require_place(folder: Path, overwrite: bool) -> None:
    """Only an empty folder is replaced or, if told to, a memory with nothing else in it."""
    require(folder != Path.cwd(), "a memory cannot replace the current folder: name a new one")
    if not (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        return
    require(is_memory(folder), f"{folder} exists, and is not a memory")
    keys = map(_key_file, (ENTITIES, RELATIONS, PROJECTIONS))
    own = {INDEX, LOCK, *_GRAPH_FILES, *keys, *(f"{name}.npy" for name in DTYPES)}
    for path in folder.iterdir():
        is_own = path.name in own or atomic.is_staging(path) or _ADDED.fullmatch(path.name)
        require(bool(is_own), f"{folder} holds {path.name}, which is no part of a memory")
    added = ", and facts that were added to it" * any(folder.glob("added-*"))
    require(
        overwrite, f"{folder} holds a memory{added}: replace it with --overwrite, or overwrite=True"
    )


def write_memory(
    folder: Path,
    graph: Graph,
    keys: Keys,
    reach: KnnSettings,
    targets: Mapping[str, np.ndarray],
    overwrite: bool,
) -> None:
    """`graph` has the names, and the training triples `in_order`."""
    arrays = {_key_file(name): table for name, table in keys.tables.items()}
    arrays |= {table_file(folder, name).name: array for name, array in targets.items()}
    contents = graph_files(graph) | {name: files.array_blocks(a) for name, a in arrays.items()}
    with ExitStack() as stack, atomic.new_folder(folder) as new:
        index = {
            "format_version": FORMAT_VERSION,
            **graph_counts(graph),
            "keys": keys.settings and vars(keys.settings),
            "reach": reach._asdict(),
            "checksums": {name: files.write(new / name, each) for name, each in contents.items()},
            "added": 0,
            "additions": [],
        }
        files.write(new / INDEX, files.json_blocks(_sealed(index)))
        if is_memory(folder) and not IS_WINDOWS:  # which could not rename it then
            stack.enter_context(folder_locked(folder, to_write=True))  # facts may be on their way
        require_place(folder, overwrite)  # something may have come meanwhile
