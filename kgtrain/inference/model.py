"""A trained model: its settings, graph and arrays, and entities that join it by their texts."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.config.options import ComputeSettings, ModelSettings
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core import files
from kgtrain.core.arrays import Floats, SharedArray, Triples
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import CONFIG, reading
from kgtrain.core.registry import HEADS
from kgtrain.core.scorer import Scorer
from kgtrain.data.descriptions import as_text
from kgtrain.data.graph import Graph
from kgtrain.heads.base import Arrays, Folders, Shapes
from kgtrain.inference import sidecars
from kgtrain.inference.mixtures import HAS_ROW, MIX, HeadMixture

RERANKER = "reranker.npz"
_DAMAGED = (
    "it has been damaged or changed since it was written. Restore it from a copy or, if the change "
    "is your own, delete `checksums` from config.json"
)


def scorer_of(model: ModelSettings, arrays: Arrays, compute: ComputeSettings | None) -> Scorer:
    scorers = [head.scorer(model, arrays, compute) for head in model.heads]
    return HeadMixture(scorers, arrays) if len(scorers) > 1 else scorers[0]


def stored_shapes(
    model: ModelSettings, entities: int, relations: int, found: Callable[[str], Any]
) -> Shapes:
    """Of the arrays that a model keeps. `found` gives those that its settings do not tell."""
    parts = [head.shapes(model, entities, relations, found) for head in model.heads]
    parts.append(mixture_shapes(model, entities))
    return {name: shape for part in parts for name, shape in part.items()}


def mixture_shapes(model: ModelSettings, entities: int) -> Shapes:
    return {MIX: (1, 2), HAS_ROW: (entities, 1)} if len(model.heads) > 1 else {}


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
    folders: Folders = field(default_factory=dict)  # of its heads, mapped, like the tables
    unverified: dict[str, int] = field(default_factory=dict)  # checksums, by file
    sample_scores: Sequence[float] = ()  # of a user's function, to know it again by
    reranker: Any = None  # the bytes of its file, which are read only to rank
    inductive: dict[str, Any] = field(default_factory=dict)  # one for other graphs, once it is used
    is_read_only: bool = False  # so what is fitted for it is not kept in its folder

    def found_in(self, folder: Path) -> "StoredModel":
        return replace(self, folder=folder.resolve(), version=_version(folder))

    @property
    def is_in_folder(self) -> bool:
        """Not if that has been removed or replaced since."""
        return bool(self.folder and _version(self.folder) == self.version)

    def verify(self, most_bytes: float = math.inf) -> None:
        """Refuse a damaged table or file. Whatever reads one whole calls this first."""
        parts = {f"{n}.npy": (t.nbytes, files.array_blocks(t)) for n, t in self.arrays.items()}
        for part, own in self.folders.items():
            parts |= {f"{part}/{name}": (len(each), [each]) for name, each in own.items()}
        if self.reranker is not None:
            parts[RERANKER] = len(self.reranker), [self.reranker]
        for name, (size, blocks) in parts.items():
            if size <= most_bytes and (checksum := self.unverified.get(name)) is not None:
                with reading(Path(self.folder or "", name)):
                    require(files.checksum_of(blocks) == checksum, _DAMAGED)
                self.unverified.pop(name, None)

    @property
    def arrays(self) -> dict[str, Floats]:
        return {name: table.array for name, table in self.tables.items()}

    def scorer(self) -> Scorer:
        return scorer_of(self.settings, self.arrays, None)

    @property
    def vectors(self) -> dict[str, Floats]:
        """Of the entities and the relations: those of the last head that has any."""
        names = next((head.vectors for head in self.settings.heads[::-1] if head.vectors), None)
        if not names:
            raise KgtrainError("the model's heads keep no vectors")
        return {ENTITIES: self.arrays[names[0]], RELATIONS: self.arrays[names[1]]}

    def shapes(self, settings: ModelSettings, entities: int) -> Shapes:
        """Those that its arrays would have with these heads, and so many entities."""
        relations, arrays = len(self.graph.relations), self.arrays
        return stored_shapes(settings, entities, relations, lambda name: arrays[name].shape)

    def only(self, objective: str | None) -> "StoredModel":
        """One of its heads as a model, or itself for None."""
        if objective is None or self.settings.objective == (objective,):
            return self
        heads = " and ".join(names := self.settings.objective)
        require(objective in names, f"the model has no {objective} head, only {heads}")
        settings = replace(self.settings, objective=(objective,))
        return replace(
            self,
            settings=settings,
            tables={n: self.tables[n] for n in self.shapes(settings, len(self.graph.entities))},
            folders={n: self.folders[n] for n in HEADS[objective].folders(self.trained_with)},
            calibration={},
            reranker=None,
            folder=None,  # whose calibration and index are those of the whole
        )

    def questions(self, split: str, data: Graph | None) -> tuple[Triples, list[Triples]]:
        """A split of `data` (or of its own), and every triple known to either, in its ids."""
        known = list(self.graph.splits.values())
        require(bool(data or known), "the model's folder holds no triples: give DATA to rank")
        has_valid = not data and "valid" in self.graph.splits
        remedy = ": " + "use --split valid, or " * has_valid
        remedy += "hold some out with `kgtrain split` before training"
        triples = (data or self.graph).split(split, "ranking", remedy if split == "test" else "")
        if data is None:
            return triples, known
        parts = {name: data.renumbered(name, self.graph, name == split) for name in data.splits}
        new = [own for own in parts.values() if not any(np.array_equal(own, k) for k in known)]
        return parts[split], known + new


def _version(folder: Path) -> tuple[int, ...]:
    """It tells a folder from any that takes its place. Inodes alone are soon used again."""
    with suppress(OSError):
        inode = folder.stat().st_ino
        with suppress(OSError):
            config = (folder / CONFIG).stat()
            return inode, config.st_ino, config.st_mtime_ns
        return (inode,)
    return ()


def require_types(model: StoredModel, are_typed: bool) -> None:
    """Of entities that are to be added."""
    require(
        are_typed or not model.trained_with.get("typed_eval"),
        "the model ranks by type, so an entity without one would be no answer: give "
        "--entity_types or --type_separator",
    )


def require_inductive(model: StoredModel, wanted_by: str) -> None:
    require(
        model.settings.is_inductive,
        f"{wanted_by} needs a retrieval head, and --objective link has none: train with "
        "--objective retrieval or link retrieval, and ask without --objective link",
    )


def with_texts(model: StoredModel, texts: Mapping[str, str]) -> StoredModel:
    """For the length of one question."""
    require_inductive(model, "a question in free text")
    new = Graph(as_text([*texts]), model.graph.relations, {})
    return with_entities(model, new, as_text([*texts.values()]))


def with_entities(model: StoredModel, new: Graph, texts: pa.Array) -> StoredModel:
    """`new` has their names, and any types and labels. Any other head gets rows of zeros."""
    model.verify()
    graph, tables, names = model.graph, dict(model.tables), new.entities
    start = len(graph.entities)
    for name, shape in model.shapes(model.settings, start + len(names)).items():
        if shape != (old := tables[name].array).shape:
            tables[name] = SharedArray.zeros(shape, np.float32)
            tables[name].array[: len(old)] = old
    for block in model.settings.heads[-1].embed(model, texts):
        for name, rows in block.items():
            tables[name].array[start : start + len(rows)] = rows
        start += len(rows)
    entities = pa.concat_arrays([graph.entities, names.cast(graph.entities.type)])
    whole = replace(graph, entities=entities, types=None, labels=None)
    whole = whole.described_by(graph).described_by(new)
    grown = replace(model, graph=whole, tables=tables, folder=None, calibration={})
    if sidecars.is_of(model.calibration, model.arrays):
        grown.calibration.update(sidecars.with_fingerprint(model.calibration, grown.arrays))
    return grown
