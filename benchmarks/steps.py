"""Steps beside those of an earlier commit, their precision's effect, and the wait for the first."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.loading import write_triples
from benchmarks.long_runs import events, generate, kgtrain
from benchmarks.published import MODELS, flags_of
from benchmarks.runs import ENVIRONMENT, Bench, first_cores, ratio

Table = Iterator[Sequence[str]]

_ROOT = Path(__file__).resolve().parents[1]
_EARLIER = "dddeabb"
# The sizes that the automatic recipe chose there for FB15k, on two cores.
_AUTOMATIC = "--hidden_dim 800 --neg_sample_size 500 -rc 0.005"
_AT_SCALE = "--hidden_dim 128 --optimizer Adagrad --num_proc 2 --neg_sample_size 250 --steps 48000"
_READ = (
    "import sys, time; from kgtrain.data.sources import load_graph; load_graph([('a', 'b', 'c')]); "
    "start = time.perf_counter(); load_graph(sys.argv[1]); print(time.perf_counter() - start)"
)


def _unpacked(commit: str, work: Path) -> Path:
    if not (folder := work / commit).exists():
        archive = subprocess.check_output(["git", "archive", commit, "kgtrain"], cwd=_ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder


def _steps_a_second(source: Path, bench: Bench, flags: str, interval: int) -> float:
    """Of the package in `source`, on one core, after a first interval."""
    run, cores = bench.work / "run", first_cores(1)
    command = [sys.executable, "-m", "kgtrain", "train", bench.data, "--output", run, "--overwrite"]
    flags += f" --steps {3 * interval} --log_interval {interval} --num_proc 1 --num_thread 1"
    subprocess.run(
        [*map(str, command), *flags.split(), "--no_valid", "--no_test", "--no_checkpoints"],
        cwd=source,
        env=os.environ | ENVIRONMENT,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        check=True,
    )
    return 2 * interval / sum(event["seconds"] for event in events(run, "interval")[1:])


def earlier(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Milliseconds a step on one core, for this commit and for an earlier one in turn."""
    yield "Recipe", _EARLIER, "Now", "Ratio"
    cases = {"Automatic": (_AUTOMATIC, 200)}
    for model in ("RESCAL", "TransR"):
        if model in models:
            cases[model] = f"--recipe dglke {flags_of(model)}", MODELS[model].our_interval
    sources = _unpacked(_EARLIER, bench.work), _ROOT
    for name, case in cases.items():
        pairs = [[_steps_a_second(each, bench, *case) for each in sources] for _ in range(rounds)]
        then, now = zip(*pairs, strict=True)
        yield name, *(f"{1000 / median(rates):.1f}" for rates in (then, now)), ratio(now, then, 2)


def _reading_seconds(source: Path, path: Path) -> float:
    command, cores = [sys.executable, "-c", _READ, str(path)], first_cores(2)
    pin = partial(os.sched_setaffinity, 0, cores)
    return float(subprocess.check_output(command, cwd=source, preexec_fn=pin))


def _seconds_to_first_step(source: Path, data: Path) -> float:
    shutil.rmtree(run := data.with_name("run"), ignore_errors=True)
    command = [sys.executable, "-m", "kgtrain", "train", str(data), "--output", str(run)]
    start, pin = perf_counter(), partial(os.sched_setaffinity, 0, first_cores(2))
    with subprocess.Popen(
        [*command, *_AT_SCALE.split()],
        cwd=source,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=pin,
    ) as process:
        has_begun = any(line.startswith("Training for") for line in process.stderr or ())
        seconds = perf_counter() - start
        process.kill()
    if not has_begun:
        sys.exit("that command ended before its first step")
    return seconds


def earlier_start(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Seconds on two cores before training, for this commit and for an earlier one in turn."""
    yield "Wait", _EARLIER, "Now", "Ratio"
    sources, folder = (_unpacked(_EARLIER, bench.work), _ROOT), bench.work / "large"
    write_triples(path := generate(folder, 10**7, 5 * 10**7) / "plain.tsv", 10**7, 10**6)
    cases = {
        "Reading 10 million triples": (_reading_seconds, path),
        "The first step at 10 million entities": (_seconds_to_first_step, folder),
    }
    for source in sources:  # which compiles its kernels
        _seconds_to_first_step(source, generate(bench.work / "small", 10**6, 2 * 10**6))
    for name, (timed, data) in cases.items():
        pairs = [[timed(each, data) for each in sources] for _ in range(rounds)]
        then, now = zip(*pairs, strict=True)
        yield name, *(f"{median(seconds):.1f}" for seconds in (then, now)), ratio(then, now, 2)
    for name in ("large", "small", "run"):
        shutil.rmtree(bench.work / name)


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
