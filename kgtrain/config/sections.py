"""What a group of settings is made of: fields with their help and limits, and checks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, Self, TypeVar, get_type_hints

from kgtrain.core.errors import require

_FLOAT32_MAX = 3.4e38
_INT64_MAX = 2**63 - 1
T = TypeVar("T")
Numbers = tuple[int, ...]  # a setting with several values, to each of which its limits apply
Strings = tuple[str, ...]
ITEMS: dict[Any, type] = {Numbers: int, Strings: str}


def option(default: T, help: str, *short: str, **limits: Any) -> T:
    """Limits: `least` and `most` (inclusive), `above`, `choices`, and those `unlisted`."""
    return field(default=default, metadata={"help": help, "short": short, **limits})


def picked(kind: type[T], values: Mapping[str, Any], **more: Any) -> T:
    """A dataclass, from those of the values that are its fields."""
    own: Any = kind
    return kind(**{f.name: values[f.name] for f in fields(own) if f.name in values} | more)


def check(setting: "Field[Any]", value: Any, flag: str) -> None:
    """Refuse a value that the setting cannot take, calling the setting `flag`."""
    if setting.type in ITEMS:
        require(type(value) in (list, tuple), f"{flag} cannot be {value!r}")
        for each in value:
            _check_one(ITEMS[setting.type], setting.metadata, each, flag)
    else:
        _check_one(setting.type, setting.metadata, value, flag)


def _check_one(kind: Any, limits: Mapping[str, Any], value: Any, flag: str) -> None:
    allowed = (int, float) if kind is float else (kind,)
    if "choices" in limits:
        choices, unlisted = (*limits["choices"],), limits.get("unlisted", ())
        fault = f"{flag} must be one of {choices}, not {value!r}"
        return require(value in (*choices, *unlisted), fault)
    require(type(value) in allowed, f"{flag} cannot be {value!r}")
    if kind in (int, float):
        largest = _FLOAT32_MAX if kind is float else _INT64_MAX
        least, most = limits.get("least", -largest), limits.get("most", largest)
        require(value == value, f"{flag} must be a number, not {value}")
        require(value >= least, f"{flag} must be at least {least}, not {value}")
        require(value <= most, f"{flag} must be at most {most}, not {value}")
        above = limits.get("above", -math.inf)
        require(value > above, f"{flag} must be above {above}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Section:
    def __post_init__(self) -> None:
        for setting in self.options():
            check(setting, getattr(self, setting.name), f"--{setting.name}")
            if setting.type in ITEMS:
                object.__setattr__(self, setting.name, tuple(getattr(self, setting.name)))
        self._check_together()

    @classmethod
    @cache
    def options(cls) -> list["Field[Any]"]:
        """The fields that have a flag, and a key in files."""
        for each in (found := [each for each in fields(cls) if each.metadata]):
            if isinstance(each.type, str):  # under `from __future__ import annotations`
                each.type = get_type_hints(cls)[each.name]
        return found

    def stored(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in self.options()}

    def _check_together(self) -> None:
        pass

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        """(setting, whether it has no effect beside the others, why)."""
        return iter(())

    def unused_flags(self, given: Mapping[str, Any]) -> list[str]:
        """A line for each setting in `given` that can have no effect."""
        unused = ((name, why) for name, is_unused, why in self._unused() if is_unused)
        return [f"--{name} has no effect {why}" for name, why in unused if name in given]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build the section from those of `values` that belong to it."""
        return picked(cls, values)
