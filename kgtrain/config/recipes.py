"""From the settings that the user gave to a whole plan."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from kgtrain.config.cost import RunFacts
from kgtrain.config.custom import CUSTOM
from kgtrain.config.options import (
    LINK,
    MEMORY,
    RETRIEVAL,
    BatchSettings,
    ComputeSettings,
    LossSettings,
    ModelSettings,
    TrainSettings,
)
from kgtrain.config.settings import Settings
from kgtrain.core.errors import log, require
from kgtrain.core.launcher import is_rank, ranks_on_host
from kgtrain.core.score_models import are_one
from kgtrain.heads.link import recipe as auto
from kgtrain.heads.link.recipe import Search, plan_search
from kgtrain.heads.memory import recipe as decoder
from kgtrain.heads.text.recipe import alone, beside

_ARRANGEMENT = "num_proc", "sharded", "mix_cpu_gpu"
RECIPES = ("auto", "dglke")
_SHARE_OF_STEPS, _LEAST_STEPS = 1 / 8, 200
# Adagrad starts with no history, so its first step moves every float by the whole rate.
_RATE_BY_SCALE = 0.5
_VALIDATIONS = 2


def workers_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with as many workers on each of its GPUs, and one at the least."""
    compute = ComputeSettings.pick(given)
    if not (count := len(compute.gpus)):
        return dict(given)
    if "num_proc" in given and compute.num_proc < count:
        log.warning(f"--num_proc is raised to {count}, one worker for each GPU")
    workers = max(compute.num_proc, count)
    require(workers % count == 0, f"--num_proc ({workers}) must be a multiple of the {count} GPUs")
    return {**given, "num_proc": workers}


def arranged(given: Mapping[str, Any], shards: bool, launched: int = 0) -> dict[str, Any]:
    """`given`, completed. `shards`: whether several GPUs take a shard each, unless it says how.

    `launched` is for a job that is yet to be started, with so many ranks on each host.
    """
    compute = ComputeSettings.pick(given)
    if not (gpus := compute.gpus):
        return dict(given)
    if is_launched := bool(launched or is_rank()):  # and each host has these GPUs
        values, on_host = {**given, "sharded": True}, launched or ranks_on_host()
    else:
        values = workers_for(given)
        on_host = values["num_proc"]
    has_own_gpu = on_host <= len(gpus) == len(set(gpus))
    if on_host > 1 and not compute.mix_cpu_gpu:
        is_joint = len({*given.get("objective", ())}) > 1
        values.setdefault("sharded", shards and has_own_gpu and not is_joint)
        if not values["sharded"]:
            require("mix_cpu_gpu" not in given, "these workers share tables: drop --no_mix_cpu_gpu")
            values["mix_cpu_gpu"] = True
    if values.get("sharded") and (on_host > 1 or is_launched):
        require(
            not compute.mix_cpu_gpu, "--mix_cpu_gpu is for one host's tables, and cannot be sharded"
        )
        require(
            has_own_gpu,
            f"each of a host's {on_host} ranks needs a GPU of its own: name as many in --gpu",
        )
    return values


def carried(saved: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, without those parts of its arrangement that typed flags unsettle."""
    if "gpu" not in saved or not typed.keys() & {"gpu", *_ARRANGEMENT}:
        return dict(saved)
    before = ComputeSettings.pick(saved)
    if not (gpus := ComputeSettings.pick({**saved, **typed}).gpus):
        return dict(saved)
    stays = {
        "num_proc": gpus == before.gpus,
        "sharded": False,
        "mix_cpu_gpu": before.mix_cpu_gpu and not typed.get("sharded"),  # the tables may not fit
    }
    return {name: value for name, value in saved.items() if stays.get(name, True)}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    search: Search | None = None  # trials, which will revise the settings
    why_no_search: str = ""  # if there was a choice for trials to make


def resolve(recipe: str, given: Mapping[str, Any], facts: RunFacts | None = None) -> Plan:
    """Complete the user's settings by a recipe. The facts never make them invalid."""
    facts = facts or RunFacts()
    require(not (given.get("epochs") and "steps" in given), "give --steps or --epochs, not both")
    given = {"seed": secrets.randbelow(2**31), **given}
    # A model that never met the other types cannot rank against them.
    given.setdefault("typed_eval", given.get("typed_negatives", False))
    if recipe == "auto" and given.get("has_edge_importance"):
        given.setdefault("normalize_weights", True)
    if given.get("model_name") == CUSTOM:
        require(not given.setdefault("fused", False), "your own score has no fused kernels")
    if distils := MEMORY in given.get("objective", ()):
        require(recipe == "auto", "--recipe dglke has no memory decoder: drop it")
    elif RETRIEVAL in given.get("objective", ()):
        require(recipe == "auto", "--recipe dglke has no retrieval head: drop it")
        if LINK not in given["objective"]:
            return Plan(alone(given, facts))
        plan = resolve(recipe, given | {"objective": [LINK]}, facts)
        return replace(plan, settings=beside(plan.settings, given, facts))
    if recipe == "dglke":  # whose default counts the steps of each process
        steps = TrainSettings().steps * ComputeSettings.pick(given).num_proc
        return Plan(Settings.pick({"steps": steps, **given}).in_steps(facts.train))
    settings = (decoder if distils else auto).choose(given, facts)
    return Plan(settings, *plan_search(settings, given, facts))


def overlay(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags win over a settings file, in whichever way each gives the run's length."""
    lengths = {"steps", "epochs"}
    replaced = lengths if lengths & flags.keys() else set()
    file = carried(file, flags)
    return {name: value for name, value in file.items() if name not in replaced} | dict(flags)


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


def resolve_growth(recipe: str, given: Mapping[str, Any], scale: float, facts: RunFacts) -> Plan:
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
