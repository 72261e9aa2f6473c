"""A trained model: its settings, its graph and its heads' arrays."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.options import LINK, RETRIEVAL, ModelSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core import files
from kgtrain.core.arrays import Floats, SharedArray, Triples
from kgtrain.core.errors import require
from kgtrain.core.files import CONFIG, reading
from kgtrain.data.graph import Graph
from kgtrain.heads.link.scorer import Links
from kgtrain.heads.text import network as text
from kgtrain.heads.text.corpus import Files
from kgtrain.heads.text.scorer import links_of
from kgtrain.inference import sidecars

_TABLES = (ENTITIES, RELATIONS, PROJECTIONS)
_DAMAGED = (
    "it has been damaged or changed since it was written. Restore it from a copy or, if the change "
    "is your own, delete `checksums` from config.json"
)


@dataclass(frozen=True)
class StoredModel:
    settings: ModelSettings
    graph: Graph  # its vocabularies, and the triples known when it was trained
    tables: Mapping[str, SharedArray]
    trained_with: Mapping[str, Any] = field(default_factory=dict)
    mappings: Path | None = None  # the folder that gave the names, if the model has none itself
    is_finished: bool = True
    folder: Path | None = None
    calibration: dict[str, Any] = field(default_factory=dict)  # which may be added to later
    calibration_file: str = sidecars.CALIBRATION
    version: tuple[int, ...] = ()  # of the folder, when it was opened
    encoders: Mapping[str, Files] = field(default_factory=dict)  # mapped, like the tables
    unverified: dict[str, int] = field(default_factory=dict)  # checksums, by file
    sample_scores: Sequence[float] = ()  # of a user's function, to know it again by

    def found_in(self, folder: Path) -> "StoredModel":
        return replace(self, folder=folder.resolve(), version=_version(folder))

    @property
    def is_in_folder(self) -> bool:
        """Not if that has been removed or replaced since."""
        return bool(self.folder and _version(self.folder) == self.version)

    def verify(self, most_bytes: float = math.inf) -> None:
        """Refuse a damaged table or encoder. Whatever reads one whole calls this first."""
        parts = {
            f"{name}.npy": (t.nbytes, files.array_blocks(t)) for name, t in self.arrays.items()
        }
        for part, own in self.encoders.items():
            parts |= {f"{part}/{name}": (len(each), [each]) for name, each in own.items()}
        for name, (size, blocks) in parts.items():
            if size <= most_bytes and (checksum := self.unverified.get(name)) is not None:
                with reading(Path(self.folder or "", name)):
                    require(files.checksum_of(blocks) == checksum, _DAMAGED)
                self.unverified.pop(name, None)

    @property
    def arrays(self) -> dict[str, Floats]:
        return {name: table.array for name, table in self.tables.items()}

    def links(self) -> Links:
        return links_of(ScoreSpec.of(self.settings), self.arrays)

    @property
    def has_text(self) -> bool:
        return RETRIEVAL in self.settings.objective

    @property
    def vectors(self) -> dict[str, Floats]:
        """Of the entities and the relations. A retrieval head's, since every entity has one."""
        names = (text.VECTORS, text.STEERS) if self.has_text else (ENTITIES, RELATIONS)
        return {ENTITIES: self.arrays[names[0]], RELATIONS: self.arrays[names[1]]}

    def only(self, objective: str | None) -> "StoredModel":
        """One of its heads as a model, or itself for None."""
        if objective is None or self.settings.objective == (objective,):
            return self
        heads = " and ".join(self.settings.objective)
        require(
            objective in self.settings.objective, f"the model has no {objective} head, only {heads}"
        )
        names = _TABLES if objective == LINK else text.shapes(0, 0, 0, is_mixed=False)
        return replace(
            self,
            settings=replace(self.settings, objective=(objective,)),
            tables={name: table for name, table in self.tables.items() if name in names},
            encoders={} if objective == LINK else self.encoders,
            calibration={},
            folder=None,  # whose calibration and index are those of the whole
        )

    def questions(self, split: str, data: Graph | None) -> tuple[Triples, list[Triples]]:
        """A split of `data` (or of its own), and every triple known to either, in its ids."""
        known = list(self.graph.splits.values())
        require(bool(data or known), "the model's folder holds no triples: give DATA to rank")
        other = "rank the others with --split valid, or " * (
            not data and "valid" in self.graph.splits
        )
        remedy = f": {other}hold some out with `kgtrain split` before training"
        triples = (data or self.graph).split(split, "ranking", remedy if split == "test" else "")
        if data is None:
            return triples, known
        renumbered = {
            name: data.renumbered(name, self.graph, name == split) for name in data.splits
        }
        news = [
            part
            for part in renumbered.values()
            if not any(map(partial(np.array_equal, part), known))
        ]
        return renumbered[split], known + news


def _version(folder: Path) -> tuple[int, ...]:
    """It tells a folder from any that takes its place. Inodes alone are soon used again."""
    with suppress(OSError):
        inode = folder.stat().st_ino
        with suppress(OSError):
            config = (folder / CONFIG).stat()
            return inode, config.st_ino, config.st_mtime_ns
        return (inode,)
    return ()
