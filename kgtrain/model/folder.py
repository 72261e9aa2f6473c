"""The model folder: self-contained, free of pickles, and never seen half written."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.arrays import Floats, Triples
from kgtrain.blocks import blocks_of, mapped
from kgtrain.data.graph import DESCRIPTIONS, SPLITS, Graph, Names
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import KgtrainError, log
from kgtrain.model import files, notes
from kgtrain.model.file_names import CONFIG, ENTITY_NAMES, MODEL_FOLDER, RELATION_NAMES
from kgtrain.model.files import Blocks, reading
from kgtrain.options import LINK, RETRIEVAL, ModelSettings, TextSettings
from kgtrain.scoring import text
from kgtrain.scoring.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.search.links import Links
from kgtrain.search.text_links import links_of
from kgtrain.sections import require
from kgtrain.settings import Settings
from kgtrain.text.corpus import TUNED, Corpus, Files

FORMAT_VERSION = 1
_TABLES = (ENTITIES, RELATIONS, PROJECTIONS)
ENCODERS = ("encoder", "query_encoder")  # folders. Without the second, the first does both jobs.
GRAPH_FILES = (
    ENTITY_NAMES,
    *(f"entity_{name}.json" for name in DESCRIPTIONS),
    RELATION_NAMES,
    *(f"{split}_triples.npy" for split in SPLITS),
)
_FILES = (
    *(CONFIG, *GRAPH_FILES, *(f"{table}.npy" for table in _TABLES)),
    *(*(f"{table}.npy" for table in text.TABLES), *ENCODERS),
    *(notes.CALIBRATION, notes.INDEX, *notes.INDEX_FILES.values()),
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
    calibration_file: str = notes.CALIBRATION
    inode: int = 0  # of the folder, when it was opened
    encoders: Mapping[str, Files] = field(default_factory=dict)  # mapped, like the tables

    def found_in(self, folder: Path) -> "StoredModel":
        return replace(self, folder=folder.resolve(), inode=folder.stat().st_ino)

    @property
    def is_in_folder(self) -> bool:
        """Not if that has been removed or replaced since."""
        return bool(
            self.folder and self.folder.is_dir() and self.folder.stat().st_ino == self.inode
        )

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


def table_file(folder: Path, table: str) -> Path:
    return folder / f"{table}.npy"


def graph_files(graph: Graph) -> dict[str, Blocks]:
    triples = {f"{split}_triples.npy": part for split, part in graph.splits.items()}
    texts = {ENTITY_NAMES: graph.entities, RELATION_NAMES: graph.relations}
    texts |= {f"entity_{name}.json": getattr(graph, name) for name in graph.descriptions}
    return {name: files.array_blocks(part) for name, part in triples.items()} | {
        name: files.name_blocks(text) for name, text in texts.items()
    }


def graph_counts(graph: Graph) -> dict[str, Any]:
    return {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "triples": graph.counts,
        "entities_have": graph.descriptions,
    }


def read_graph_files(folder: Path, counts: Mapping[str, Any]) -> Graph:
    with reading(folder / CONFIG):
        entities, relations = int(counts["entities"]), int(counts["relations"])
        sizes = {split: counts["triples"][split] for split in SPLITS if split in counts["triples"]}
        kept = [name for name in DESCRIPTIONS if name in counts.get("entities_have", ())]
    splits = {
        split: read_triples(table_file(folder, f"{split}_triples"), size, entities, relations)
        for split, size in sizes.items()
    }
    return Graph(
        _read_names(folder / ENTITY_NAMES, entities),
        _read_names(folder / RELATION_NAMES, relations),
        splits,
        **{name: _read_names(folder / f"entity_{name}.json", entities) for name in kept},
    )


def save_model(
    folder: Path,
    settings: Settings,
    graph: Graph,
    tables: Path,
    is_finished: bool,
    calibration: Mapping[str, Any],
    corpus: Corpus | None,
) -> None:
    """`tables` is a folder with the files of its tables, which it then shares."""
    model = StoredModel(settings.model, graph, {}, settings.flat(), is_finished=is_finished)
    paths = [path for path in tables.iterdir() if path.stem != TUNED]
    if calibration:
        arrays = {path.stem: map_array(path) for path in paths}
        model.calibration.update(notes.stamped(calibration, arrays))
    if corpus and settings.text.fine_tune:
        from kgtrain.text.encoder import tuned_files

        weights, names = map_array(table_file(tables, TUNED)), ENCODERS[: settings.text.tuned]
        model = replace(model, encoders=tuned_files(corpus.files, weights, [*names]))
    elif corpus:
        model = replace(model, encoders={ENCODERS[0]: corpus.files})
    _write(folder, model, paths)


def require_place(folder: Path, overwrite: bool) -> None:
    """Only an empty folder is replaced or, if told to, a model with nothing else in it."""
    folder = folder.resolve()
    require(folder != Path.cwd(), "a model cannot replace the current folder: name a new one")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        require(find_model(folder) == folder, f"{folder} exists, and is not a model folder")
        for path in folder.iterdir():
            require(
                path.name in _FILES or path.match(notes.MIXTURE.format("*")),
                f"{folder} holds {path.name}, which is no part of a model",
            )
        require(
            overwrite, f"{folder} holds a model: replace it with --overwrite, or overwrite=True"
        )


def copy_model(model: StoredModel, folder: Path, overwrite: bool) -> None:
    require_place(folder := folder.resolve(), overwrite)
    with files.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    _write(folder, model, [])


def _write(folder: Path, model: StoredModel, shared: list[Path]) -> None:
    config = {
        "format_version": FORMAT_VERSION,
        "model": vars(model.settings),
        **graph_counts(model.graph),
        "finished": model.is_finished,
        "trained_with": model.trained_with,
    }
    contents = graph_files(model.graph) | {CONFIG: files.json_blocks(config)}
    if model.calibration:
        contents[notes.CALIBRATION] = files.json_blocks(model.calibration)
    for name, table in model.tables.items():
        contents[table_file(folder, name).name] = files.array_blocks(table.array)
    with files.new_folder(folder) as new:
        for path in shared:
            files.link(path, new / path.name)
        for name, blocks in contents.items():
            files.write(new / name, blocks)
        for part, own in model.encoders.items():
            (new / part).mkdir()
            for name, content in own.items():
                files.write(new / part / name, [content])
            files.flush_folder(new / part)


def clear_aside(run: Path) -> None:
    """Remove what a killed `save_model` left."""
    for folder in run.glob(files.ASIDE + "*"):
        shutil.rmtree(folder, ignore_errors=True)


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or holds as a run folder."""
    for folder in (path / MODEL_FOLDER, path):
        if (folder / CONFIG).is_file() and "format_version" in read_config(folder):
            return folder
    return None


def read_config(folder: Path) -> dict[str, Any]:
    with reading(folder / CONFIG):
        return dict(json.loads((folder / CONFIG).read_bytes()))


def load_model(path: Path) -> StoredModel:
    """Open a model or run folder of ours. The tables are checked, but stay on disk."""
    folder = find_model(path)
    if folder is None:
        raise KgtrainError(f"{path} is not a kgtrain model, nor a finished run with one")
    config = files.read_versioned(folder / CONFIG, FORMAT_VERSION)
    with reading(folder / CONFIG):
        settings = ModelSettings(**config["model"])
        trained_with = dict(config.get("trained_with", {}))
    graph = read_graph_files(folder, config)
    tables = open_tables({name: table_file(folder, name) for name in _TABLES}, settings, graph)
    model = StoredModel(settings, graph, tables, trained_with, None, config.get("finished", True))
    if model.has_text:
        model = _with_text(model, folder)
    try:
        model.calibration.update(notes.read_note(folder / notes.CALIBRATION))
    except KgtrainError as error:
        log.warning(f"the model is opened without its calibration: {error}")
    return model.found_in(folder)


def _with_text(model: StoredModel, folder: Path) -> StoredModel:
    sizes, tables = (len(model.graph.entities), len(model.graph.relations)), dict(model.tables)
    width = map_array(table_file(folder, text.VECTORS)).shape[-1]
    for name, shape in text.shapes(*sizes, width, LINK in model.settings.objective).items():
        tables[name] = _open_table(table_file(folder, name), shape)
    encoders = {}
    for part in ENCODERS[: max(1, TextSettings.pick(model.trained_with).tuned)]:
        with reading(folder / part):
            paths = [
                path for path in (folder / part).iterdir() if path.is_file() and path.stat().st_size
            ]
            encoders[part] = {path.name: mapped(path, is_raw=True) for path in paths}
    return replace(model, tables=tables, encoders=encoders)


def map_array(path: Path) -> Any:
    with reading(path):
        return np.ascontiguousarray(mapped(path))


def _check_array(path: Path, array: np.ndarray, shape: tuple[int, int], dtype: type) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise KgtrainError(
            f"{path} holds {array.dtype} values of shape {array.shape}, where the model's "
            f"settings and graph need {np.dtype(dtype)} of shape {shape}"
        )


def open_tables(
    paths: Mapping[str, Path], settings: ModelSettings, graph: Graph
) -> dict[str, SharedArray]:
    specs = ScoreSpec.of(settings).tables(len(graph.entities), len(graph.relations))
    return {name: _open_table(paths[name], (spec.rows, spec.width)) for name, spec in specs.items()}


def _open_table(path: Path, shape: tuple[int, int]) -> SharedArray:
    with reading(path):
        table = SharedArray.of_file(path)
    _check_array(path, table.array, shape, np.float32)
    return table


def read_triples(path: Path, size: int, entities: int, relations: int) -> Triples:
    triples: Triples = map_array(path)
    _check_array(path, triples, (size, 3), np.int32)
    # Kernels index tables unchecked.
    if any(
        block.min() < 0
        or block[:, 1].max() >= relations
        or max(b.max() for b in block.T[::2]) >= entities
        for block in blocks_of(triples)
    ):
        raise KgtrainError(f"{path} holds ids that the model does not have")
    return triples


def _read_names(path: Path, count: int) -> Names:
    with reading(path):
        names = files.read_names(path)
        if len(names) != count:
            raise ValueError(f"it has {len(names):,} names, and the model {count:,}")
    return names
