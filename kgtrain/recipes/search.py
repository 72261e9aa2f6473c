"""The weight of the penalty, which no statistic of a graph foretells, chosen by small trials."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgtrain.recipes import auto, cost
from kgtrain.recipes.facts import LEAST_VALID, Facts
from kgtrain.settings import Settings

SEARCH_SHARE = 0.35  # the most that trials take of a time limit
WEIGHTS = (0.003, 0.01, 0.033, 0.11)  # about evenly spaced in their logarithms

# (width, steps), from the best on. Narrow rows mislead less than a short training does.
_LADDER = (128, 1500), (64, 1500), (32, 1500), (32, 750), (32, 375)
_NEGATIVES, _EPOCHS = 125, (1.5, 20.0)
_LEAST_STEPS = 100  # of a run that has trials
_VALID_SIZE = 2000
_SHORT_RUN = 30  # seconds: trials are worth this much however short the run is
_SMALL_BYTES = 2**30  # trials may hold this much, however small the tables of the run are
# A wider model overfits sooner. Its best weight grows as about this power of its width.
_WIDTH_POWER = 1 / 6
# A trial has sizes of its own. It takes the user's other settings, which say what is trained.
_SIZES = (
    "hidden_dim", "batch_size", "chunk_size", "neg_sample_size", "neg_deg_sample",
    "steps", "epochs", "eval_interval", "log_interval", "valid_size",
)  # fmt: skip


@dataclass(frozen=True)
class Search:
    trial: Settings
    widening: float  # from a trial's rows to the run's

    def choose(self, scores: Sequence[float]) -> dict[str, float]:
        """From the validation MRR at each of WEIGHTS, which is 0 for a trial that did not run."""
        if not all(scores):  # the best may be among the missing
            return {}
        best = max(range(len(scores)), key=scores.__getitem__)
        weight = WEIGHTS[best]
        if 0 < best < len(scores) - 1:  # the top of the parabola through it and its neighbours
            below, at, above = scores[best - 1 : best + 2]
            offset = (above - below) / (2 * at - below - above) / 2
            weight *= math.sqrt(WEIGHTS[best + 1] / WEIGHTS[best - 1]) ** offset
        weight = min(max(weight * self.widening**_WIDTH_POWER, WEIGHTS[0]), WEIGHTS[-1])
        return {"regularization_coef": float(f"{weight:.2g}")}


def plan_search(
    settings: Settings, given: Mapping[str, Any], facts: Facts
) -> tuple[Search | None, str]:
    """The largest trials that pay. Where a weight is left open without any, the text says why."""
    if "regularization_coef" in given or settings.loss.regularizer == "Lp":
        return None, ""
    if not (settings.validation.valid and facts.valid >= LEAST_VALID):
        return None, "there is no validation to judge them by"
    epochs = settings.train.steps / settings.epoch_steps(facts.train)
    if epochs < _EPOCHS[0] or settings.train.steps < _LEAST_STEPS:
        return None, "the run is too short to overfit"
    trials = [_trial(settings, given, facts, epochs, *size) for size in _LADDER]
    workers = min(settings.compute.num_proc, len(WEIGHTS))
    _, held = cost.table_bytes(trials[0], facts.entities, facts.relations)
    _, own = cost.table_bytes(settings, facts.entities, facts.relations)
    is_small = workers * held <= max(own, _SMALL_BYTES)
    if not is_small or workers * (held + cost.PROCESS_BYTES) > facts.memory * auto.SHARE_OF_MEMORY:
        return None, "they would take too much memory"
    worth = max(cost.run_seconds(settings, facts), _SHORT_RUN)
    share = (settings.train.time_limit or math.inf) * SEARCH_SHARE
    allowed = min(worth, (share - cost.START_SECONDS * (workers > 1)) / 2)
    for trial in trials:
        if math.ceil(len(WEIGHTS) / workers) * cost.run_seconds(trial, facts) <= allowed:
            return Search(trial, settings.model.entity_dim / trial.model.entity_dim), ""
    cause = "much of --time_limit" if allowed < worth else "long beside the run"
    return None, f"they would take too {cause}"


def _trial(
    settings: Settings,
    given: Mapping[str, Any],
    facts: Facts,
    epochs: float,
    width: int,
    steps: int,
) -> Settings:
    """It is no longer than the run's `epochs`: a longer training wants a greater weight."""
    kept = {name: value for name, value in given.items() if name not in _SIZES}
    size = auto.Size(min(width, settings.model.hidden_dim), _NEGATIVES, epochs=0)
    trial = auto.at_size(size, kept | {"num_proc": 1, "hidden_dim": size.width}, facts)
    fewest, most = (trial.epoch_steps(facts.train) * min(each, epochs) for each in _EPOCHS)
    steps = math.ceil(max(min(steps, most), fewest))
    once = {"steps": steps, "eval_interval": steps, "valid_size": _VALID_SIZE, "keep_best": True}
    return trial.changed(**once, test=False, refit=False, time_limit=0.0, diagnostics=False)
