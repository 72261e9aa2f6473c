"""The recipe for a model that starts from an earlier one: its objective, briefly and gently."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from kgtrain.options import BatchSettings, LossSettings, ModelSettings
from kgtrain.recipes.facts import Facts
from kgtrain.recipes.resolve import Plan, resolve
from kgtrain.score_models import are_one
from kgtrain.sections import require
from kgtrain.settings import Settings

_SHARE_OF_STEPS, _LEAST_STEPS = 1 / 8, 200
# Adagrad starts with no history, so its first step moves every float by the whole rate.
_RATE_BY_SCALE = 0.5
_VALIDATIONS = 2


def inherited(
    model: ModelSettings, trained_with: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that an earlier model passes on."""
    for name, value in vars(model).items():
        is_same = name == "objective" or given.get(name, value) == value
        require(
            is_same or are_one(value, given[name]),
            f"the model of --init_from has {name} = {value}, which cannot change: drop --{name}",
        )
    require(not given.get("refit"), "--refit starts again from noise: drop it, or --init_from")
    earlier = Settings.pick({**trained_with, **vars(model)}).flat()
    names = [each.name for section in (LossSettings, BatchSettings) for each in fields(section)]
    names.remove("has_edge_importance")  # which describes the data
    if not (
        earlier["has_edge_importance"]
        and given.get("has_edge_importance")
        and "normalize_weights" in trained_with
    ):
        names.remove("normalize_weights")
    if given.get("loss_genre", earlier["loss_genre"]) != earlier["loss_genre"]:
        return dict(vars(model))  # the rest was chosen to suit the earlier loss
    if "batch_size" in given:
        names.remove("chunk_size")
    return vars(model) | {name: earlier[name] for name in [*names, "optimizer"]}


def resolve_growth(recipe: str, given: Mapping[str, Any], scale: float, facts: Facts) -> Plan:
    """`scale` is the root mean square of the earlier model's entities."""
    # The run is too brief to overfit, so validation decides nothing.
    values = {"lr": float(f"{_RATE_BY_SCALE * scale:.2g}"), "lr_decay": 1.0}
    values |= {"keep_best": False, "patience": 0, **given}
    if not ("steps" in given or given.get("epochs")):
        afresh = resolve(recipe, values, facts).settings.train.steps
        values["steps"] = max(math.ceil(afresh * _SHARE_OF_STEPS), _LEAST_STEPS)
    settings = resolve(recipe, values, facts).settings
    if not (settings.validation.decides or "eval_interval" in given):
        settings = settings.changed(eval_interval=max(1, settings.rounds // _VALIDATIONS))
    return Plan(settings)
