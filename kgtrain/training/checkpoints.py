"""The checkpoint folder: snapshots that never change, and one file that names the current ones.

Replacing that file makes a checkpoint current. A snapshot goes only when nothing names it.
"""

import json
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.recipes import Plan
from kgtrain.config.settings import Settings
from kgtrain.core import files
from kgtrain.core.arrays import SharedArray, Sliced
from kgtrain.core.files import PARTS, WEIGHTS
from kgtrain.data.files import graph_counts, graph_files, read_graph_files, table_file
from kgtrain.data.graph import Graph
from kgtrain.heads.link.recipe import Search
from kgtrain.heads.memory.folder import read_targets
from kgtrain.heads.text.corpus import Corpus
from kgtrain.training.growth import Growth
from kgtrain.training.schedule import TrainerState

FORMAT_VERSION = 1
GRAPH, TEXT, VALUES, STATE, BEST = "graph", "text", "values", "state", "best"
_INDEX = "checkpoint.json"
_OPTIONAL = {"weights": WEIGHTS, "parts": PARTS}  # of a graph's arrays
_SNAPSHOT = re.compile(rf"({GRAPH}|{TEXT}|{VALUES}|{STATE}|{BEST})-[0-9a-f]{{12}}")


@dataclass(frozen=True)
class RunState:
    """What a checkpoint holds beside its arrays."""

    plan: Plan
    origin: dict[str, Any] = field(default_factory=dict)  # the command's record of its data
    growth: Growth | None = None
    seconds: float = 0.0  # of a time limit, that have been spent
    seconds_before: float = 0.0  # of those, the ones before the first training
    is_refitting: bool = False
    position: TrainerState | None = None  # None until there are tables
    corpus: Corpus | None = None  # of a retrieval head. It has a snapshot of its own.


@dataclass(frozen=True)
class _Snapshot:
    folder: str
    checksums: dict[str, int]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, folder / _INDEX
        self._current: dict[str, _Snapshot] = {}
        self._next: dict[str, _Snapshot] = {}  # what the next checkpoint will name
        self._counts: dict[str, Any] = {}

    @property
    def size(self) -> int:
        """In bytes, that removing the snapshots would free."""
        folders = (folder for folder in self.folder.glob("*") if _SNAPSHOT.fullmatch(folder.name))
        found = (file.stat() for folder in folders for file in folder.iterdir())
        return sum(file.st_size for file in found if file.st_nlink == 1)

    @property
    def has_snapshots(self) -> bool:
        return any(_SNAPSHOT.fullmatch(folder.name) for folder in self.folder.glob("*"))

    def glance(self) -> tuple[list[int], list[str]]:
        """How far the checkpoint has come, to compare by, and the launchers of its run."""
        if not self.index.exists():
            return [], []
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            index = json.loads(self.index.read_bytes())
            steps = (index["position"] or {}).get("steps", 0)
            return [int(index["is_refitting"]), int(steps)], [*index["origin"].get("launchers", ())]
        return [0, -1], []  # `load` will say what is wrong

    def path(self, kind: str) -> Path:
        return self.folder / self._next[kind].folder

    def checksums(self, kind: str) -> dict[Path, int]:
        return {
            self.path(kind) / Path(n).name: crc for n, crc in self._next[kind].checksums.items()
        }

    def put_graph(self, graph: Graph) -> None:
        arrays = {file: getattr(graph, name) for name, file in _OPTIONAL.items()}
        if graph.targets:
            arrays |= {table_file(self.folder, n).name: a for n, a in graph.targets.arrays.items()}
        more = {file: files.array_blocks(each) for file, each in arrays.items() if each is not None}
        self._counts = graph_counts(graph)
        self._put(GRAPH, graph_files(graph) | more)

    def put_tables(self, kind: str, tables: Mapping[str, Sliced]) -> None:
        names = (table_file(self.folder, table).name for table in tables)
        self._put(kind, dict(zip(names, map(files.array_blocks, tables.values()), strict=True)))

    def put_same(self, kind: str, other: str) -> None:
        self._next[kind] = self._next[other]

    def drop(self, *kinds: str) -> None:
        """Leave these out of the next checkpoint."""
        self._next = {kind: each for kind, each in self._next.items() if kind not in kinds}

    def _put(self, kind: str, contents: Mapping[str, files.Blocks]) -> None:
        self.drop(kind)
        self.sweep()
        folder = self.folder / f"{kind}-{secrets.token_hex(6)}"
        with files.writing(self.folder):
            folder.mkdir(parents=True)
            checksums = {name: files.write(folder / name, each) for name, each in contents.items()}
        self._next[kind] = _Snapshot(folder.name, checksums)

    def commit(self, state: RunState) -> None:
        search = state.plan.search
        index = {
            "format_version": FORMAT_VERSION,
            "settings": state.plan.settings.flat(),
            "search": search and {"trial": search.trial.flat(), "widening": search.widening},
            "origin": state.origin,
            "growth": state.growth and asdict(state.growth),
            "seconds": state.seconds,
            "seconds_before": state.seconds_before,
            "is_refitting": state.is_refitting,
            "position": state.position and asdict(state.position),
            "graph": self._counts,
            "snapshots": {kind: asdict(snapshot) for kind, snapshot in self._next.items()},
        }
        new = self.folder / f"{_INDEX}.new"
        with files.writing(self.folder):
            files.write(new, files.json_blocks(index))
            for path in [*map(self.path, self._next)]:
                files.flush_folder(path)
            for path in (new, self.folder, self.folder.parent):
                files.flush(path)
            # An interrupt at any point from here must find both checkpoints spared.
            self._current |= {f"next {kind}": each for kind, each in self._next.items()}
            new.replace(self.index)
            files.flush(self.folder)
        self._current = dict(self._next)
        self.sweep()

    def sweep(self) -> None:
        """Remove the snapshots that neither the current checkpoint nor the next one names."""
        named = {each.folder for each in [*self._current.values(), *self._next.values()]}
        for folder in self.folder.glob("*"):
            if _SNAPSHOT.fullmatch(folder.name) and folder.name not in named:
                shutil.rmtree(folder, ignore_errors=True)

    def tidy(self) -> None:
        """Remove all but the current checkpoint."""
        self._next = dict(self._current)
        self.sweep()
        with suppress(OSError):
            self.folder.rmdir()

    def clear(self) -> None:
        self.index.unlink(missing_ok=True)
        self._current = {}
        self.tidy()

    def load(self) -> RunState:
        index = files.read_versioned(self.index, FORMAT_VERSION)
        with files.reading(self.index):
            snapshots = {kind: _Snapshot(**each) for kind, each in dict(index["snapshots"]).items()}
            if not all(_SNAPSHOT.fullmatch(each.folder) for each in snapshots.values()):
                raise ValueError("it names a folder that is no snapshot")
            search, growth, position = index["search"], index["growth"], index["position"]
            search = search and Search(Settings.pick(search["trial"]), search["widening"])
            state = RunState(
                Plan(Settings.pick(index["settings"]), search),
                dict(index["origin"]),
                growth and Growth(**growth),
                float(index["seconds"]),
                float(index["seconds_before"]),
                bool(index["is_refitting"]),
                position and TrainerState(**position),
            )
            self._counts, self._current, self._next = index["graph"], snapshots, dict(snapshots)
        return state

    def read_corpus(self) -> Corpus | None:
        if TEXT not in self._next:
            return None
        self.verify(TEXT)
        return Corpus({path.stem: SharedArray.of_file(path) for path in self.checksums(TEXT)})

    def verify(self, kind: str) -> None:
        for name in self._next[kind].checksums:
            with files.reading(path := self.path(kind) / name):
                self._compare(kind, name, files.checksum(path))

    def read_graph(self) -> Graph:
        self.verify(GRAPH)
        folder = self.path(GRAPH)
        kept = self._next[GRAPH].checksums
        more = {name: np.load(folder / file) for name, file in _OPTIONAL.items() if file in kept}
        targets = read_targets(folder) if table_file(folder, "queries").name in kept else None
        return replace(read_graph_files(folder, self._counts), targets=targets, **more)

    def read_tables(self, kind: str, out: Mapping[str, Sliced]) -> None:
        for table, array in out.items():
            with files.reading(path := table_file(self.path(kind), table)):
                self._compare(kind, path.name, files.read_into(path, array))

    def _compare(self, kind: str, name: str, checksum: int) -> None:
        if checksum != self._next[kind].checksums[name]:
            raise ValueError("it has been damaged or changed since it was written")
