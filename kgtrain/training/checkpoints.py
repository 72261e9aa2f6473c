"""The checkpoint folder: snapshots that never change, and one file that names the current ones.

Replacing that file makes a checkpoint current. A snapshot goes only when nothing names it.
"""

import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from kgtrain.config.recipes import Plan, Search
from kgtrain.config.settings import Settings
from kgtrain.core import files
from kgtrain.core.arrays import Readable, SharedArray, Sliced
from kgtrain.core.atomic import FolderFormat, write_files
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.files import (
    TARGET_FILES,
    array_files,
    graph_counts,
    graph_files,
    read_graph_files,
    table_file,
    training_files,
    with_training_files,
)
from kgtrain.data.graph import Graph
from kgtrain.heads.base import Inputs
from kgtrain.storage.parts import Bounded, JoinedTable, part_names, parts_among
from kgtrain.storage.sharded_tables import WholeTable
from kgtrain.training.schedule import TrainerState
from kgtrain.training.warm_start import Growth

CHECKPOINT = FolderFormat("checkpoint", "checkpoint.json", version=2)
GRAPH, INPUTS, VALUES, STATE, BEST = "graph", "text", "values", "state", "best"
_SNAPSHOT = re.compile(rf"({GRAPH}|{INPUTS}|{VALUES}|{STATE}|{BEST})-[0-9a-f]{{12}}")
_FIRST_PART, _ = part_names("", 0)  # how that file's name ends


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
    inputs: Inputs = field(default_factory=dict)  # of the heads, in a snapshot of their own

    @property
    def input_bytes(self) -> int:
        return sum(each.array.nbytes for each in self.inputs.values())


@dataclass(frozen=True)
class _Snapshot:
    folder: str
    checksums: dict[str, int]


def _new_name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(6)}"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, folder / CHECKPOINT.index
        self._current: dict[str, _Snapshot] = {}
        self._next: dict[str, _Snapshot] = {}  # what the next checkpoint will name
        self._counts: dict[str, Any] = {}

    @property
    def size(self) -> int:
        """In bytes, that removing the snapshots would free."""
        found = (file.stat() for folder in self._on_disk() for file in folder.iterdir())
        return sum(file.st_size for file in found if file.st_nlink == 1)

    @property
    def has_snapshots(self) -> bool:
        return bool(self._on_disk())

    def _on_disk(self) -> list[Path]:
        return [folder for folder in self.folder.glob("*") if _SNAPSHOT.fullmatch(folder.name)]

    def glance(self) -> tuple[list[int], list[str]]:
        """How far the checkpoint has come, to compare by, and the launchers of its run."""
        if not self.index.exists():
            return [], []
        with suppress(KgtrainError, ValueError, KeyError, TypeError, AttributeError):
            index = CHECKPOINT.peek(self.folder)
            steps = (index["position"] or {}).get("steps", 0)
            return [int(index["is_refitting"]), int(steps)], [*index["origin"].get("launchers", ())]
        return [0, -1], []  # `load` will say what is wrong

    def path(self, kind: str) -> Path:
        return self.folder / self._next[kind].folder

    def checksums(self, kind: str) -> dict[Path, int]:
        folder, checksums = self.path(kind), self._next[kind].checksums
        return {folder / Path(name).name: crc for name, crc in checksums.items()}

    def put_graph(self, graph: Graph) -> None:
        self._counts = graph_counts(graph)
        with self._putting(GRAPH) as (folder, checksums):
            checksums |= write_files(folder, graph_files(graph) | training_files(graph))

    def put_tables(self, kind: str, tables: Mapping[str, Readable], in_parts: bool = False) -> None:
        """`in_parts`, each rank writes its own rows, if all can. Diverged values are refused."""
        with self._putting(kind) as (folder, checksums):
            for name, table in tables.items():
                if in_parts and isinstance(table, WholeTable) and (own := table.save_parts(folder)):
                    checksums |= own
                    continue
                checked = Bounded(name, table) if kind in (VALUES, BEST) else table
                checksums |= write_files(folder, array_files({name: checked}))

    @contextmanager
    def whole(self, kind: str, scratch: Path) -> Iterator[dict[Path, int]]:
        """A file for each table, with its checksum. Parts are joined under `scratch` meanwhile."""
        source, checksums = self.path(kind), self._next[kind].checksums
        firsts = (
            name.removesuffix(_FIRST_PART) for name in checksums if name.endswith(_FIRST_PART)
        )
        if not (tables := {name: self._joined(kind, name) for name in firsts}):
            yield self.checksums(kind)
            return
        folder = scratch / _new_name(kind)  # after a kill, a sweep of `scratch` would remove it
        try:
            with files.writing(scratch):
                folder.mkdir()
                found = write_files(folder, array_files(tables))
                parts = {n for t in tables for own in parts_among(checksums, t) for n in own}
                for path, checksum in self.checksums(kind).items():
                    if path.name not in parts:
                        files.link(source / path.name, folder / path.name)
                        found[path.name] = checksum
            yield {folder / name: checksum for name, checksum in found.items()}
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _joined(self, kind: str, table: str) -> JoinedTable:
        folder, checksums = self.path(kind), self._next[kind].checksums
        parts = parts_among(checksums, table)
        CHECKPOINT.verify(folder, checksums, chain.from_iterable(parts))
        return JoinedTable(folder, parts)

    def put_same(self, kind: str, other: str) -> None:
        self._next[kind] = self._next[other]

    def drop(self, *kinds: str) -> None:
        """Leave these out of the next checkpoint."""
        self._next = {kind: each for kind, each in self._next.items() if kind not in kinds}

    @contextmanager
    def _putting(self, kind: str) -> Iterator[tuple[Path, dict[str, int]]]:
        """A new snapshot's folder, and its checksums, to fill."""
        self.drop(kind)
        self.sweep()
        folder, checksums = self.folder / _new_name(kind), dict[str, int]()
        with files.writing(self.folder):
            folder.mkdir(parents=True)
            yield folder, checksums
        self._next[kind] = _Snapshot(folder.name, checksums)

    def commit(self, state: RunState) -> None:
        search = state.plan.search
        index = {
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
        with files.writing(self.folder):
            for path in [*map(self.path, self._next)]:
                files.flush_folder(path)
            for path in (self.folder, self.folder.parent):
                files.flush(path)
        # An interrupt at any point from here must find both checkpoints spared.
        self._current |= {f"next {kind}": each for kind, each in self._next.items()}
        CHECKPOINT.commit(self.folder, index)
        self._current = dict(self._next)
        self.sweep()

    def sweep(self) -> None:
        """Remove the snapshots that neither the current checkpoint nor the next one names."""
        named = {each.folder for each in [*self._current.values(), *self._next.values()]}
        for folder in self._on_disk():
            if folder.name not in named:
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
        index = CHECKPOINT.read_index(self.folder)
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

    def read_inputs(self) -> dict[str, SharedArray]:
        """A decoder's lie with the graph, in a checkpoint that has no snapshot for them."""
        kind = INPUTS if INPUTS in self._next else GRAPH
        paths = [p for p in self.checksums(kind) if kind == INPUTS or p.name in TARGET_FILES]
        CHECKPOINT.verify(self.path(kind), self._next[kind].checksums, [p.name for p in paths])
        return {path.stem: SharedArray.of_file(path) for path in paths}

    def verify(self, kind: str) -> None:
        CHECKPOINT.verify(self.path(kind), self._next[kind].checksums)

    def read_graph(self) -> Graph:
        self.verify(GRAPH)
        graph = read_graph_files(self.path(GRAPH), self._counts)
        return with_training_files(graph, self.path(GRAPH), self._next[GRAPH].checksums)

    def read_tables(self, kind: str, out: Mapping[str, Sliced]) -> None:
        folder, checksums = self.path(kind), self._next[kind].checksums
        for table, array in out.items():
            if not parts_among(checksums, table):
                with files.reading(path := table_file(folder, table)):
                    found, expected = files.read_into(path, array), checksums[path.name]
                CHECKPOINT.compare(path, found, expected)
            elif not (isinstance(array, WholeTable) and array.load_parts(folder, checksums)):
                joined, size = self._joined(kind, table), files.rows_at_once(array)
                fault = f"cannot use {folder}: its {table} are not of shape {array.shape}"
                require(joined.shape == array.shape, fault)
                for start in range(0, len(array), size):
                    array[start : start + size] = joined[start : start + size]
