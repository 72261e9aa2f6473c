"""`kgtrain train --repeats`: runs that differ only in their seeds."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kgtrain.config.file import read_settings
from kgtrain.config.options import BatchSettings, LossSettings, ModelSettings
from kgtrain.config.reading import Weights
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import SETTINGS, repeats_in
from kgtrain.core.launcher import is_rank
from kgtrain.data.loading import load_data
from kgtrain.training.request import Request
from kgtrain.training.run_folder import RunFolder

MOST_REPEATS = 100


def repeated(request: Request, count: int) -> Iterator[tuple[Request, float]]:
    """Each with the time at which it begins. The caller trains one before it asks for the next.

    The later ones take the first's settings, since a recipe's trials might choose others again.
    """
    is_count = type(count) is int and 1 <= count <= MOST_REPEATS
    require(is_count, f"--repeats must be from 1 to {MOST_REPEATS}, not {count!r}")
    require(not is_rank(), "a launcher starts one run: drop --repeats, and give each a --seed")
    if request.dry_run or not (parent := request.path):
        yield request, time.monotonic()
        return
    require(
        not RunFolder(parent).has_run, f"{parent} holds a single run: choose another for --repeats"
    )
    paths = [parent / f"run-{number}" for number in range(1, count + 1)]
    for stale in (path for path in repeats_in(parent) if path not in paths):
        require(bool(request.resume), f"{stale} would be left among the new runs: move it")
    if request.resume:
        _require_resumable(request, paths)
    for path in () if request.resume else paths:
        folder = RunFolder(path, request.overwrite)
        try:
            folder.check_free()
        finally:
            folder.close()
    if request.data is not None and not isinstance(request.data, str | os.PathLike):
        typed = request.typed()  # a stream can be read only once
        weights = Weights.READ if typed.get("has_edge_importance") else Weights.REFUSED
        graph, reading = load_data(request.data, request.reading, weights), request.reading
        request = replace(request, data=graph, reading=type(reading)(), flags=typed, config=None)
    for number, path in enumerate(paths):
        own = replace(request, output=path, resume=request.resume and path)
        if number:
            seed = read_settings(paths[0] / SETTINGS)["seed"] + number
            flags = {k: v for k, v in request.flags.items() if k == "custom"} | {"seed": seed}
            if own.resume and RunFolder(path).has_checkpoint:
                own = replace(own, flags={**request.flags, "seed": seed})
            else:
                own = replace(own, flags=flags, config=paths[0] / SETTINGS, choose_gpus=False)
        log.info(f"Run {number + 1} of {count}:")
        yield own, time.monotonic()


def _require_resumable(request: Request, paths: list[Path]) -> None:
    """An --overwrite that was stopped has left some of the earlier runs."""
    folders = [*map(RunFolder, paths)]
    for folder in (each for each in folders if not each.has_checkpoint):
        folder.require_startable(request.data is not None)
    started = {each.path: read_settings(each.records[0]) for each in folders if each.has_checkpoint}
    sections = ModelSettings, LossSettings, BatchSettings
    names = {each.name for section in sections for each in section.options()}
    names |= {"optimizer", "lr", "module_lr", "dropout", "seed"}
    names |= set() if request.typed().keys() & {"steps", "epochs"} else {"steps"}
    for number, path in enumerate(paths):
        own, first = started.get(path, {}), started.get(paths[0], {})
        expected = first | {"seed": first.get("seed", 0) + number}
        if odd := sorted(name for name in names & own.keys() if own[name] != expected.get(name)):
            raise KgtrainError(
                f"{path} is no repeat of {paths[0]}, since its {odd[0]} differs: move it or delete "
                "it, and it will be trained anew"
            )
