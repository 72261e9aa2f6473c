"""The model folder: self-contained, free of pickles, and never seen half written."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from kgtrain.arrays import Floats, Triples
from kgtrain.data.graph import SPLITS, Graph, Names
from kgtrain.errors import KgtrainError
from kgtrain.scoring.spec import ScoreSpec, TableSpec
from kgtrain.settings import ModelSettings, Settings

FORMAT_VERSION = 1
MODEL_FOLDER = "model"  # in a run folder
_NAMES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class StoredModel:
    settings: ModelSettings
    graph: Graph  # its vocabularies, and the triples known when it was trained
    table_files: Mapping[str, Path]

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


def save_model(
    folder: Path, settings: Settings, graph: Graph, tables: Mapping[str, Floats]
) -> None:
    """Write the model aside and rename it into place. A model already there goes only then."""
    config = {
        "format_version": FORMAT_VERSION,
        "model": vars(settings.model),
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "triples": {split: len(triples) for split, triples in graph.splits.items()},
        "trained_with": settings.flat(),
    }
    aside = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
    new = aside / "new"
    try:
        new.mkdir()
        arrays = {**tables, **{f"{split}_triples": part for split, part in graph.splits.items()}}
        for name, array in arrays.items():
            with _durable(table_file(new, name)) as file:
                np.save(file, array, allow_pickle=False)
        _write_names(new / "entity_names.json", graph.entities)
        _write_names(new / "relation_names.json", graph.relations)
        with _durable(new / "config.json") as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")
    except BaseException:
        shutil.rmtree(aside, ignore_errors=True)
        raise
    if folder.exists():
        folder.rename(aside / "old")
    new.rename(folder)
    shutil.rmtree(aside)


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_names(path: Path, names: Names) -> None:
    with _durable(path) as file:
        for start in range(0, len(names), _NAMES_AT_ONCE):
            block = names[start : start + _NAMES_AT_ONCE].to_pylist()
            items = json.dumps(block, ensure_ascii=False, separators=(",\n", ":"))[1:-1]
            file.write((",\n" if start else "[\n").encode() + items.encode())
        file.write(b"\n]\n")


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or holds as a run folder."""
    for folder in (path / MODEL_FOLDER, path):
        if (folder / "config.json").is_file() and "format_version" in read_config(folder):
            return folder
    return None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, KgtrainError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise KgtrainError(f"cannot use {path}: {reason}") from error


def read_config(folder: Path) -> dict[str, Any]:
    with _reading(folder / "config.json"):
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
    with _reading(folder / "config.json"):
        settings = ModelSettings(**config["model"])
        entities, relations = int(config["entities"]), int(config["relations"])
        sizes = {split: config["triples"][split] for split in SPLITS if split in config["triples"]}
    splits = {
        split: _read_triples(table_file(folder, f"{split}_triples"), size, entities, relations)
        for split, size in sizes.items()
    }
    graph = Graph(
        _read_names(folder / "entity_names.json", entities),
        _read_names(folder / "relation_names.json", relations),
        splits,
    )
    specs = ScoreSpec.of(settings).tables(entities, relations)
    files = {name: table_file(folder, name) for name in specs}
    check_tables(files, specs)
    return StoredModel(settings, graph, files)


def map_array(path: Path) -> Any:
    with _reading(path):
        return np.ascontiguousarray(np.lib.format.open_memmap(path, mode="r"))


def _mapped(path: Path, shape: tuple[int, int], dtype: type) -> Any:
    array = map_array(path)
    if array.shape != shape or array.dtype != dtype:
        raise KgtrainError(
            f"{path} holds {array.dtype} values of shape {array.shape}, where the model's "
            f"settings and graph need {np.dtype(dtype)} of shape {shape}"
        )
    return array


def check_tables(files: Mapping[str, Path], specs: Mapping[str, TableSpec]) -> None:
    for name, spec in specs.items():
        _mapped(files[name], (spec.rows, spec.width), np.float32)


def _read_triples(path: Path, size: int, entities: int, relations: int) -> Triples:
    triples: Triples = _mapped(path, (size, 3), np.int32)
    # Kernels index tables unchecked.
    if size and (
        triples.min() < 0 or (triples.max(axis=0) >= (entities, relations, entities)).any()
    ):
        raise KgtrainError(f"{path} holds ids that the model does not have")
    return triples


def _read_names(path: Path, count: int) -> Names:
    with _reading(path):
        names = pa.array(json.loads(path.read_bytes()), pa.large_string())
        if len(names) != count:
            raise ValueError(f"it has {len(names):,} names, and the model {count:,}")
    return names
