"""Keyword arguments, as the settings and data flags that they stand for."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.custom import CustomScore, ScoreFunction
from kgtrain.config.file import check_keywords
from kgtrain.config.reading import NAMES, Reading
from kgtrain.config.sections import Section
from kgtrain.core.errors import KgtrainError, hint, require
from kgtrain.data.loading import with_lists
from kgtrain.data.name_lists import as_names

StrPath = str | os.PathLike[str]
TextSource = StrPath | Mapping[Any, str]


def parted(
    keywords: Mapping[str, Any], sections: Iterable[type[Section]], caller: str
) -> tuple[Reading, dict[str, Any]]:
    """The data flags, and the settings, which must belong to the sections. None is no value."""
    values = {name: _plain(value) for name, value in keywords.items() if value is not None}
    settings = {name: value for name, value in values.items() if name not in NAMES}
    if type(settings.get("gpu")) is int:
        settings["gpu"] = [settings["gpu"]]
    for name in settings.keys() & {"eval_relations", "objective"}:
        settings[name] = as_names(settings[name])
    if isinstance(settings.get("encoder"), os.PathLike):
        settings["encoder"] = os.fspath(settings["encoder"])
    settings = with_lists(settings, values.get("encoding"))
    check_keywords(settings, NAMES)
    taken = {each.name for section in sections for each in fields(section)}
    for name in settings:
        require(name in taken, f"{caller} does not take {name}")
    return Reading.pick(values), settings


def _plain(value: Any) -> Any:
    """A grid of settings is often a NumPy array."""
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def require_taken(
    keywords: Iterable[str], function: Callable[..., Any], taken: Collection[str]
) -> None:
    """`taken` are those that the function accepts beside the parameters that it names."""
    for name in keywords:
        if name not in taken:
            meant = hint(name, [*taken, *inspect.signature(function).parameters])
            where = f"help(kgtrain.{function.__qualname__})"
            raise KgtrainError(f"{function.__name__} does not take {name}: see {where}{meant}")


def with_score(settings: Mapping[str, Any], score: ScoreFunction | None) -> dict[str, Any]:
    if score is None:
        return dict(settings)
    require(callable(score), "score must be a function of heads, relations and tails, or a module")
    require(not isinstance(score, type), "score is a class: give an instance of it")
    require("model_name" not in settings, "give score or model_name, not both")
    custom = CustomScore(score)
    return {**settings, "model_name": custom.model_name, "custom": custom}


def path_of(path: StrPath | None) -> Path | None:
    return None if path is None else as_path(path)


def as_path(path: StrPath) -> Path:
    require(isinstance(path, str | os.PathLike), f"{path!r:.100} is not the path of a folder")
    return Path(path)
