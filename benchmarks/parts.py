"""The parts of the benchmark. Each yields the rows of a table, its header first."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import psutil

from benchmarks.answers import all_pairs, answers
from benchmarks.disk import disk_quality, disk_scale
from benchmarks.gpu_host import gpu_batch, gpu_launches, gpu_planning
from benchmarks.loading import loading
from benchmarks.long_runs import growth, kgtrain, scale
from benchmarks.published import MODELS, flags_of
from benchmarks.race import race
from benchmarks.recipe_runs import accuracy, recipes
from benchmarks.runs import Bench, ratio, write_plain
from benchmarks.shards import shard_memory, shard_plans, shard_quality, shard_speed
from benchmarks.steps import precision, start
from kgtrain.data.graph import SPLITS, Graph, numbered

Table = Iterator[Sequence[str]]

_LIMITS = 20, 24, 28, 32, 36, 40, 45, 50, 55, 60, 90


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f}"


def _timed(model: str, interval: int, intervals: int = 3) -> str:
    return f"{flags_of(model)} --max_step {intervals * interval} --log_interval {interval}"


def _whole(model: str) -> str:
    return f"{flags_of(model)} --max_step {MODELS[model].steps // 2} --test --batch_size_eval 16"


def speed(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Milliseconds a step on one core, for both trainers in turn."""
    yield (
        *("Model", "DGL-KE", "kgtrain", "Ratio", "float32", "Ratio", "Products' share"),
        *("Peak MB, DGL-KE", "Peak MB, kgtrain", "DGL-KE's system time"),
    )
    for model in models:
        peer_flags = _timed(model, MODELS[model].peer_interval)
        flags = _timed(model, MODELS[model].our_interval)
        ours, theirs, exact = [], [], []
        for _ in range(rounds if MODELS[model].peer_interval > 1 else 1):  # or it takes minutes
            ours.append(bench.train(bench.ours, flags))
            theirs.append(bench.train(bench.theirs, peer_flags))
            exact.append(bench.train(bench.ours, f"{flags} --precision float32"))
        watched = bench.train([sys.executable, "-m", "benchmarks.products"], flags)
        share = watched.number("products take") / watched.number("training takes")
        slow, fast, full = ([run.steps_a_second for run in runs] for runs in (theirs, ours, exact))
        times = [f"{1000 / median(rates):,.1f}" for rates in (slow, fast, full)]
        yield (
            *(model, times[0], times[1], ratio(fast, slow), times[2], ratio(full, slow)),
            *(f"{share:.0%}", _megabytes(theirs[0].peak_bytes), _megabytes(ours[0].peak_bytes)),
            f"{median(run.system_share for run in theirs):.0%}",
        )


def whole(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """The first model's whole run on two cores, training and filtered ranking, by both trainers.

    Then the automatic recipe gets ever more time, until it has the published MRR.
    """
    yield "Trainer", "Training, s", "Ratio", "Ranking, s", "Ratio", "Test MRR", "Peak MB"
    flags = _whole(models[0])
    runs = {
        "kgtrain": bench.train(bench.ours, flags, 2),
        "DGL-KE": bench.train(bench.theirs, flags, 2),
    }
    for name, run in runs.items():
        row = [name]
        for phase in ("training takes", "testing takes"):
            seconds = run.number(phase)
            row += [f"{seconds:,.1f}", f"{runs['DGL-KE'].number(phase) / seconds:.1f}x"]
        yield *row, f"{run.mrr:.3f}", _megabytes(run.peak_bytes)
    slow = runs["DGL-KE"].number("training takes")
    wanted = MODELS[models[0]].mrr or 0.0
    for limit in _LIMITS:
        own = "--output", bench.work / "run", "--overwrite", "--no_rerank", "--time_limit", limit
        done = kgtrain("train", bench.data, *own)
        times, mrr = (f"{done.seconds:.1f}", f"{slow / done.seconds:.1f}x"), done.out.split()[1]
        yield f"All of --time_limit {limit}", *times, "", "", mrr, _megabytes(done.peak_bytes)
        if float(mrr) >= wanted:
            break


def quality(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """kgtrain's test MRR when two workers share the published steps."""
    yield "Model", "Test MRR", "DGL-KE's published"
    for model in models:
        if (published := MODELS[model].mrr) is not None:
            for extra in ["", " --async_update", " --rel_part"] if model == "ComplEx" else [""]:
                run = bench.train(bench.ours, _whole(model) + extra, 2)
                yield model + extra, f"{run.mrr:.3f}", f"{published:.3f}"


def scaling(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Two of kgtrain's workers against one on the first model, and the wait for each to start."""
    yield "Measure", "One worker", "Two workers", "Ratio"
    steps = 10 * MODELS[models[0]].our_interval
    flags = f"{flags_of(models[0])} --max_step {steps}"
    pairs = [[bench.train(bench.ours, flags, workers) for workers in (1, 2)] for _ in range(rounds)]
    one, two = zip(*pairs, strict=True)
    # Over the whole of training, so that waiting for the slower worker counts.
    alone = [steps / run.number("training takes") for run in one]
    together = [2 * steps / run.number("training takes") for run in two]
    rates = f"{median(alone):.1f}", f"{median(together):.1f}"
    yield "Steps a second", *rates, ratio(together, alone, 2)
    waits = (f"{median(run.first_step for run in runs):.1f}" for runs in (one, two))
    yield "Seconds to the first step", *waits, ""


def usage(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """The wait for --help."""
    yield "Command", "Seconds, slowest round"
    for name in ("kgtrain", "dglke_train", "dglke_eval"):
        seconds, command = [], Path(sys.executable).with_name(name)
        for _ in range(rounds):
            start = perf_counter()
            subprocess.run([command, "--help"], check=True, capture_output=True)
            seconds.append(perf_counter() - start)
        yield f"{name} --help", f"{max(seconds):.2f}"


def memory(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """What a worker holds of its own, on random graphs of 500,000 triples."""
    yield "Entities", "Entity table, MB", "A worker's own MB"
    own: list[int] = []

    def look(parent: int, line: str) -> None:
        if line.startswith("[proc 0][Train](500/") and not own:
            sizes = (child.memory_info() for child in psutil.Process(parent).children())
            own.append(max(size.rss - size.shared for size in sizes))

    for entities in (10_000, 1_000_000):
        ends = np.random.default_rng(0).permutation(1_000_000).reshape(-1, 2) % entities
        triples = np.insert(ends, 1, ends[:, 0] % 100, axis=1).astype(np.int32)
        splits = dict(zip(SPLITS, (triples, triples[:1], triples[:1]), strict=True))
        data = write_plain(Graph(numbered(entities), numbered(100), splits), bench.work / "random")
        Bench(bench.work, data).train(bench.ours, _timed("ComplEx", 500, 2), 2, look)
        yield f"{entities:,}", _megabytes(entities * 400 * 4), _megabytes(own.pop())


PARTS = {
    part.__name__: part
    for part in (
        *(accuracy, speed, whole, quality, scaling, usage, memory, recipes, race, growth, scale),
        *(loading, precision, start, shard_quality, shard_speed, shard_memory),
        *(shard_plans, gpu_launches, gpu_planning, gpu_batch),
        *(disk_quality, disk_scale, answers, all_pairs),
    )
}
