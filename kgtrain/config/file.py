"""Settings in a TOML file, under the names of their flags."""

import json
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

from kgtrain.config import reading
from kgtrain.config.sections import ITEMS, Numbers, Strings, check
from kgtrain.config.settings import Settings, all_sections
from kgtrain.core.errors import KgtrainError, nearest, require

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Numbers: "a list of whole numbers",
    Strings: "a list of names in quotes",
}
_FLAGS_ONLY = "data", "output", "overwrite", "recipe", "config", "resume", "init_from", "mappings"
T = TypeVar("T")
_MOST_BYTES = 50_000_000  # a list of candidates may be long


def to_toml(settings: Settings) -> str:
    import tomlkit

    return tomlkit.dumps(settings.flat())


def read_settings(path: Path) -> dict[str, Any]:
    return read_toml(path, _checked)


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        check_setting(key, value)
    if values.get("epochs") and "steps" in values:
        raise KgtrainError("steps and epochs both give the length: remove one")
    return values


def read_toml(path: Path, checked: Callable[[dict[str, Any]], T]) -> T:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise KgtrainError(f"a settings file has at most {_MOST_BYTES:,} bytes")
        return checked(tomllib.loads(content.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise KgtrainError(f"{path} is not UTF-8 text: save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise KgtrainError(f"{path} is not TOML, with lines like `lr = 0.1`: {error}") from None
    except KgtrainError as error:
        raise KgtrainError(f"{path}: {error}") from None


def check_keywords(values: Mapping[str, Any], others: Iterable[str]) -> None:
    found = [_setting(name, others) for name in values]
    for setting, (name, value) in zip(found, values.items(), strict=True):
        check(setting, value, f"--{name}")


def _setting(name: str, others: Iterable[str] = ()) -> "Field[Any]":
    """A mistaken name may have been meant for one of the `others`."""
    known = {each.name: each for section in all_sections() for each in section.options()}
    if name in known:
        return known[name]
    require(not name.startswith("no_"), f"there is no {name}: give {name[3:]} as false")
    spellings = {flag.lstrip("-"): own for own in known for flag in known[own].metadata["short"]}
    spellings |= {other: other for other in [*known, *others]}
    meant = spellings[nearest(name, spellings) or name]
    raise KgtrainError(f"there is no setting {name!r}; the nearest is {meant}")


def check_setting(key: str, value: Any) -> Any:
    """As a file gives it. Returns the setting's type."""
    if key in (*_FLAGS_ONLY, *reading.TEXTS, *reading.NAMES):
        raise KgtrainError(f"{key} belongs on the command line")
    if isinstance(value, dict):
        raise KgtrainError(f"settings are not grouped: drop the heading [{key}]")
    setting = _setting(key)
    kind: Any = setting.type
    if (choices := setting.metadata.get("choices")) and kind not in ITEMS:
        if value not in (*choices, *setting.metadata.get("unlisted", ())):
            meant = nearest(str(value), choices)
            raise KgtrainError(f'{key} cannot be {value!r}; the nearest choice is "{meant}"')
    elif type(value) not in ([list] if kind in ITEMS else [kind, int if kind is float else kind]):
        recast = _recast(value, kind)
        hint = f"write it like {key} = {json.dumps(recast)}"
        if recast is None:
            hint = f"its meaning: {setting.metadata['help']}"
        raise KgtrainError(f"{key} must be {_KINDS[kind]}, not {value!r}; {hint}")
    check(setting, value, key)
    return kind


def _recast(value: Any, kind: type) -> Any:
    """The valid value that is nearest to one of the wrong type, or None."""
    if kind is bool:
        return str(value).lower() in ("true", "yes", "on", "1")
    if kind is Strings:
        return [str(value)]
    try:
        if kind is Numbers:
            return [int(word) for word in str(value).replace(",", " ").split()]
        return kind(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
