"""The score models. Every module here but `parts` gives one or more, as `MODELS`."""

import pkgutil
from importlib import import_module

from kgtrain.core.score_models.parts import ScoreModel

BY_NAME: dict[str, ScoreModel] = {
    name: model
    for module in pkgutil.iter_modules(__path__)
    if module.name != "parts"
    for model in import_module(f"{__name__}.{module.name}").MODELS
    for name in (*model.aliases, model.name)
}
MODEL_NAMES = tuple(BY_NAME)
PRODUCTS = tuple(name for name, model in BY_NAME.items() if model.is_product)


def are_one(name: object, other: object) -> bool:
    """Whether they name the same model."""
    first, second = (BY_NAME.get(str(each), each) for each in (name, other))
    return first == second
