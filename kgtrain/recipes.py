"""Recipes: the values of the settings that the user left alone."""

import secrets
from collections.abc import Mapping
from typing import Any

from kgtrain.scoring.spec import is_distance
from kgtrain.settings import BatchSettings, ComputeSettings, Settings, TrainSettings

RECIPES = ("auto", "dglke")

# (hidden_dim, gamma, lr, regularization_coef). A learning rate means something only beside the
# scale of the rows and the scores, so each model has its own.
_STARTING_POINTS = {
    "TransE": (400, 19.9, 0.25, 1e-9),
    "TransE_l2": (400, 19.9, 0.25, 1e-9),
    "TransE_l1": (400, 16.0, 0.01, 1e-7),
    "DistMult": (400, 143.0, 0.08, 2e-6),
    "ComplEx": (400, 143.0, 0.1, 2e-6),
    "SimplE": (400, 143.0, 0.1, 2e-6),
    "RotatE": (200, 12.0, 0.02, 1e-7),
    "RESCAL": (100, 24.0, 0.1, 2e-6),
    "TransR": (64, 8.0, 0.05, 5e-8),
}
_PASSES = 50
_LEAST_STEPS = 500


def resolve(
    recipe: str, given: Mapping[str, Any], train_triples: int = 0, has_test: bool = True
) -> Settings:
    """Complete the user's settings by a recipe. The graph's facts never make them invalid."""
    chosen = _auto(given, train_triples, has_test) if recipe == "auto" else _dglke(given)
    return Settings.pick({"seed": secrets.randbelow(2**31), **chosen, **given})


def _dglke(given: Mapping[str, Any]) -> dict[str, Any]:
    # DGL-KE's default counts the steps of each process.
    return {"steps": TrainSettings().steps * ComputeSettings.pick(given).num_proc}


def _auto(given: Mapping[str, Any], train_triples: int, has_test: bool) -> dict[str, Any]:
    name = given.get("model_name", "ComplEx")
    hidden_dim, gamma, lr, coefficient = _STARTING_POINTS[name]
    # Rows start within (gamma + 2) / hidden_dim, and a step must keep its size beside them. A
    # product has no other use for gamma. A distance has, so there the rate gives way instead.
    narrowing = hidden_dim / max(1, given.get("hidden_dim", hidden_dim))
    if is_distance(name):
        lr *= narrowing
    else:
        gamma = (gamma + 2) / narrowing - 2
    batch_size = given.get("batch_size", max(1000, given.get("neg_sample_size", 0)))
    sizes = {"batch_size": batch_size, "neg_sample_size": min(200, batch_size)}
    batch = BatchSettings.pick({**sizes, **given})
    steps = given.get("steps", max(_LEAST_STEPS, _PASSES * train_triples // batch.triples))
    steps_each = steps // ComputeSettings.pick(given).num_proc
    return {
        "model_name": name,
        "hidden_dim": hidden_dim,
        "gamma": gamma,
        "double_ent": name == "RotatE",
        "lr": lr,
        "regularization_coef": coefficient,
        "neg_adversarial_sampling": not given.get("pairwise"),
        **sizes,
        "steps": steps,
        "log_interval": max(1, min(1000, steps_each // 5)),
        "eval_interval": max(1, steps_each // 5),
        "force_sync_interval": max(1, min(1000, steps_each // 10)),
        "test": has_test,
    }


# The settings whose default depends on the recipe.
CHOSEN = frozenset(_auto({}, 0, True))
