"""What can be measured of the GPU path without a GPU: launches, planning, and a batch's MRR."""

import json
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.long_runs import Table, kgtrain
from benchmarks.published import flags_of
from benchmarks.runs import Bench
from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.recipes import resolve
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Triples
from kgtrain.core.timers import Timers
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.data.known import linked_share
from kgtrain.data.sources import load_graph
from kgtrain.dglke.train import parse
from kgtrain.distributed.group import Group
from kgtrain.heads.link.device_batches import DeviceSampler, StepLayout
from kgtrain.heads.link.device_loss import device_loss
from kgtrain.heads.link.device_step import DeviceSteps
from kgtrain.heads.link.sampler import Sampler
from kgtrain.heads.link.steps import LINKS
from kgtrain.kernels.cuda import choice
from kgtrain.kernels.cuda.devices import Device
from kgtrain.storage.device import DevicePlan, DeviceStore
from kgtrain.storage.shards import Placement, Shard
from kgtrain.storage.staged import HostStagedStore, ShardedDeviceStore, StagedStore
from kgtrain.storage.tables import SharedTables

_TRACED, _WINDOWS = 256, 40  # steps, and windows of planned steps
_WIDTH = 256  # that a CPU can train for as many epochs as a GPU would


class _Meta(Device):
    """Its tensors have shapes, but no values."""

    place = torch.device("meta")
    has_triton = True


class _Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, call: Any, _: Any, arguments: Any = (), more: Any = None) -> Any:
        if not (call.is_view or "empty" in call.__name__ or "_unsafe_view" in call.__name__):
            self.counts[call.__name__] += 1
        return call(*arguments, **more or {})

    def of_triton(self, kernel: Any, _: object) -> Any:
        return lambda *_, **__: self.counts.update([kernel.fn.__name__])


def launches(
    settings: Settings, edges: Triples, entities: int, relations: int
) -> tuple[int, float]:
    """Triton's kernels and PyTorch's operations in a step, and the sampler's for each step."""
    from triton.runtime.jit import KernelInterface

    specs, device, traced = cost.table_specs(settings, entities, relations), _Meta(), _Launches()
    layout, homes = StepLayout(settings, specs), SharedTables(specs, settings.train.row_wise, 0)
    with (
        patch.object(choice, "agrees", lambda *_: True),
        patch.object(KernelInterface, "__getitem__", lambda *both: traced.of_triton(*both)),
    ):
        store = DeviceStore(homes.tables, DevicePlan(device, layout, settings.compute, False, {}))
        loss = device_loss(settings, layout, device, LINKS.support_losses)
        batches = DeviceSampler(edges, None, settings, layout, device).batch
        steps = DeviceSteps(batches, store, loss, Timers())
        steps.take(0, 1, 0.1)  # which also makes a slot, and draws many batches
        traced.counts.clear()
        with traced:
            steps.take(2, 3, 0.1)
            each = traced.counts.total()
            for step in range(_TRACED, 2 * _TRACED):
                batches(step)
    return each, (traced.counts.total() - each) / _TRACED


def recipes_on_a_gpu(models: Sequence[str], facts: RunFacts) -> dict[str, Settings]:
    published = {f"DGL-KE's {m}": parse(flags_of(m).split())[1].changed(gpu=[0]) for m in models}
    return {"Automatic": resolve("auto", {"gpu": [0]}, facts).settings, **published}


def _graph(bench: Bench) -> tuple[Triples, RunFacts]:
    edges = (graph := load_graph(bench.data)).splits["train"]
    sizes = len(graph.entities), len(graph.relations), len(edges)
    return edges, RunFacts(*sizes, linked=linked_share(graph.splits["valid"], edges))


def gpu_launches(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Launches on a GPU, by a trace that needs none."""
    yield "Recipe", "Batch", "A step", "The sampler's share"
    edges, facts = _graph(bench)
    for name, settings in recipes_on_a_gpu(models, facts).items():
        step, drawing = launches(settings, edges, facts.entities, facts.relations)
        yield name, f"{settings.triples:,}", str(step), f"{drawing:.1f}"


class _Mirror(Group):
    """Each other rank asks this one for as much as it is asked."""

    size = 4


def gpu_planning(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """The host's milliseconds for a step whose rows travel."""
    yield "Recipe", "Batch", "Drawing", "Planning: host tables", "with --rel_part", "four shards"
    (edges, facts), device = _graph(bench), _Meta()
    recipes = recipes_on_a_gpu(models[:1], facts)
    recipes["Automatic, smaller"] = recipes["Automatic"].changed(batch_size=1000)
    for name, settings in recipes.items():
        specs = cost.table_specs(settings, facts.entities, facts.relations)
        layout, compute = StepLayout(settings, specs), settings.changed(fused=False).compute
        plan, homes = DevicePlan(device, layout, compute, False, {}), SharedTables(specs, True, 0)
        kept = {"relations": np.arange(specs["relations"].rows)}
        shards = {
            n: Shard(s, Placement(s.rows, _Mirror.size), 0, True, 0) for n, s in specs.items()
        }
        stores: list[StagedStore] = [
            HostStagedStore(homes.tables, plan),
            HostStagedStore(homes.tables, plan._replace(kept=kept)),
            ShardedDeviceStore(shards, plan, _Mirror()),
        ]
        sampler = Sampler(ArrayEdgeSampler(edges, None), facts.entities, settings, 0)
        count, times = stores[0].window, []
        for first in range(0, _WINDOWS * count, count):
            marks = [perf_counter()]
            batches = [layout.of_host(sampler.batch(first + step)) for step in range(count)]
            for store in stores:
                marks.append(perf_counter())
                store.planned(batches)
            times.append(np.diff([*marks, perf_counter()]) / count)
        drawing, *planning = np.transpose(times)
        figures = drawing.mean(), *map(median, planning)
        yield name, f"{settings.triples:,}", *(f"{1e3 * each:.2f}" for each in figures)


def gpu_batch(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """The automatic recipe for a GPU, narrowed, on one core: with its batch and the CPU's."""
    yield "Batch", "Steps", "Validation MRR"
    facts = _graph(bench)[1]
    own, usual = (resolve("auto", given, facts).settings for given in ({"gpu": [0]}, {}))
    flags = f"--hidden_dim {_WIDTH} --num_proc 1 --seed 1 --no_rerank --no_valid --no_test"
    flags += f" --neg_sample_size {own.batch.neg_sample_size} --chunk_size {own.batch.chunk}"
    flags += f" -rc {own.loss.regularization_coef} --overwrite"

    def row(batch: int) -> tuple[str, ...]:
        run, steps = bench.work / f"batch-{batch}", own.train.steps * own.triples // batch
        line = f"{flags} --batch_size {batch} --steps {steps}"
        kgtrain("train", bench.data, "--output", run, *line.split(), is_pinned=False)
        ranked = kgtrain("eval", run, "--split", "valid", "--json", is_pinned=False)
        return f"{batch:,}", f"{steps:,}", f"{json.loads(ranked.out)['MRR']:.4f}"

    with ThreadPoolExecutor() as pool:
        yield from pool.map(row, sorted({usual.triples, own.triples}))
