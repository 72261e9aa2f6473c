"""Prints Markdown tables of a GPU's speed. It needs no network, no DGL and no data."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.eager import eager_step_seconds
from benchmarks.long_runs import Table, events, kgtrain, print_table
from benchmarks.published import flags_of
from kgtrain.cli.entry import command
from kgtrain.config.file import read_settings
from kgtrain.config.options import ComputeSettings
from kgtrain.config.settings import Settings
from kgtrain.core.machine import allowed_cores
from kgtrain.data.sources import load_graph
from kgtrain.kernels.cuda.devices import device_of, memory_of

_ENTITIES, _RELATIONS = 14_951, 1_345  # as in FB15k
_SPLITS = {"train": 483_142, "valid": 50_000, "test": 59_071}
_MODELS = "ComplEx", "TransE_l2", "TransE_l1", "RotatE"
_INTERVALS, _EAGER_SHARE, _CPU_SHARE = 4, 10, 4


def generate(folder: Path) -> Path:
    """A random graph of FB15k's size, whose degrees fall off about as its do."""
    random, sizes = np.random.default_rng(0), {_ENTITIES: 0.6, _RELATIONS: 1.0}
    ends, kinds = ((np.arange(size) + 10.0) ** -power for size, power in sizes.items())
    folder.mkdir()
    for split, count in _SPLITS.items():
        columns = [random.choice(len(p), count, p=p / p.sum()) for p in (ends, kinds, ends)]
        np.savetxt(folder / f"{split}.tsv", np.stack(columns, 1), "e%d\tr%d\te%d")
    return folder


def _step_seconds(data: str, run: Path, flags: str, interval: int, workers: int) -> float:
    """Of all workers together, after the first interval."""
    flags += f" --overwrite --no_checkpoints --no_rerank --log_interval {interval}"
    flags += f" --steps {_INTERVALS * interval * workers}"
    kgtrain("train", data, "--output", run, *flags.split(), is_pinned=False)
    warm = [each for each in events(run, "interval") if each["step"] > interval]
    return median(each["seconds"] / each["steps"] for each in warm) / workers


def step_times(data: str, run: Path, gpus: list[int], interval: int) -> Table:
    """Milliseconds a step, with DGL-KE's published settings."""
    yield "Model", "Arrangement", "kgtrain", "Eager PyTorch", "Ratio"
    one, every = f"--gpu {gpus[0]}", f"--gpu {' '.join(map(str, gpus))}"
    staged = [f"{one} --mix_cpu_gpu", f"{every} --mix_cpu_gpu --async_update --rel_part"]
    staged += [f"{every} --async_update"] * (len(gpus) > 1)
    graph, place = load_graph(data), device_of(ComputeSettings(gpu=(gpus[0],))).place
    for model, flags in [*((name, one) for name in _MODELS), *(("ComplEx", f) for f in staged)]:
        workers = len(gpus) if flags.startswith(every) else 1
        line = f"--recipe dglke {flags_of(model)} {flags}"
        ours, compared = _step_seconds(data, run, line, interval, workers), ("", "")
        if flags == one:
            settings = Settings.pick(read_settings(run / "settings.toml"))
            eager = eager_step_seconds(settings, graph, place, -(-interval // _EAGER_SHARE))
            torch.cuda.empty_cache()
            compared = f"{1e3 * eager:.2f}", f"{eager / ours:.1f}x"
        yield model, f"`{flags}`", f"{1e3 * ours:.3f}", *compared


def cpu_scaling(data: str, run: Path, interval: int) -> Table:
    """DGL-KE's ComplEx on this host's cores, with no GPU."""
    yield "Workers", "Triples a second", "Speed-up"
    rates = []
    for workers in (2**power for power in range(allowed_cores().bit_length())):
        line = f"--recipe dglke {flags_of('ComplEx')} --gpu -1 --num_proc {workers}"
        seconds = _step_seconds(data, run, line, -(-interval // _CPU_SHARE), workers)
        rates.append(events(run, "started")[0]["triples_per_step"] / seconds)
        yield str(workers), f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.1f}x"


def whole_runs(data: str, run: Path, gpu: int) -> Table:
    """Whole commands. On the generated graph, an MRR means nothing."""
    yield "Recipe", "Seconds", "Of those, training", "Ranking the test split", "Test MRR"
    published = f"--recipe dglke {flags_of('ComplEx')} --steps 24000 --test"
    for recipe, flags in {"DGL-KE's ComplEx": published, "automatic": ""}.items():
        start = time.perf_counter()
        line = f"--overwrite --gpu {gpu} {flags}"
        kgtrain("train", data, "--output", run, "--no_rerank", *line.split(), is_pinned=False)
        test, trained = events(run, "evaluated")[-1], events(run, "trained")[-1]
        seconds = time.perf_counter() - start, trained["seconds"], test["seconds"]
        yield recipe, *(f"{each:.1f}" for each in seconds), f"{test['metrics']['MRR']:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/gpu.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", help="as for kgtrain train [a random graph of FB15k's shape]")
    parser.add_argument("--gpu", type=int, nargs="+", default=[0], help="the GPUs to use [0]")
    parser.add_argument("--interval", type=int, default=1000, help="steps in a timing [1000]")
    parser.add_argument("--steps_only", action="store_true", help="time only the GPU's steps")
    parser.add_argument("--check", action="store_true", help="only see that the GPUs are there")
    flags = parser.parse_args()
    if flags.interval < 1 or min(flags.gpu) < 0:
        parser.error("--interval must be at least 1, and --gpu at least 0")
    with command(parser.prog), tempfile.TemporaryDirectory(prefix="kgtrain-") as work:
        memory_of(tuple(flags.gpu))
        if flags.check:
            return
        place = device_of(ComputeSettings(gpu=(flags.gpu[0],))).place
        name = torch.cuda.get_device_name(place) if place.type == "cuda" else "the CPU, not a GPU"
        print(f"On {name}, with PyTorch {torch.__version__}")
        data, run = flags.data or str(generate(Path(work, "data"))), Path(work, "run")
        tables = {step_times.__doc__: step_times(data, run, flags.gpu, flags.interval)}
        if not flags.steps_only:
            tables[whole_runs.__doc__] = whole_runs(data, run, flags.gpu[0])
            tables[cpu_scaling.__doc__] = cpu_scaling(data, run, flags.interval)
        for title, table in tables.items():
            print_table(title, table)


if __name__ == "__main__":
    main()
