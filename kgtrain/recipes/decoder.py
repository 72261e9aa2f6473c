"""The automatic recipe for a memory decoder: that of a link head, with narrow rows."""

from collections.abc import Mapping
from typing import Any

from kgtrain.recipes import auto
from kgtrain.recipes.facts import Facts
from kgtrain.settings import Settings

_WIDEST = 256
_MOST_EPOCHS = 12  # a step teaches dozens of answers for each triple, so it soon has them all


def choose(given: Mapping[str, Any], facts: Facts) -> Settings:
    sizes = [size._replace(width=min(size.width, _WIDEST)) for size in auto.SIZES]
    return auto.choose(given, facts, [size for size in sizes if size.epochs <= _MOST_EPOCHS])
