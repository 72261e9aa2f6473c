"""The model folder: self-contained, free of pickles, and never seen half written."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kgtrain.config.options import ModelSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.config.weights import BUFFERS, WEIGHTS
from kgtrain.core import files
from kgtrain.core.arrays import SharedArray, mapped
from kgtrain.core.atomic import FolderFormat, write_files
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.files import CONFIG, MODEL_FOLDER, reading
from kgtrain.data.files import (
    MODULE_FILE,
    array_files,
    graph_counts,
    graph_file_names,
    graph_files,
    map_array,
    module_file,
    open_table,
    read_graph_files,
    read_module_file,
    table_file,
)
from kgtrain.data.graph import Graph
from kgtrain.heads.base import Inputs
from kgtrain.inference import sidecars
from kgtrain.inference.model import _DAMAGED, RERANKER, StoredModel, _version, stored_shapes

_READ_AT_ONCE = 1 << 22  # bytes of a table that take no time to verify
_OPENINGS = 20  # of a folder that is replaced each time
_SUFFIXES = ".json", ".safetensors", ".txt", ".model", ".jinja"  # of the files in a head's folder


def _own_files(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Those that have a file each. A module's share one."""
    return {name: each for name, each in arrays.items() if name not in (WEIGHTS, BUFFERS)}


def _of_module(model: StoredModel) -> dict[str, SharedArray]:
    return {name: each for name, each in model.tables.items() if name in (WEIGHTS, BUFFERS)}


def _unlisted_files(folder: Path) -> set[str]:
    """Its sidecars and, if it has no checksums, the files that follow from its settings."""
    names = sidecars.own_files(folder)
    with suppress(KgtrainError), reading(folder):
        if not (config := read_config(folder)).get("checksums"):
            settings = ModelSettings(**config["model"])
            tables = stored_shapes(settings, 0, 0, lambda _: (0, 0))
            names |= {*graph_file_names(config), *(f"{table}.npy" for table in _own_files(tables))}
            names |= {MODULE_FILE} if config.get("module") else set()
            names |= {RERANKER} if config.get("reranker") else set()
            for part in _head_folders(settings, config.get("trained_with", {})):
                found = (file for file in folder.glob(f"{part}/*.*") if file.suffix in _SUFFIXES)
                names |= {f"{part}/{file.name}" for file in found}
    return names


MODEL: FolderFormat = FolderFormat(
    "model",
    CONFIG,
    version=1,
    damaged="cannot use {path}: " + _DAMAGED,
    # DGL-KE writes a config.json too. A run's folder is no model, even with one of ours.
    is_ours=lambda folder: find_model(folder) == folder,
    unlisted=_unlisted_files,
    keeps_users_files=True,
)
require_place, read_config = MODEL.require_place, MODEL.peek


def save_model(
    folder: Path,
    settings: Settings,
    graph: Graph,
    tables: Mapping[Path, int],
    is_finished: bool,
    calibration: Mapping[str, Any],
    inputs: Inputs,
    reranker: Any = None,
) -> None:
    """`tables` are the files of a run's arrays, with their checksums. It shares those it keeps."""
    values = {path.stem: map_array(path) for path in tables}
    sizes = len(graph.entities), len(graph.relations)
    kept = stored_shapes(settings.model, *sizes, lambda name: values[name].shape)
    shared = {path: checksum for path, checksum in tables.items() if path.stem in _own_files(kept)}
    arrays = {name: values[name] for name in kept}
    folders = [head.files(settings, values, inputs) for head in settings.heads]
    model = StoredModel(
        settings.model,
        graph,
        {name: SharedArray.copy_of(arrays[name]) for name in kept.keys() - _own_files(kept).keys()},
        settings.flat(),
        is_finished=is_finished,
        calibration=sidecars.with_fingerprint(calibration, arrays) if calibration else {},
        folders={name: own for each in folders for name, own in each.items()},
        sample_scores=settings.model.sample_scores(),
        reranker=reranker,
    )
    _write(folder, model, shared, sidecars.fingerprint(arrays), overwrite=None)


def save_reranker(model: StoredModel) -> None:
    """Put a run's model back in its folder, with the reranker that it has gained."""
    folder = Path(model.folder or "")
    checksums = read_config(folder)["checksums"]
    names = (f"{name}.npy" for name in _own_files(model.tables))
    shared, stamp = {folder / name: checksums[name] for name in names}, read_config(folder)["stamp"]
    _write(folder, replace(model, tables=_of_module(model)), shared, stamp, overwrite=None)


def copy_model(
    model: StoredModel, folder: Path, overwrite: bool, finish: Callable[[Path], object] = bool
) -> None:
    """`finish` is given the new folder when that is whole, before it takes its place."""
    require_place(folder, overwrite)
    model.verify()  # or the damage would get a checksum of its own
    _write(folder, model, {}, sidecars.fingerprint(model.arrays), overwrite, finish)


def _write(
    folder: Path,
    model: StoredModel,
    shared: Mapping[Path, int],
    fingerprint: str,
    overwrite: bool | None,
    finish: Callable[[Path], object] = bool,
) -> None:
    contents = graph_files(model.graph) | array_files(_own_files(model.arrays))
    if _of_module(model):
        contents[MODULE_FILE] = [module_file(ScoreSpec.of(model.settings).layout, model.arrays)]
    for part, own in model.folders.items():
        contents |= {f"{part}/{name}": [content] for name, content in own.items()}
    if model.reranker is not None:
        contents[RERANKER] = [model.reranker]
    with MODEL.replacing(folder, overwrite) as new:
        checksums = write_files(new, contents)
        for path, checksum in shared.items():
            files.link(path, new / path.name)
            checksums[path.name] = checksum
        config = {
            "model": model.settings.stored(),
            **graph_counts(model.graph),
            "finished": model.is_finished,
            "trained_with": model.trained_with,
            "checksums": dict(sorted(checksums.items())),
            "stamp": fingerprint,
            **({"sample_scores": model.sample_scores} if model.sample_scores else {}),
            **({"reranker": True} if RERANKER in contents else {}),
            **({"module": True} if MODULE_FILE in contents else {}),
        }
        MODEL.write_index(new, config)
        if model.calibration:
            files.write(new / sidecars.CALIBRATION, files.json_blocks(model.calibration))
        finish(new)


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or holds as a run folder."""
    for folder in (path / MODEL_FOLDER, path):
        if (folder / CONFIG).is_file() and "format_version" in read_config(folder):
            return folder
    return None


def version_at(path: Path) -> list[tuple[int, ...]]:
    """It changes when the model of that run or model folder is replaced."""
    return [_version(path / MODEL_FOLDER), _version(path)]


def load_model(path: Path) -> StoredModel:
    """Open a model or run folder of ours, as it was at one moment. The tables stay on disk."""
    for _ in range(_OPENINGS):
        before = version_at(path)
        try:
            model = _opened(path)
        except (KgtrainError, OSError):
            if before == version_at(path):
                raise
        else:
            if before == version_at(path):
                return model
    raise KgtrainError(f"{path} is replaced each time that it is opened: try again")


def _opened(path: Path) -> StoredModel:
    folder = find_model(path)
    if folder is None:
        raise KgtrainError(f"{path} is not a kgtrain model, nor a finished run with one")
    config = MODEL.read_index(folder)
    with reading(folder / CONFIG):
        settings = ModelSettings(**config["model"])
        trained_with = dict(config.get("trained_with", {}))
        checksums, scores = dict(config.get("checksums", {})), [*config.get("sample_scores", ())]
        read_whole = checksums.keys() & graph_file_names(config)
    graph = read_graph_files(folder, config)
    of_module: dict[str, SharedArray] = {}
    if config.get("module"):
        MODEL.verify(folder, checksums, sorted(checksums.keys() & {MODULE_FILE}))
        layout, of_module = read_module_file(folder / MODULE_FILE)
        settings = replace(settings, stored_layout=layout)
    with reading(folder / RERANKER):
        reranker = mapped(folder / RERANKER, is_raw=True) if config.get("reranker") else None
    model = StoredModel(
        settings,
        graph,
        open_arrays(folder, settings, graph, of_module),
        trained_with,
        is_finished=config.get("finished", True),
        folders={n: _mapped_files(folder / n) for n in _head_folders(settings, trained_with)},
        unverified=checksums,
        sample_scores=scores,
        reranker=reranker,
    ).found_in(folder)
    MODEL.verify(folder, checksums, sorted(read_whole))
    # A few rows of each table are enough to find a large hole, and one question need not wait.
    is_suspect = config.get("stamp") not in (None, sidecars.fingerprint(model.arrays))
    model.verify(math.inf if is_suspect else _READ_AT_ONCE)
    try:
        model.calibration.update(sidecars.read_sidecar(folder / sidecars.CALIBRATION))
    except KgtrainError as error:
        log.warning(f"the model is opened without its calibration: {error}")
    return model


def open_arrays(
    folder: Path, settings: ModelSettings, graph: Graph, at_hand: Mapping[str, SharedArray]
) -> dict[str, SharedArray]:
    path_of, sizes = partial(table_file, folder), (len(graph.entities), len(graph.relations))
    shapes = stored_shapes(settings, *sizes, lambda name: map_array(path_of(name)).shape)
    return {n: at_hand.get(n) or open_table(path_of(n), shape) for n, shape in shapes.items()}


def _head_folders(settings: ModelSettings, trained_with: Mapping[str, Any]) -> list[str]:
    return [name for head in settings.heads for name in head.folders(trained_with)]


def _mapped_files(folder: Path) -> dict[str, Any]:
    with reading(folder):
        paths = [path for path in folder.iterdir() if path.is_file() and path.stat().st_size]
        return {path.name: mapped(path, is_raw=True) for path in paths}
