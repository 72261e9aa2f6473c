"""The run folder: its settings, its growing metrics, and the place of its model."""

import os
import shutil
from pathlib import Path

from kgtrain.errors import KgtrainError
from kgtrain.model.folder import MODEL_FOLDER, find_model
from kgtrain.settings import Settings
from kgtrain.training.events import Event

_SETTINGS, _METRICS = "settings.toml", "metrics.jsonl"


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a place where a new run would destroy something unasked."""
    if path.exists() and not path.is_dir():
        raise KgtrainError(f"{path} is a file: choose another --output")
    if os.path.lexists(path / MODEL_FOLDER) and find_model(path) != path / MODEL_FOLDER:
        raise KgtrainError(f"{path / MODEL_FOLDER} is not a kgtrain model: choose another --output")
    if not overwrite and any(
        (path / name).exists() for name in (_SETTINGS, _METRICS, MODEL_FOLDER)
    ):
        raise KgtrainError(
            f"{path} already holds a run: choose another --output, or add --overwrite"
        )


class RunFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.model, self._overwrite = path, path / MODEL_FOLDER, overwrite

    def begin(self, settings: Settings, model_bytes: int) -> None:
        """Claim the folder. An earlier model stays until the new one is whole."""
        self.path.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.path).free
        if model_bytes > free:
            raise KgtrainError(
                f"the model needs {model_bytes:,} bytes of disk, and {self.path} has {free:,} free"
            )
        # "x" settles a race between two runs that both found the folder free.
        with open(self.path / _SETTINGS, "w" if self._overwrite else "x", encoding="utf-8") as file:
            file.write(settings.to_toml())
        (self.path / _METRICS).write_text("")

    def record(self, event: Event) -> None:
        with open(self.path / _METRICS, "a", encoding="utf-8") as file:
            file.write(event.to_json() + "\n")
