"""What is checked before a run starts."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from kgtrain.config import cluster, cost
from kgtrain.config.compatibility import against_disk
from kgtrain.config.cost import RunFacts
from kgtrain.config.settings import Settings
from kgtrain.core.errors import log, require, warn
from kgtrain.core.machine import (
    available_bytes,
    limit_memory,
    release_unused,
    require_memory,
    shared_bytes,
)
from kgtrain.core.registry import HEADS
from kgtrain.core.system import require_unix
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import held_out_notes
from kgtrain.distributed.group import Group
from kgtrain.inference.model import mixture_shapes
from kgtrain.inference.ranking import check_gpus, warn_if_oversubscribed, warn_if_unsampled
from kgtrain.inference.scope import Scope
from kgtrain.training.checkpoints import RunState
from kgtrain.training.state import array_shapes

_FEW_ENTITIES = 2000  # a step reads so many in any case


class Ranks(NamedTuple):
    group: Group
    memory: int  # bytes for each


def memory_for(settings: Settings) -> int:
    """What a run on one host has, now that its data is read. Its limit holds from here on."""
    limit_memory(settings.memory.limit)
    release_unused()
    return available_bytes()


def within_memory(
    settings: Settings, graph: Graph, given: Container[str], is_kept: bool
) -> Settings:
    """For settings that no recipe has fitted to this machine. A buffer that fits `is_kept`."""
    sizes = len(graph.entities), len(graph.relations), sum(graph.counts.values())
    memory, (shared, each) = memory_for(settings), cost.host_bytes(settings, *sizes)
    if "buffer_rows" in given or (is_kept and shared + each * settings.compute.num_proc <= memory):
        return settings
    train = len(graph.splits["train"])
    return cost.within_memory(
        settings, RunFacts(*sizes[:2], train, sizes[2] - train, memory=memory)
    )


def check_run(graph: Graph, state: RunState, ranks: Ranks | None) -> int:
    """Refuse a run that could not end well. Returns the number of its workers."""
    settings, triples = state.plan.settings, len(graph.splits["train"])
    workers = ranks.group.size if ranks else min(triples, settings.compute.num_proc)
    if workers < settings.compute.num_proc and not ranks:
        log.warning(f"--num_proc is lowered to {triples}, one worker for each training triple")
    settings.model.require_function()
    settings.model.check_function()
    _check_heads(graph, state)
    Domains.for_run(graph, settings)
    _check_splits(graph, settings)
    _check_memory(graph, state, workers, ranks.memory if ranks else 0)
    _check_devices(graph, settings, workers)  # which loads PyTorch, and so comes second
    if not ranks:  # a launcher may hold each rank to its own core
        warn_if_oversubscribed(replace(settings.compute, num_proc=workers))
    return workers


def disk_bytes(graph: Graph, state: RunState) -> int:
    """At the peak, when a checkpoint and a best model are there twice: the last, and the next."""
    settings, arrays = state.plan.settings, 2 * _array_bytes(graph, state)
    model, tables = cost.table_bytes(settings, len(graph.entities), len(graph.relations))
    best = model * (settings.validation.valid and settings.validation.keep_best)
    data = sum(part.nbytes for part in [graph.entities, graph.relations, *graph.splits.values()])
    if settings.is_on_disk:  # and the edges twice: as they came, and in an epoch's order
        arrays += tables + 2 * cost.edge_bytes(settings) * sum(graph.counts.values())
    if settings.shards.sharded:  # the ids of the rows, in each of three snapshots
        data += 12 * len(graph.entities) * settings.saving.checkpoints
    return arrays + (2 * (data + tables + best) if settings.saving.checkpoints else data + model)


def _array_bytes(graph: Graph, state: RunState) -> int:
    """What a run holds for its heads beside their tables."""
    sizes = len(graph.entities), len(graph.relations)
    both = array_shapes(state.plan.settings, *sizes, state.inputs)
    return state.input_bytes + 4 * sum(math.prod(shape) for own in both for shape in own.values())


def _check_heads(graph: Graph, state: RunState) -> None:
    """Parameters go by name, so one head's would silently replace another's."""
    settings, sizes = state.plan.settings, (len(graph.entities), len(graph.relations))
    taken = [*mixture_shapes(settings.model, sizes[0])]
    for head in settings.heads:
        require(HEADS.get(head.name) is head, f"register the {head.name} head under that name")
        arrays, said = head.arrays(settings, *sizes, state.inputs), f"the {head.name} head"
        for name, shape in arrays.items():
            require(len(shape) == 2, f"{said}'s array {name} must be a matrix, not {shape}")
        for name in (own := [*head.tables(settings, *sizes), *arrays]):
            require(name not in taken, f"{said} names a parameter {name}, and that name is taken")
            taken.append(name)
        for name in head.stored:
            require(name in own, f"{said} stores {name}, which is none of its tables or arrays")


def _check_splits(graph: Graph, settings: Settings) -> None:
    scope = Scope.of(graph, settings.eval, None, says=True)
    for split, wanted in {"valid": settings.validation.valid, "test": settings.train.test}.items():
        if wanted:
            graph.split(split, f"--{split}")
            require(
                len(triples := graph.to_rank(split)) > 0,
                f"every {split} triple is trained on, so none can be ranked: add --no_{split}, or "
                "hold some out with `kgtrain split`",
            )
            scope.require_some(triples, split)
            warn([*held_out_notes(graph, split, settings.model.is_inductive)])
    for flag in ("neg_sample_size_eval", "neg_sample_size_valid"):
        warn_if_unsampled(flag, settings.flat()[flag], len(graph.entities))


def _check_devices(graph: Graph, settings: Settings, workers: int) -> None:
    from kgtrain.kernels.cuda.devices import say_where

    say_where(compute := settings.compute)
    memory = check_gpus(compute)
    if settings.has_tables_on_gpus:
        sizes = len(graph.entities), len(graph.relations), len(graph.splits["train"])
        needed = cost.device_bytes(settings.changed(num_proc=workers), *sizes)
        remedy = "add --mix_cpu_gpu, name more GPUs in --gpu, or lower --hidden_dim"
        require_memory(needed, "the tables and buffers on a GPU", remedy, memory)


def _check_memory(graph: Graph, state: RunState, workers: int, rank_memory: int) -> None:
    settings, sizes = state.plan.settings, (len(graph.entities), len(graph.relations))
    for head in settings.heads:
        each, remedy = head.step_bytes(settings.changed(num_proc=workers), sizes[0], state.inputs)
        if each:
            needed = _array_bytes(graph, state) + each * (1 if rank_memory else workers)
            require_memory(needed, f"the {head.name} head's tables and steps", remedy, rank_memory)
    if not cost.table_specs(settings, *sizes):
        return
    if settings.shards.sharded and workers > 1:
        if settings.negatives(len(graph.entities)) >= len(graph.entities) > _FEW_ENTITIES:
            log.warning("every entity is a negative, so every rank pulls them all at every step")
        has_parts = graph.parts is not None
        parts = cluster.rank_bytes(settings, *sizes, graph.counts, state.input_bytes, has_parts)
        remedy = "add hosts, or lower --hidden_dim or the ranks on a host"
        available = rank_memory or available_bytes(workers)
        require_memory(sum(parts.values()), "the rows, edges and work of a rank", remedy, available)
        return
    shared, each = cost.host_bytes(settings, *sizes, sum(graph.counts.values()))
    what = "the tables, triples and workers"
    remedy = "lower --num_proc, --batch_size, --neg_sample_size or --hidden_dim"
    if settings.is_on_disk:
        least = _check_buffer(settings, sizes[0], len(graph.splits["train"]))
        what = "the buffer and the workers"
        remedy = "lower --buffer_rows" if settings.memory.buffer_rows > least else remedy
    elif shared > max(available_bytes(), workers * each):
        cause = against_disk(settings) or "--buffer_rows 0, or a step that takes most entities,"
        remedy = f"lower --hidden_dim, since {cause} keeps the entity table off the disk"
    require_memory(shared + workers * each, what, remedy, shared_bytes())
    # Under `ulimit -v`, every process maps all the tables, but only its own buffers.
    require_memory(shared + each - cost.PROCESS_BYTES, what, remedy)


def _check_buffer(settings: Settings, entities: int, edges: int) -> int:
    """Returns the fewest rows that would do."""
    require_unix("an entity table on disk")
    rows, least = settings.memory.buffer_rows, cost.least_buffer_rows(settings, entities, edges)
    require(
        least <= entities,
        f"a step takes most of the {entities:,} entities, so they cannot be on disk: lower "
        "--neg_sample_size, or give --buffer_rows 0",
    )
    require(
        rows >= least,
        f"--buffer_rows must be at least {least}, or a step would lack edges or negatives: raise "
        "it, or lower --num_proc, --batch_size or --neg_sample_size",
    )
    moved = cost.swapped_bytes(settings, entities)
    log.info(
        f"The entity table is on disk, with {min(rows / entities, 1):.0%} of it in memory. An "
        f"epoch reads and writes about {moved / 1e9:,.1f} GB in all."
    )
    return least
