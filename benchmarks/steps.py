"""The effect of a step's precision, and the wait for the first step."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.long_runs import events, kgtrain
from benchmarks.runs import Bench, first_cores

Table = Iterator[Sequence[str]]


def precision(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Test MRR of the embeddings by the automatic recipe, and by the same settings in float32."""
    yield "Precision", "Test MRR", "Training, s"
    first, second = bench.work / "run", bench.work / "again"
    repeated = "--config", first / "settings.toml", "--precision", "float32"
    for run, flags in (first, ("--no_rerank", "--seed", 1)), (second, repeated):
        done = kgtrain("train", bench.data, "--output", run, "--overwrite", *flags)
        (started,), (trained,) = events(run, "started"), events(run, "trained")
        yield started["precision"], done.out.split()[1], f"{trained['seconds']:.0f}"


def _sample_seconds(cache: str, run: Path) -> tuple[float, float]:
    """To the first step, which is a trial's, and to the end."""
    command = [sys.executable, "-m", "kgtrain", "train", "sample", "--output", run, "--overwrite"]
    start, cores, firsts = perf_counter(), first_cores(2), []
    with subprocess.Popen(
        [*map(str, command)],
        env=os.environ | {"NUMBA_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    ) as process:
        for line in process.stdout or ():
            if re.match("trial|step", line):  # whose end is an upper bound
                firsts.append(perf_counter() - start)
    if process.returncode:
        sys.exit(f"that command ended with status {process.returncode}")
    return firsts[0], perf_counter() - start


def start(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Seconds of `kgtrain train sample` on two cores, before and after its kernels are cached."""
    yield "Kernel cache", "To the end of the first trial", "To the end"
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (_sample_seconds(cache, bench.work / "run") for _ in range(1 + rounds))
    yield "Cold", *(f"{seconds:.1f}" for seconds in cold)
    yield "Warm", *(f"{median(seconds):.1f}" for seconds in zip(*warm, strict=True))
