"""A run's tables over its ranks, and the orders by which the lead fills, reads and saves them."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kgtrain.config.spec import ENTITIES
from kgtrain.core import files
from kgtrain.core.arrays import NO_IDS, Floats, Ids, Rows
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.system import flush
from kgtrain.distributed.group import (
    Group,
    all_to_all,
    broadcast_object,
    broadcast_rows,
    gather_lines,
    is_unanimous,
)
from kgtrain.distributed.messages import Messenger
from kgtrain.distributed.watchdog import Heartbeat
from kgtrain.storage.parts import Bounded, part_names
from kgtrain.storage.sharded import OverlappedStore, ShardedStore
from kgtrain.storage.shards import RANKING_BUFFER, Placement, Replica, Shard
from kgtrain.storage.tables import (
    GradientSpecs,
    IsFrozen,
    LocalStore,
    Needs,
    Specs,
    Tables,
    randomise,
)

if TYPE_CHECKING:
    from kgtrain.storage.device import DevicePlan, DeviceStore

Checksums = dict[str, int]  # by the names of files


class ShardedTables(Tables):
    """Every rank makes them at the same point. The first sees them whole, while the rest `obey`.

    The entities are sharded, and a pull may ask for `buffer_rows` of them. The rest are replicated.
    """

    def __init__(
        self,
        specs: Specs,
        row_wise: bool,
        seed: int,
        is_frozen: IsFrozen | None,
        placements: Mapping[str, Placement],
        buffer_rows: int,
        group: Group,
    ) -> None:
        self.specs, self._seed, self._group = specs, seed, group
        self.shards: dict[str, Shard] = {}
        for name, spec in specs.items():
            kind, rows = (Shard, buffer_rows) if name == ENTITIES else (Replica, 0)
            rows = min(rows, spec.rows - placements[name].count(group.rank))
            self.shards[name] = shard = kind(spec, placements[name], group.rank, row_wise, rows)
            if is_frozen:
                shard.freeze(partial(is_frozen, name))
        self._ranking = ShardedStore(self.shards, {}, Messenger(group), bfloat16=False)

    @property
    def values(self) -> dict[str, "WholeTable"]:
        return {name: WholeTable(self, name, "values") for name in self.shards}

    @property
    def states(self) -> dict[str, "WholeTable"]:
        return {name: WholeTable(self, name, "state") for name in self.shards}

    def randomise(self) -> None:
        self.order(["randomise"])

    @contextmanager
    def edited(self) -> Iterator[Mapping[str, Floats]]:
        """In mapped files, which need not fit in memory."""
        with tempfile.TemporaryDirectory(prefix="kgtrain-") as folder:
            paths = {name: Path(folder, f"{name}.npy") for name in self.shards}
            with files.writing(Path(folder)):
                for name, path in paths.items():
                    files.write(path, files.array_blocks(self.values[name]))
            yield {name: np.asarray(np.load(path, "r+")) for name, path in paths.items()}
            for name, path in paths.items():
                files.read_into(path, self.values[name])

    def store(self, blocks: GradientSpecs, overlaps: bool, bfloat16: bool) -> LocalStore:
        kind = OverlappedStore if overlaps else ShardedStore
        return kind(self.shards, blocks, Messenger(self._group), bfloat16)

    def device_store(self, plan: "DevicePlan") -> "DeviceStore":
        from kgtrain.storage.staged import ShardedDeviceStore

        return ShardedDeviceStore(self.shards, plan, self._group)

    def pull(self, needs: Needs) -> dict[str, Rows]:
        """Exact rows, for ranking, which last until the next call. Every rank makes that call."""
        return self._ranking.exchange(None, needs, RANKING_BUFFER) if self.shards else {}

    def order(self, order: list[str], ids: Ids = NO_IDS, rows: Floats | None = None) -> Any:
        """Of the first rank. The others must await a `broadcast_object`, and `obey` it."""
        return self.obey(broadcast_object(self._group, order), ids, rows)

    def obey(self, order: list[str], ids: Ids = NO_IDS, rows: Floats | None = None) -> Any:
        """This rank's part in one of the first rank's orders."""
        group = self._group
        match order:
            case ["randomise"]:
                for number, shard in enumerate(self.shards.values()):
                    randomise(shard.trained, shard.spec, self._seed, number, group.rank)
            case ["read" | "write" as verb, name, part]:
                shard, ids = self.shards[name], broadcast_rows(group, ids)
                array = getattr(shard.table, part).array
                places, owners = shard.places(shard.own_among(ids)), shard.placement.owners(ids)
                if verb == "read":
                    by_rank = all_to_all(group, array[places], np.zeros(len(places), np.int16))
                    return by_rank[owners[: len(by_rank)].argsort(kind="stable").argsort()]
                rows, owners = (array[:0], owners[:0]) if rows is None else (rows, owners)
                array[places] = all_to_all(group, rows, owners)
            case ["save", name, part, folder]:
                # Its name is random, so a rank that finds it shares the lead's file system.
                if is_unanimous(group, os.access(folder, os.W_OK | os.X_OK)):
                    return self._of_all(partial(self._save, name, part, Path(folder)))
                return []
            case ["load", name, part, folder]:
                return self._of_all(partial(self._load, name, part, Path(folder)))
        return None

    def _of_all(self, work: Callable[[], Checksums]) -> list[Checksums | str]:
        """For the first rank, what each has returned, or why it could not."""
        try:
            result: Checksums | str = work()
        except KgtrainError as error:
            result = str(error)
        return [*map(json.loads, gather_lines(self._group, [json.dumps(result)]))]

    def _save(self, name: str, part: str, folder: Path) -> Checksums:
        shard, found = self.shards[name], {}
        rows = getattr(shard.table, part).array[shard.own_places]
        arrays = Bounded(name, rows) if part == "values" else rows, shard.own_ids
        for file, array in zip(part_names(name, shard.rank), arrays, strict=True):
            with files.writing(folder / file):
                watched = _Watched(array, self._group.heartbeat)
                found[file] = files.write(folder / file, files.array_blocks(watched))
                flush(folder / file)
        return found

    def _load(self, name: str, part: str, folder: Path) -> Checksums:
        shard = self.shards[name]
        array, (file, of_ids) = getattr(shard.table, part).array, part_names(name, shard.rank)
        rows = array[shard.own_places]
        with files.reading(folder / file):
            checksum = files.read_into(folder / file, _Watched(rows, self._group.heartbeat))
        array[shard.own_places] = rows
        return {file: checksum, of_ids: files.checksum_of(files.array_blocks(shard.own_ids))}


class _Watched:
    """An array whose every block counts as progress, so that only a stalled disk is a hang."""

    def __init__(self, array: Any, heartbeat: Heartbeat) -> None:
        self._array, self._beat = array, heartbeat.beat
        self.shape, self.dtype = array.shape, array.dtype

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: slice | Ids) -> Floats:
        self._beat()
        return self._array[rows]

    def __setitem__(self, rows: slice, values: Floats) -> None:
        self._beat()
        self._array[rows] = values


class WholeTable:
    """A table's values or state, by slices or ids. Rows travel from or to their owners."""

    dtype = np.dtype(np.float32)

    def __init__(self, tables: ShardedTables, name: str, part: str) -> None:
        self._order, self._name, self._part = tables.order, name, part
        own = getattr(tables.shards[name].table, part).array
        self.shape: tuple[int, ...] = tables.specs[name].rows, *own.shape[1:]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Ids) -> Floats:
        ids = self._ids(rows)
        found = self._order(["read", self._name, self._part], ids.ravel())
        return found.reshape(ids.shape + self.shape[1:])

    def __setitem__(self, rows: slice, values: Floats) -> None:
        self._order(["write", self._name, self._part], self._ids(rows), values)

    def save_parts(self, folder: Path) -> Checksums:
        """Each rank writes its own rows there. None does, unless all can."""
        results = self._order(["save", self._name, self._part, os.path.abspath(folder)])
        for each in results:
            require(isinstance(each, dict), each)
        return {name: checksum for each in results for name, checksum in each.items()}

    def load_parts(self, folder: Path, checksums: Checksums) -> bool:
        """Whether each rank has found just its own rows there, in files with these checksums."""
        results = self._order(["load", self._name, self._part, os.path.abspath(folder)])
        return all(isinstance(own, dict) and own.items() <= checksums.items() for own in results)

    def _ids(self, rows: slice | Ids) -> Ids:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self)))
        ids = np.asarray(rows).astype(np.int64, casting="same_kind")
        if ((ids < 0) | (ids >= len(self))).any():  # before any other rank hears of them
            raise IndexError(f"{self._name} has only the rows 0 to {len(self) - 1}")
        return ids
