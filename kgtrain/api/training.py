"""`kgtrain.train`, `kgtrain.tune` and `kgtrain.audit`."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, overload

from kgtrain.api import AUDIT_FLAGS, TUNE_SECONDS
from kgtrain.api.arguments import (
    StrPath,
    TextSource,
    as_path,
    parted,
    path_of,
    require_taken,
    with_score,
)
from kgtrain.api.model import Model, load
from kgtrain.config.custom import ScoreFunction
from kgtrain.config.reading import NAMES
from kgtrain.config.sections import picked
from kgtrain.config.settings import all_sections
from kgtrain.config.space import TUNE_FLAGS, read_space, space_of
from kgtrain.core.errors import require
from kgtrain.core.terminal import leave_out_details, messages
from kgtrain.distributed.events import Event, Report, Saved
from kgtrain.training.progress import Callback
from kgtrain.training.request import Request

_PATHS = "output", "resume", "init_from", "mappings", "config", "memory"


def audit(
    data: Any, *, top: int | None = None, folds: int | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Return the rows of `kgtrain audit --json`, whose flags are the keywords."""
    from kgtrain.api.audit import audit_rows

    require_taken(settings, audit, [*AUDIT_FLAGS, *NAMES])
    return audit_rows(data, *parted(settings, all_sections(), "audit"), top, folds)


def tune(
    data: Any,
    *,
    output: StrPath,
    time_limit: float = TUNE_SECONDS,
    trials: int | None = None,
    space: StrPath | Mapping[str, Any] | None = None,
    score: ScoreFunction | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Search for good settings, as `kgtrain tune` does, and return the best model.

    space: a TOML file, or a dict of the same form. The other keywords hold settings fixed.
    """
    from kgtrain.api.tune import TuneRequest, search

    began = time.monotonic()
    require_taken(settings, tune, [*TUNE_FLAGS, *NAMES])
    reading, flags = parted(settings, all_sections(), "tune")
    own = None
    if space is not None:
        own = space_of(space) if isinstance(space, Mapping) else read_space(as_path(space))
    asked = data, reading, with_score(flags, score), as_path(output), time_limit, trials
    with messages(alone=True) if progress else nullcontext():
        search(TuneRequest(*asked, own, overwrite), began)
    return load(output, score=score)


@overload
def train(data: Any = None, *, repeats: None = None, **keywords: Any) -> Model: ...
@overload
def train(data: Any = None, *, repeats: int, **keywords: Any) -> list[Model]: ...
def train(
    data: Any = None,
    *,
    output: StrPath | None = None,
    score: ScoreFunction | None = None,
    progress: bool = True,
    verbose: bool = False,
    overwrite: bool = False,
    resume: StrPath | None = None,
    init_from: StrPath | None = None,
    mappings: StrPath | None = None,
    config: StrPath | None = None,
    recipe: str | None = None,
    entity_text: TextSource | None = None,
    relation_text: TextSource | None = None,
    memory: StrPath | None = None,
    callback: Callback | None = None,
    repeats: int | None = None,
    **settings: Any,
) -> Any:
    """Train a model, as `kgtrain train` does. Its flags are keywords here, but for --dry_run.

    data: a path or built-in name; a data frame, an Arrow stream, an array, or a list of tuples or
        dicts; a graph of networkx, DGL, PyG or PyKEEN; or a dict of those under "train", "valid"
        and "test".
    output: the run folder. Without it there are no checkpoints, and nothing stays on disk.
    score: your own score function of (heads, relations, tails) tensors, or a torch.nn.Module.
    progress: whether to show the progress on standard error. If not, notes go to `logging`.
    verbose: whether a terminal or a notebook shows every detail, and not only a bar and a summary.
    entity_text, relation_text: for the retrieval head, a file or a dict of texts by name.
    memory: for objective="memory", the folder that the decoder learns from.
    callback: is called with a step and a dict of measurements, as they come.
    repeats: train this many models, which differ only in their seeds, and return them in a list.
    """
    began = time.monotonic()
    require(data is not None or resume is not None, "give the data, or a run to resume")
    require(callback is None or callable(callback), "callback takes a function of (step, values)")
    require(progress or not verbose, "give verbose=True or progress=False, not both")
    reading, flags = parted(settings, all_sections(), "train")
    with ExitStack() as stack:
        if progress:
            stack.enter_context(messages(alone=True))
            leave_out_details(verbose, flags)
        if is_passing := output is None and resume is None:
            for name in ("checkpoints", "checkpoint_seconds", "checkpoint_interval", "tensorboard"):
                require(not flags.get(name), f"{name} needs an output folder")
            # The model keeps its tables open, so it outlives their folder.
            output = stack.enter_context(tempfile.TemporaryDirectory(prefix="kgtrain-"))
            flags["checkpoints"] = False
        values = locals()
        paths = {name: path_of(values[name]) for name in _PATHS}
        request = picked(Request, values, flags=with_score(flags, score), **paths)

        def show(event: Event, lines: Report) -> None:
            if progress and not (is_passing and isinstance(event, Saved)):
                lines(event)

        from kgtrain.training import trainer
        from kgtrain.training.repeats import repeated

        models = []
        for own, start in [(request, began)] if repeats is None else repeated(request, repeats):
            trainer.train(own, own.typed(), start, show, None)
            models.append(load(own.path or "", score=score))
        return models[0] if repeats is None else models
