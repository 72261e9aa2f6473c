"""From what the user gave to a whole plan."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kgtrain.options import LINK, MEMORY, RETRIEVAL, ComputeSettings, TrainSettings
from kgtrain.own_score import CUSTOM
from kgtrain.recipes import auto, decoder, retrieval
from kgtrain.recipes.devices import carried
from kgtrain.recipes.facts import Facts
from kgtrain.recipes.search import Search, plan_search
from kgtrain.sections import require
from kgtrain.settings import Settings

RECIPES = ("auto", "dglke")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    search: Search | None = None  # trials, which will revise the settings
    why_no_search: str = ""  # if there was a choice for trials to make


def resolve(recipe: str, given: Mapping[str, Any], facts: Facts | None = None) -> Plan:
    """Complete the user's settings by a recipe. The facts never make them invalid."""
    facts = facts or Facts()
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
            return Plan(retrieval.alone(given, facts))
        plan = resolve(recipe, given | {"objective": [LINK]}, facts)
        return replace(plan, settings=retrieval.beside(plan.settings, given, facts))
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
