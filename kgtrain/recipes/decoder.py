"""The automatic recipe for a memory decoder: that of a link head, with narrow rows."""

from collections.abc import Mapping
from typing import Any

from kgtrain.recipes import auto
from kgtrain.recipes.facts import Facts
from kgtrain.settings import Settings

_WIDEST = 256


def choose(given: Mapping[str, Any], facts: Facts) -> Settings:
    sizes = [size._replace(width=min(size.width, _WIDEST)) for size in auto.SIZES[:-2]]
    return auto.choose(given, facts, sizes)
