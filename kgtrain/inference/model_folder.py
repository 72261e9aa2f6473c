"""The model folder: self-contained, free of pickles, and never seen half written."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.config.options import LINK, RETRIEVAL, ModelSettings, TextSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec, sample_scores
from kgtrain.core import files
from kgtrain.core.arrays import mapped
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.files import CONFIG, MODEL_FOLDER, reading
from kgtrain.core.folders import FolderFormat, write_files
from kgtrain.data.files import (
    array_files,
    graph_counts,
    graph_file_names,
    graph_files,
    map_array,
    open_table,
    open_tables,
    read_graph_files,
    table_file,
)
from kgtrain.data.graph import Graph
from kgtrain.heads.text import network as text
from kgtrain.heads.text.corpus import TUNED, Corpus
from kgtrain.inference import sidecars
from kgtrain.inference.model import _DAMAGED, _TABLES, StoredModel, _version

ENCODERS = ("encoder", "query_encoder")  # folders. Without the second, the first does both jobs.
_READ_AT_ONCE = 1 << 22  # bytes of a table that take no time to verify
_OPENINGS = 20  # of a folder that is replaced each time
_ENCODER_SUFFIXES = ".json", ".safetensors", ".txt", ".model", ".jinja"


def _unlisted_files(folder: Path) -> set[str]:
    """Its sidecars and, if it has no checksums, the files that follow from its settings."""
    names = sidecars.own_files(folder)
    with suppress(KgtrainError), reading(folder):
        if not (config := read_config(folder)).get("checksums"):
            settings = ModelSettings(**config["model"])
            tables = [*ScoreSpec.of(settings).tables(0, 0)]
            if RETRIEVAL in settings.objective:
                tables += text.TABLES
                names |= {
                    f"{p}/{f.name}"
                    for p in ENCODERS
                    for f in folder.glob(f"{p}/*.*")
                    if f.suffix in _ENCODER_SUFFIXES
                }
            names |= {*graph_file_names(config), *(f"{table}.npy" for table in tables)}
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
    corpus: Corpus | None,
) -> None:
    """`tables` are the files of its tables, which it then shares, with their checksums."""
    model = StoredModel(settings.model, graph, {}, settings.flat(), is_finished=is_finished)
    model = replace(model, sample_scores=sample_scores(settings.model))
    paths = {path.stem: path for path in tables}
    shared = {path: checksum for path, checksum in tables.items() if path.stem != TUNED}
    arrays = {path.stem: map_array(path) for path in shared}
    if calibration:
        model.calibration.update(sidecars.with_fingerprint(calibration, arrays))
    if corpus and settings.text.fine_tune:
        from kgtrain.heads.text.encoder import tuned_files

        weights, names = map_array(paths[TUNED]), ENCODERS[: settings.text.tuned]
        model = replace(model, encoders=tuned_files(corpus.files, weights, [*names]))
    elif corpus:
        model = replace(model, encoders={ENCODERS[0]: corpus.files})
    _write(folder, model, shared, sidecars.fingerprint(arrays), overwrite=None)


def copy_model(model: StoredModel, folder: Path, overwrite: bool) -> None:
    require_place(folder, overwrite)
    model.verify()  # or the damage would get a checksum of its own
    _write(folder, model, {}, sidecars.fingerprint(model.arrays), overwrite)


def _write(
    folder: Path,
    model: StoredModel,
    shared: Mapping[Path, int],
    fingerprint: str,
    overwrite: bool | None,
) -> None:
    contents = graph_files(model.graph) | array_files(model.arrays)
    for part, own in model.encoders.items():
        contents |= {f"{part}/{name}": [content] for name, content in own.items()}
    with MODEL.replacing(folder, overwrite) as new:
        checksums = write_files(new, contents)
        for path, checksum in shared.items():
            files.link(path, new / path.name)
            checksums[path.name] = checksum
        config = {
            "model": vars(model.settings),
            **graph_counts(model.graph),
            "finished": model.is_finished,
            "trained_with": model.trained_with,
            "checksums": dict(sorted(checksums.items())),
            "stamp": fingerprint,
            **({"sample_scores": model.sample_scores} if model.sample_scores else {}),
        }
        MODEL.write_index(new, config)
        if model.calibration:
            files.write(new / sidecars.CALIBRATION, files.json_blocks(model.calibration))


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or holds as a run folder."""
    for folder in (path / MODEL_FOLDER, path):
        if (folder / CONFIG).is_file() and "format_version" in read_config(folder):
            return folder
    return None


def load_model(path: Path) -> StoredModel:
    """Open a model or run folder of ours, as it was at one moment. The tables stay on disk."""
    folders = path / MODEL_FOLDER, path
    for _ in range(_OPENINGS):
        before = [*map(_version, folders)]
        try:
            model = _opened(path)
        except (KgtrainError, OSError):
            if before == [*map(_version, folders)]:
                raise
        else:
            if before == [*map(_version, folders)]:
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
    tables = open_tables({name: table_file(folder, name) for name in _TABLES}, settings, graph)
    model = StoredModel(settings, graph, tables, trained_with, None, config.get("finished", True))
    model = replace(model, unverified=checksums, sample_scores=scores).found_in(folder)
    if model.has_text:
        model = _with_text(model, folder)
    MODEL.verify(folder, checksums, sorted(read_whole))
    # A few rows of each table are enough to find a large hole, and one question need not wait.
    is_suspect = config.get("stamp") not in (None, sidecars.fingerprint(model.arrays))
    model.verify(math.inf if is_suspect else _READ_AT_ONCE)
    try:
        model.calibration.update(sidecars.read_sidecar(folder / sidecars.CALIBRATION))
    except KgtrainError as error:
        log.warning(f"the model is opened without its calibration: {error}")
    return model


def _with_text(model: StoredModel, folder: Path) -> StoredModel:
    sizes, tables = (len(model.graph.entities), len(model.graph.relations)), dict(model.tables)
    width = map_array(table_file(folder, text.VECTORS)).shape[-1]
    for name, shape in text.shapes(*sizes, width, LINK in model.settings.objective).items():
        tables[name] = open_table(table_file(folder, name), shape)
    encoders = {}
    for part in ENCODERS[: max(1, TextSettings.pick(model.trained_with).tuned)]:
        with reading(folder / part):
            paths = [
                path for path in (folder / part).iterdir() if path.is_file() and path.stat().st_size
            ]
            encoders[part] = {path.name: mapped(path, is_raw=True) for path in paths}
    return replace(model, tables=tables, encoders=encoders)
