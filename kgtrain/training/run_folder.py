"""The run folder: its settings, its growing metrics, and the place of its model."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from kgtrain.arrays import Floats
from kgtrain.data.graph import Graph
from kgtrain.errors import KgtrainError
from kgtrain.model.folder import MODEL_FOLDER, find_model, save_model
from kgtrain.settings import Settings
from kgtrain.settings_file import to_toml
from kgtrain.training.events import Event

_SETTINGS, _METRICS = "settings.toml", "metrics.jsonl"


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a place where a new run would destroy something unasked."""
    if path.exists() and not path.is_dir():
        raise KgtrainError(f"{path} is a file: choose another --output")
    if os.path.lexists(path / MODEL_FOLDER) and find_model(path) != path / MODEL_FOLDER:
        raise KgtrainError(f"{path / MODEL_FOLDER} is not a kgtrain model: choose another --output")
    if (path / "config.json").exists() and any(path.glob("*_entity.npy")):
        raise KgtrainError(f"{path} holds DGL-KE's files of a model: choose another --output")
    found = [name for name in (MODEL_FOLDER, _SETTINGS, _METRICS) if (path / name).exists()]
    if found and not overwrite:
        run = "a run" if MODEL_FOLDER in found else "an unfinished run"
        raise KgtrainError(f"{path} holds {run}: choose another --output, or add --overwrite")


class RunFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self._overwrite = path, overwrite
        # An earlier model keeps its own settings and metrics for as long as it is there.
        suffix = ".new" if (path / MODEL_FOLDER).exists() else ""
        self._files = {name: path / (name + suffix) for name in (_SETTINGS, _METRICS)}

    def begin(self, settings: Settings, model_bytes: int) -> None:
        """Claim the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.path).free
        if model_bytes > free:
            raise KgtrainError(
                f"the model needs {model_bytes:,} bytes of disk, and {self.path} has {free:,} free"
            )
        mode = "w" if self._overwrite else "x"  # "x" settles a race for a folder that was free
        with open(self._files[_SETTINGS], mode, encoding="utf-8") as file:
            file.write(to_toml(settings))
        self._files[_METRICS].write_text("")

    def revise(self, settings: Settings) -> None:
        self._files[_SETTINGS].write_text(to_toml(settings), encoding="utf-8")

    def record(self, event: Event) -> None:
        with open(self._files[_METRICS], "a", encoding="utf-8") as file:
            file.write(event.to_json() + "\n")

    def save(self, settings: Settings, graph: Graph, tables: Mapping[str, Floats]) -> None:
        save_model(self.path / MODEL_FOLDER, settings, graph, tables)
        self._files = {name: file.replace(self.path / name) for name, file in self._files.items()}
