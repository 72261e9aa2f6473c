"""A run of `kgtrain train`: its data, its settings, and what the user is told of them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgtrain.config import cost
from kgtrain.config.compatibility import against_local, unused_flags
from kgtrain.config.cost import LEAST_VALID, RunFacts
from kgtrain.config.options import ComputeSettings
from kgtrain.config.reading import Weights
from kgtrain.config.recipes import Plan, arranged, fastest, resolve, resolve_growth
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import log, require, warn
from kgtrain.core.machine import allowed_cores
from kgtrain.core.registry import HEADS
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import cut_validation, first_occurrences, with_held_out
from kgtrain.data.known import linked_share
from kgtrain.data.loading import load_data
from kgtrain.data.partition_folder import partition_method
from kgtrain.heads.base import Sources, Values
from kgtrain.inference.ranking import check_gpus
from kgtrain.inference.scope import Scope
from kgtrain.kernels.cpu.precision import nominal_flops, precision_of
from kgtrain.training.checkpoints import RunState
from kgtrain.training.preflight import memory_for
from kgtrain.training.progress import as_flags
from kgtrain.training.request import LaunchedJob, Request
from kgtrain.training.reranking import is_reranked
from kgtrain.training.resume import resumed
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.warm_start import WarmStart


def plan(
    folder: RunFolder | None, request: Request, typed: Values, job: LaunchedJob | None
) -> tuple[Graph, RunState]:
    """The graph and the settings: those of the folder's checkpoint, or else new ones."""
    if request.choose_gpus and (cause := _against_choosing(typed, job)):
        log.warning(f"--choose_gpus has no effect {cause}")
        request = replace(request, choose_gpus=False)
    if folder and (job.resumes if job else request.resume and folder.has_checkpoint):
        if job and not job.has_data:  # it was another host's, and the checkpoint has a copy
            request = replace(request, data=None)
        graph, state = resumed(folder, request, typed, job.settings(request.flags) if job else {})
    else:
        if folder and request.resume:
            folder.require_startable(request.data is not None)
        graph, state = _planned(folder, request, typed, job)
    launchers = {"launchers": job.launchers} if job else {}
    return graph, replace(state, origin=state.origin | launchers)


def _against_choosing(typed: Values, job: LaunchedJob | None) -> str:
    causes = {
        "without --gpu": not ComputeSettings.pick(typed).gpus,
        "under a launcher, whose ranks each take a GPU": job,
        "where a flag or --config sets the number of workers": "num_proc" in typed,
    }
    return next((cause for cause, holds in causes.items() if holds), "")


def _planned(
    folder: RunFolder | None, request: Request, typed: Values, job: LaunchedJob | None
) -> tuple[Graph, RunState]:
    """Read the data of a new run, and choose its settings."""
    recipe, flags = request.recipe or "auto", request.flags
    base = WarmStart(request.init_from, typed, request.mappings) if request.init_from else None
    require(bool(base or not typed.get("freeze_known")), "--freeze_known needs --init_from")
    values = (base.inherited(typed) if base else {}) | dict(typed)
    origin = request.origin() | {"recipe": recipe}
    if origin["data"] and partition_method(Path(origin["data"])) == "relation":
        values.setdefault("rel_part", True)
    wanted = values | (launched := job.settings(flags) if job else {})
    values = arranged(wanted, shards=True)
    if base and request.config and typed.keys() & {"steps", "epochs", "lr"}:
        log.info("The given length and rate replace the gentler ones that growth would choose.")
    draft = resolve(recipe, values).settings  # checks them before the data is read
    draft.model.require_function()
    draft.model.check_function(base.model.sample_scores if base else (), request.init_from)
    if scores := draft.model.sample_scores():
        origin["sample_scores"] = scores
    if recipe != "auto" and not draft.model.has_embeddings:
        log.warning("--recipe has no effect without --objective link")
    gpu_memory = check_gpus(draft.compute)
    if folder:
        folder.check_free()
    for head in HEADS.values():
        head.check_sources(head in draft.heads, request.sources.keys() & head.sources)

    weights = Weights.READ if draft.loss.has_edge_importance else Weights.REFUSED
    graph = load_data(request.data, request.reading, weights)
    log.info(
        f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; triples: "
        + ", ".join(f"{len(triples):,} {split}" for split, triples in graph.splits.items())
    )
    earlier = base.model if base else None
    sources = Sources(request.data, request.reading.encoding, request.sources, earlier)
    for head in draft.heads:
        graph = head.in_own_ids(graph, sources)
    graph = base.extended(graph, draft.train.freeze_known, request.path) if base else graph
    origin |= {"fingerprints": graph.fingerprints(), "knows_ancestors": True}
    inputs: dict[str, SharedArray] = {}
    for head in draft.heads:
        graph, own = head.prepare(graph, draft, sources)
        inputs |= own
    # A cut would take triples that the earlier model or the targets have, or the new facts.
    may_cut = not (base or any(head.targets for head in draft.heads))
    validates = draft.validation.valid and (may_cut or len(graph.splits.get("valid", ())) > 0)
    scope = Scope.of(graph, draft.eval, None)
    if validates and not len(graph.splits.get("valid", ())):
        graph = with_validation(graph, scope)
    graph = replace(with_held_out(graph), texts={}, false_triples={})  # which have served
    facts = facts_of(graph, draft, typed.get("valid_size", 0), job)
    facts = replace(facts, inputs=inputs, gpu_memory=gpu_memory)

    def plan_for(given: Values) -> Plan:
        memory = min(facts.memory, _device_memory(ComputeSettings.pick(given), gpu_memory))
        own = replace(facts, memory=int(memory))
        return (resolve_growth if base else resolve)(recipe, given, own)

    plan = plan_for(values)
    if request.choose_gpus:
        gpus = draft.compute.gpus
        fewer = (arranged(wanted | {"gpu": gpus[:n]}, shards=True) for n in range(1, len(gpus)))
        plan = fastest([*map(plan_for, fewer), plan], facts)
    if validates and facts.valid < LEAST_VALID:
        _say_too_few(facts.valid, "valid" in graph.splits, plan.settings.validation.valid, scope)
    _explain(plan, {**typed, **launched}, len(graph.splits["train"]))
    # A run's own file lists every setting, and only those that were changed are the user's.
    warn(unused_flags(plan.settings, _changed(typed) | dict(flags)))
    if graph.parts is not None and not plan.settings.shards.sharded:
        log.warning("the partition has no effect without --sharded, or torchrun")
    if "local_negatives" in _changed(typed) | dict(flags):
        _say_if_not_local(plan.settings, graph)
    if not len(graph.splits.get("test", ())):
        log.info("There is no test split. To make one, run `kgtrain split` first.")
    for split, triples in graph.held_out.items():
        if len(graph.splits[split]) > 0 == len(triples):
            log.warning(f"every {split} triple is trained on, so none is ranked")
    return graph, RunState(plan, origin, base.growth if base else None, inputs=inputs)


def facts_of(
    graph: Graph, draft: Settings, valid_size: int, job: LaunchedJob | None = None
) -> RunFacts:
    asked = Scope.of(graph, draft.eval, None).within(graph.to_rank("valid"))
    valid = draft.eval.ranked(len(asked), valid_size)
    sizes = len(graph.entities), len(graph.relations), len(graph.splits["train"]), valid
    machine = allowed_cores(), _host_memory(draft, job), nominal_flops(precision_of(draft))
    linked = linked_share(graph.to_rank("valid"), graph.splits["train"])
    return RunFacts(*sizes, len(graph.to_rank("test")) > 0, *machine, linked=linked)


def _say_if_not_local(settings: Settings, graph: Graph) -> None:
    """For the causes that lie in the data."""
    if against_local(settings) or not settings.shards.local_negatives:
        return
    if graph.parts is not None:
        log.warning("--local_negatives has no effect on a partition by METIS")
    elif not settings.local_share(len(graph.entities)):
        log.warning("--local_negatives has no effect where a rank has so few entities")


def with_validation(graph: Graph, scope: Scope) -> Graph:
    among = None if scope.is_whole else scope.positions(graph.splits["train"])
    graph = cut_validation(graph, LEAST_VALID, among)
    if count := len(first_occurrences(graph, graph.to_rank("valid"))):
        log.info(f"{count:,} triples are held out for validation.")
    return graph


def _say_too_few(count: int, has_split: bool, is_ranked: bool, scope: Scope) -> None:
    cause = f"there are {count} to rank" if has_split else "the data cannot spare so many"
    cause += " within --eval_relations and --eval_candidates" * (not scope.is_whole)
    text = f"too few triples to validate on: that takes {LEAST_VALID}, and {cause}"
    require(count > 0 or not is_ranked, f"{text}; leave --valid out")
    outcome = "no setting is tuned, and the last model is kept"
    log.warning(f"{text}, so {'the scores will be mostly noise' if is_ranked else outcome}")


def _device_memory(compute: ComputeSettings, memory: int) -> float:
    """What GPUs of so much `memory` have for the tables, if they are to hold them."""
    if not compute.gpus or compute.mix_cpu_gpu:
        return math.inf
    return max(memory - cost.DEVICE_BYTES, 0) * compute.num_proc


def _host_memory(settings: Settings, job: LaunchedJob | None) -> int:
    """What this host, or all of a launcher's ranks, have for the tables."""
    if not job:
        return memory_for(settings)
    return job.ranks.group.size * max(job.ranks.memory - cost.PROCESS_BYTES, 0)


def _changed(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = Settings.pick({}).flat()
    plain = {name: tuple(own) if type(own) is list else own for name, own in values.items()}
    return {name: value for name, value in values.items() if plain[name] != defaults.get(name)}


def _explain(plan: Plan, typed: Mapping[str, Any], triples: int) -> None:
    settings, model = plan.settings, plan.settings.model
    dimension = f" of dimension {model.hidden_dim:,}" * model.has_embeddings
    epochs = settings.train.steps / settings.epoch_steps(triples)
    length = f"{epochs:,.0f} epochs" if epochs >= 2 else f"{settings.train.steps:,} steps"
    workers = f"{settings.compute.num_proc} worker{'s' * (settings.compute.num_proc > 1)}"
    reranker = ", then a reranker" * is_reranked(settings)
    log.info(f"Plan: {model.title}{dimension}, {length} on {workers}{reranker}.")
    searched = ["regularization_coef"] if plan.search else []
    values = plan.settings.flat()
    shown = {*_changed(values), *(name for head in plan.settings.heads for name in head.shown)}
    chosen = [(name, value) for name, value in values.items() if name in shown]
    if rest := {name: value for name, value in chosen if name not in (*typed, *searched)}:
        log.debug(f"The recipe chose {as_flags(rest)}")
    if searched:
        log.debug("Small trials will choose --regularization_coef.")
    elif plan.why_no_search:
        log.debug(
            f"--regularization_coef is {values['regularization_coef']:g} by rule. No trials choose "
            f"it, since {plan.why_no_search}."
        )
