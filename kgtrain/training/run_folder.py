"""The run folder: its lock, its settings, its growing metrics, and the place of its model."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from kgtrain.config.file import to_toml
from kgtrain.config.settings import Settings
from kgtrain.core import atomic, files
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import CHECKPOINTS, CONFIG, METRICS, MODEL_FOLDER, SETTINGS
from kgtrain.core.system import LOCK, lock
from kgtrain.data.graph import Graph
from kgtrain.distributed.events import Event
from kgtrain.inference.model_folder import find_model, read_config
from kgtrain.training.checkpoints import INPUTS, Checkpoints, RunState
from kgtrain.training.progress import LOG_SUFFIX

_NEW = ".new"


def _require_writable(folder: Path, remedy: str) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise KgtrainError(f"{folder} is read-only: {remedy}")


class RunFolder:
    """Nothing is written before `begin`. `close` it to let another run in."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self._overwrite = path, overwrite
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        self._files = {name: path / name for name in (SETTINGS, METRICS)}
        self.tensorboard = path / "tensorboard"
        self._exits = ExitStack()
        self._is_locked = self._is_resumed = False

    def close(self) -> None:
        self._exits.close()

    @property
    def has_checkpoint(self) -> bool:
        return self.checkpoints.index.exists()

    @property
    def has_finished_model(self) -> bool:
        model = find_model(self.path)
        return model is not None and bool(read_config(model).get("finished", True))

    @property
    def has_run(self) -> bool:
        names = MODEL_FOLDER, SETTINGS, METRICS
        return self.has_checkpoint or any((self.path / name).exists() for name in names)

    @property
    def is_replacing(self) -> bool:
        """Whether its model is that of an earlier run."""
        return (self.path / (METRICS + _NEW)).exists()

    @property
    def records(self) -> list[Path]:
        """The settings and the metrics of the latest run."""
        return [self.path / (name + _NEW * self.is_replacing) for name in (SETTINGS, METRICS)]

    @property
    def _nearest_existing(self) -> Path:
        """The folder itself or, before it is made, the nearest of its parents that exists."""
        return next(filter(Path.exists, [self.path, *self.path.absolute().parents]))

    def _lock(self) -> None:
        """The system drops the lock when this process ends, however it does."""
        if not self._is_locked:
            with files.writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                file = self._exits.enter_context(open(self.path / LOCK, "a"))  # noqa: SIM115
                try:
                    lock(file.fileno(), waits=False)
                except BlockingIOError:
                    raise KgtrainError(f"another run is writing to {self.path}") from None
                atomic.clear_staging(self.path)  # which may bring a model back
            self._is_locked = True

    def check_free(self) -> None:
        """Refuse a place where a new run could not write, or would destroy something unasked."""
        path = self.path
        if not (nearest := self._nearest_existing).is_dir():
            raise KgtrainError(f"{nearest} is a file: choose another --output")
        _require_writable(nearest, "choose another --output")
        self._require_no_repeats()
        if (path / LOCK).exists():
            self._lock()
        if os.path.lexists(model := path / MODEL_FOLDER) and find_model(path) != model:
            raise KgtrainError(f"{model} is not a kgtrain model: choose another --output")
        if (path / CONFIG).exists() and any(path.glob("*_entity.npy")):
            raise KgtrainError(f"{path} holds DGL-KE's files of a model: choose another --output")
        if foreign := self._foreign_file():
            raise KgtrainError(
                f"{foreign} is not of a run of kgtrain's, and would be replaced: move it, or "
                "choose another --output"
            )
        if self.has_run and not self._overwrite:
            run = "a run" if model.exists() else "an unfinished run"
            resume = f"go on with --resume {path}, " * self.has_checkpoint
            raise KgtrainError(
                f"{path} holds {run}: {resume}choose another --output, or add --overwrite"
            )

    def _require_no_repeats(self) -> None:
        if count := len(files.repeats_in(self.path)):
            raise KgtrainError(
                f"{self.path} holds {count} runs of `kgtrain train --repeats`: give that flag "
                "again, or choose another folder"
            )

    def _foreign_file(self) -> Path | None:
        """One that has the name of a run's, in a folder that shows no other sign of a run."""
        if (self.path / LOCK).exists() or find_model(self.path) or self.checkpoints.has_snapshots:
            return None
        records = (self.path / (name + end) for name in (SETTINGS, METRICS) for end in ("", _NEW))
        return next(filter(Path.exists, [*records, self.checkpoints.index]), None)

    def require_startable(self, has_data: bool) -> None:
        """--resume has found no checkpoint."""
        path = self.path
        self._require_no_repeats()
        require(
            not (path.name in (MODEL_FOLDER, CHECKPOINTS) and (path.parent / SETTINGS).exists()),
            f"--resume takes the run folder, which is {path.parent}",
        )
        require(
            not self.has_run,
            f"{path} holds a run, but no checkpoint: replace it with --output {path} --overwrite"
            + f", or build on its model with --init_from {path}" * (path / MODEL_FOLDER).exists(),
        )
        require(has_data, f"{path} holds no checkpoint: give DATA too, to start a run there")

    def resume(self) -> RunState:
        for folder in (self.path, self.checkpoints.folder):
            _require_writable(folder, "resume a copy of the run")
        self._lock()
        self._is_resumed = True
        return replace(self.checkpoints.load(), inputs=self.checkpoints.read_inputs())

    def claim(self) -> None:
        """For another model than its run's own."""
        _require_writable(self.path, "choose another --output")
        self._lock()

    def disown(self, settings: Settings | None) -> None:
        """Nothing may bring the run's own model back. With `settings`, its names go too."""
        self.checkpoints.clear()
        if settings:
            self.revise(settings)
            for name in self._files:
                (self.path / (name + _NEW)).unlink(missing_ok=True)

    def require_room(self, size: int, settings: Settings) -> None:
        if size > (free := shutil.disk_usage(self._nearest_existing).free + self.checkpoints.size):
            can_do_without = settings.saving.checkpoints and not self._is_resumed
            raise KgtrainError(
                f"the run needs {size:,} bytes of disk, and {self.path} has {free:,} free"
                + "; it needs less with --no_checkpoints" * can_do_without
            )

    def begin(self, state: RunState, graph: Graph, size: int) -> None:
        """Claim the folder for a run that will take `size` bytes of it at most."""
        self._lock()
        if not self._is_resumed:
            self.check_free()  # another run may have come and gone meanwhile
        settings, had_run = state.plan.settings, self.has_run
        self.require_room(size, settings)
        if not self._is_resumed:
            self.checkpoints.clear()
        if had_run and not self._is_resumed:
            for log in self.tensorboard.glob(f"events.out.tfevents.*{LOG_SUFFIX}"):
                log.unlink()
        self._exits.callback(self.checkpoints.tidy)
        if settings.saving.checkpoints:
            if not self._is_resumed:
                self.checkpoints.put_graph(graph)
                if arrays := {name: each.array for name, each in state.inputs.items()}:
                    self.checkpoints.put_tables(INPUTS, arrays)
            self.checkpoints.commit(state)  # flags beside --resume must outlast a kill too

        # An earlier model keeps its own settings and metrics for as long as it is there.
        replaces = state.position is None and (self.path / MODEL_FOLDER).exists()
        for name in self._files:
            if replaces or (self.path / (name + _NEW)).exists():
                self._files[name] = self.path / (name + _NEW)
        self.revise(settings)
        with files.writing(path := self._files[METRICS]), open(path, "a+b") as file:
            file.seek(0)  # a killed run may have left half a line
            whole = sum(len(line) for line in file if line.endswith(b"\n"))
            file.truncate(whole if self._is_resumed else 0)

    def revise(self, settings: Settings) -> None:
        with atomic.new_file(self._files[SETTINGS]) as new:
            new.write_text(to_toml(settings), encoding="utf-8")

    def record(self, event: Event) -> None:
        with files.writing(path := self._files[METRICS]), open(path, "ab") as file:
            file.write(event.to_json().encode() + b"\n")

    @contextmanager
    def saving(self) -> Iterator[Path]:
        """Yields the place of the model. Once that is saved, the run's records are the folder's."""
        yield self.path / MODEL_FOLDER
        self._files = {name: file.replace(self.path / name) for name, file in self._files.items()}
