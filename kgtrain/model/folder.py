"""The model folder: self-contained, free of pickles, and never seen half written."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.arrays import Triples
from kgtrain.blocks import blocks_of
from kgtrain.data.graph import SPLITS, Graph, Names
from kgtrain.errors import KgtrainError
from kgtrain.model import files
from kgtrain.model.files import Blocks, reading
from kgtrain.scoring.spec import ScoreSpec, TableSpec
from kgtrain.settings import ModelSettings, Settings

FORMAT_VERSION = 1
MODEL_FOLDER = "model"  # in a run folder
_ASIDE = ".kgtrain-model-"


@dataclass(frozen=True)
class StoredModel:
    settings: ModelSettings
    graph: Graph  # its vocabularies, and the triples known when it was trained
    table_files: Mapping[str, Path]
    trained_with: Mapping[str, Any] = field(default_factory=dict)

    def questions(self, split: str, data: Graph | None) -> tuple[Triples, list[Triples]]:
        """A split of `data` (or of its own), and every triple known to either, in its ids."""
        known = list(self.graph.splits.values())
        triples = (data or self.graph).split(split, "ranking")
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
    return {name: files.array_blocks(part) for name, part in triples.items()} | {
        "entity_names.json": files.name_blocks(graph.entities),
        "relation_names.json": files.name_blocks(graph.relations),
    }


def graph_counts(graph: Graph) -> dict[str, Any]:
    return {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "triples": graph.counts,
    }


def read_graph_files(folder: Path, counts: Mapping[str, Any]) -> Graph:
    with reading(folder / "config.json"):
        entities, relations = int(counts["entities"]), int(counts["relations"])
        sizes = {split: counts["triples"][split] for split in SPLITS if split in counts["triples"]}
    splits = {
        split: _read_triples(table_file(folder, f"{split}_triples"), size, entities, relations)
        for split, size in sizes.items()
    }
    return Graph(
        _read_names(folder / "entity_names.json", entities),
        _read_names(folder / "relation_names.json", relations),
        splits,
    )


def save_model(
    folder: Path, settings: Settings, graph: Graph, tables: Path, is_finished: bool
) -> None:
    """Write the model aside and rename it into place. A model already there goes only then.

    `tables` is a folder with the files of its tables, which it then shares.
    """
    config = {
        "format_version": FORMAT_VERSION,
        "model": vars(settings.model),
        **graph_counts(graph),
        "finished": is_finished,
        "trained_with": settings.flat(),
    }
    with files.writing(folder):
        aside = Path(tempfile.mkdtemp(prefix=_ASIDE, dir=folder.parent))
        new = aside / "new"
        try:
            new.mkdir()
            for table in tables.iterdir():
                files.link(table, new / table.name)
            contents = graph_files(graph) | {"config.json": files.json_blocks(config)}
            for name, blocks in contents.items():
                files.write(new / name, blocks)
            files.flush_folder(new)
        except BaseException:
            shutil.rmtree(aside, ignore_errors=True)
            raise
        if folder.exists():
            folder.rename(aside / "old")
        new.rename(folder)
        files.flush(folder.parent)
        shutil.rmtree(aside)


def clear_aside(run: Path) -> None:
    """Remove what a killed `save_model` left."""
    for folder in run.glob(_ASIDE + "*"):
        shutil.rmtree(folder, ignore_errors=True)


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or holds as a run folder."""
    for folder in (path / MODEL_FOLDER, path):
        if (folder / "config.json").is_file() and "format_version" in read_config(folder):
            return folder
    return None


def read_config(folder: Path) -> dict[str, Any]:
    with reading(folder / "config.json"):
        return dict(json.loads((folder / "config.json").read_bytes()))


def load_model(path: Path) -> StoredModel:
    """Open a model or run folder. The tables are checked, but stay on disk."""
    folder = find_model(path)
    if folder is None:
        hint = "; dglke_eval reads DGL-KE's" if (path / "config.json").exists() else ""
        raise KgtrainError(f"{path} is not a kgtrain model, nor a finished run with one{hint}")
    config = read_config(folder)
    if config["format_version"] != FORMAT_VERSION:
        raise KgtrainError(
            f"{folder} has format {config['format_version']}, and this version reads format "
            f"{FORMAT_VERSION}: upgrade kgtrain"
        )
    with reading(folder / "config.json"):
        settings = ModelSettings(**config["model"])
        trained_with = dict(config.get("trained_with", {}))
    graph = read_graph_files(folder, config)
    specs = ScoreSpec.of(settings).tables(len(graph.entities), len(graph.relations))
    paths = {name: table_file(folder, name) for name in specs}
    check_tables(paths, specs)
    return StoredModel(settings, graph, paths, trained_with)


def map_array(path: Path) -> Any:
    with reading(path):
        return np.ascontiguousarray(np.lib.format.open_memmap(path, mode="r"))


def _mapped(path: Path, shape: tuple[int, int], dtype: type) -> Any:
    array = map_array(path)
    if array.shape != shape or array.dtype != dtype:
        raise KgtrainError(
            f"{path} holds {array.dtype} values of shape {array.shape}, where the model's "
            f"settings and graph need {np.dtype(dtype)} of shape {shape}"
        )
    return array


def check_tables(paths: Mapping[str, Path], specs: Mapping[str, TableSpec]) -> None:
    for name, spec in specs.items():
        _mapped(paths[name], (spec.rows, spec.width), np.float32)


def _read_triples(path: Path, size: int, entities: int, relations: int) -> Triples:
    triples: Triples = _mapped(path, (size, 3), np.int32)
    # Kernels index tables unchecked.
    limits = entities, relations, entities
    if any(block.min() < 0 or (block >= limits).any() for block in blocks_of(triples)):
        raise KgtrainError(f"{path} holds ids that the model does not have")
    return triples


def _read_names(path: Path, count: int) -> Names:
    with reading(path):
        names = files.read_names(path)
        if len(names) != count:
            raise ValueError(f"it has {len(names):,} names, and the model {count:,}")
    return names
