"""The automatic recipe for a memory decoder: that of a link head, with narrow rows."""

from collections.abc import Mapping
from typing import Any

from kgtrain.config.cost import RunFacts
from kgtrain.config.settings import Settings
from kgtrain.heads.link import recipe

_WIDEST = 256
_MOST_EPOCHS = 12  # a step teaches dozens of answers for each triple, so it soon has them all


def choose(given: Mapping[str, Any], facts: RunFacts) -> Settings:
    sizes = [size._replace(width=min(size.width, _WIDEST)) for size in recipe.SIZES]
    return recipe.choose(given, facts, [size for size in sizes if size.epochs <= _MOST_EPOCHS])
