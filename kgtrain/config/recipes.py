"""From the settings that the user gave to a whole plan."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.custom import CUSTOM
from kgtrain.config.options import ComputeSettings, ModelSettings
from kgtrain.config.settings import Settings
from kgtrain.core.errors import log, require
from kgtrain.core.launcher import is_rank, ranks_on_host
from kgtrain.core.registry import HEADS
from kgtrain.core.score_models import are_one

if TYPE_CHECKING:
    from kgtrain.heads.base import Head

SEARCH_SHARE = 0.35  # the most that trials take of a time limit
WEIGHTS = (0.003, 0.01, 0.033, 0.11)  # about evenly spaced in their logarithms
# A wider model overfits sooner. Its best weight grows as about this power of its width.
_WIDTH_POWER = 1 / 6
_ARRANGEMENT = "num_proc", "sharded", "mix_cpu_gpu"
RECIPES = ("auto", "dglke")
_SHARE_OF_STEPS, _LEAST_STEPS = 1 / 8, 200
_VALIDATIONS = 2
_WORTH_MORE_GPUS = 1.1  # times the speed
LEAST_BATCHES = 8  # of edges for each step that is under way, or most of its rows would be stale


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
        values.setdefault("sharded", shards and has_own_gpu)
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
class Search:
    """Small trials choose the regulariser's weight, which no statistic of a graph foretells."""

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


@dataclass(frozen=True)
class Plan:
    settings: Settings
    search: Search | None = None  # which will revise the settings
    why_no_search: str = ""  # if there was a choice for trials to make


def resolve(recipe: str, given: Mapping[str, Any], facts: RunFacts | None = None) -> Plan:
    """Complete the user's settings by a recipe. The facts never make them invalid."""
    facts = facts or RunFacts()
    require(not (given.get("epochs") and "steps" in given), "give --steps or --epochs, not both")
    facts = replace(facts, is_seeded="seed" in given)
    given = {"seed": secrets.randbelow(2**31), **given}
    # A model that never met the other types cannot rank against them.
    given.setdefault("typed_eval", given.get("typed_negatives", False))
    if recipe == "auto" and given.get("has_edge_importance"):
        given.setdefault("normalize_weights", True)
    if (custom := given.get("custom")) and custom.layout:
        require("hidden_dim" in given, "give hidden_dim, the width of rows that score is built for")
    if given.get("model_name") == CUSTOM:  # which makes no query
        require(not given.setdefault("fused", False), "your own score has no fused kernels")
    first, *others = heads_of(given)
    plan = first.plan(recipe, given | {"objective": [first.name]}, facts)
    for head in others:
        plan = replace(plan, settings=head.beside(plan.settings, given, facts))
    return plan


def fastest(plans: Sequence[Plan], facts: RunFacts) -> Plan:
    """Of plans for 1, 2, ... GPUs, the first that does the last one's work about as fast as any."""
    most, sizes = plans[-1].settings, (facts.entities, facts.relations, facts.train)

    def seconds(plan: Plan) -> float:
        own, workers = plan.settings, plan.settings.compute.num_proc
        fits = own.compute.mix_cpu_gpu or cost.device_bytes(own, *sizes) <= facts.gpu_memory
        is_as_large = cost.entity_bytes(own) >= cost.entity_bytes(most)
        if own is not most and not (fits and is_as_large):
            return math.inf
        rounds = most.train.steps * most.triples / (own.triples * workers)
        return rounds * cost.step_seconds(own, facts) + cost.GPU_START_SECONDS * (workers > 1)

    if len(most.heads) > 1 or not most.model.has_embeddings:  # an encoder has work for them all
        return plans[-1]
    least = min(map(seconds, plans))
    first = next(plan for plan in plans if seconds(plan) <= least * _WORTH_MORE_GPUS)
    if (count := len(first.settings.compute.gpus)) < len(plans):
        log.info(f"The run takes {count} of the {len(plans)} GPUs, since more would not help.")
    return first


def sync_interval(rounds: int) -> int:
    return max(1, min(200, rounds // 10))


def may_overlap(settings: Settings, triples: int) -> bool:
    """Whether the ranks of a sharded run lose nothing by overlapping their rounds."""
    ranks, enough = settings.compute.num_proc, 2 * LEAST_BATCHES * settings.batch.triples
    is_on_cpus = settings.shards.sharded and ranks > 1 and not settings.compute.gpus
    return is_on_cpus and triples >= ranks * enough


def heads_of(given: Mapping[str, Any]) -> list["Head"]:
    names = given.get("objective", ModelSettings.objective)
    require(bool(names), f"--objective must name some of {(*HEADS,)}")
    return [HEADS[name] for name in HEADS if name in names]


def overlay(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags win over a settings file, in whichever way each gives the run's length."""
    lengths = {"steps", "epochs"}
    replaced = lengths if lengths & flags.keys() else set()
    if "ram_limit" in flags:  # a file's buffer was sized for another
        replaced = replaced | {"buffer_rows"}
    file = carried(file, flags)
    return {name: value for name, value in file.items() if name not in replaced} | dict(flags)


def require_unchanged(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in earlier.items():
        require(
            given.get(name, value) == value or are_one(value, given[name]),
            f"the model of --init_from has {name} = {value}, which cannot change: drop --{name}",
        )


def resolve_growth(recipe: str, given: Mapping[str, Any], facts: RunFacts) -> Plan:
    """For a model that starts from an earlier one. It is too brief a run to overfit."""
    values = {"lr_decay": 1.0, "keep_best": False, "patience": 0, **given}
    if not ("steps" in given or given.get("epochs")):
        afresh = resolve(recipe, values, facts).settings.train.steps
        values["steps"] = max(math.ceil(afresh * _SHARE_OF_STEPS), _LEAST_STEPS)
    settings = resolve(recipe, values, facts).settings
    if not (settings.validation.decides or "eval_interval" in given):
        settings = settings.changed(eval_interval=max(1, settings.rounds // _VALIDATIONS))
    return Plan(settings)
