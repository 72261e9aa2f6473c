"""What an entity table on disk costs in quality, and in speed."""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.long_runs import Table, events, generate, kgtrain
from benchmarks.runs import Bench
from kgtrain.config.file import read_settings
from kgtrain.data.sources import load_graph

_LIMIT = 4 * 10**9
_FLAGS = (
    "--hidden_dim 256 --optimizer Adagrad --neg_sample_size 250 --chunk_size 500 --epochs 1 "
    "--patience 0 --no_keep_best --seed 1"
)


def disk_quality(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Test MRR of the automatic recipe, and with room for only a quarter of the rows."""
    yield "Entity table", "Test MRR", "Training, s"
    first, second = bench.work / "run", bench.work / "again"
    rows = len(load_graph(str(bench.data)).entities) // 4
    on_disk = "--config", first / "settings.toml", "--buffer_rows", rows
    for run, flags in (first, ("--no_rerank", "--seed", 1)), (second, on_disk):
        done = kgtrain("train", bench.data, "--overwrite", "--output", run, *flags)
        name, (trained,) = "In memory" if run == first else "On disk", events(run, "trained")
        yield name, done.out.split()[1], f"{trained['seconds']:.0f}"


@contextmanager
def _limited(size: int) -> Iterator[Path]:
    """A new cgroup inside this process's own. Its limit counts the page cache too."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controller: path.lstrip("/") for _, controller, path in lines}
    version, name = ("memory", "limit_in_bytes") if "memory" in own else ("", "max")
    group = Path("/sys/fs/cgroup", version, own[version], f"kgtrain-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        sys.exit(f"this part must make a cgroup with a limit on memory: {error}")
    try:
        (group / f"memory.{name}").write_text(str(size))
        yield group
    finally:
        while (group / "cgroup.procs").read_text():  # a command's helpers end just after it
            time.sleep(0.1)
        group.rmdir()


def _uncached(folder: Path) -> Path:
    """Its cached pages would count for this process, and not for the command that reads them."""
    for path in folder.iterdir():
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return folder


def _rate(run: Path) -> float:
    """Triples a second from the first step to the last, with all that comes between them."""
    (started,), seconds = events(run, "started"), [e["seconds"] for e in events(run, "finished")]
    return events(run, "trained")[0]["steps"] * started["triples_per_step"] / max(seconds)


def disk_scale(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Ten million entities from text to a prediction in 4 GB, beside a fifth of them in memory."""
    yield "Command", "Seconds", "Triples a second", "Ratio"
    run, data = bench.work / "run", bench.work / "large"
    common = "--output", run, "--overwrite", *_FLAGS.split()
    done = kgtrain("train", generate(data, 2 * 10**6, 10**7), *common)
    yield "train, 2 million in memory", f"{done.seconds:.0f}", f"{(usual := _rate(run)):,.0f}", ""
    shutil.rmtree(run)
    _uncached(generate(data, 10**7, 5 * 10**7))
    with _limited(_LIMIT) as cgroup:
        done = kgtrain("train", data, *common, cgroup=cgroup)
        name = f"train, with {read_settings(run / 'settings.toml')['buffer_rows']:,} in memory"
        yield name, f"{done.seconds:.0f}", f"{_rate(run):,.0f}", f"{_rate(run) / usual:.2f}x"
        for name in ("The first predict", "A later predict"):
            done = kgtrain("predict", run, "--head", "Q77", "--relation", "P1", cgroup=cgroup)
            yield name, f"{done.seconds:.0f}", "", ""
        done = kgtrain("eval", run, "--num_proc", 2, cgroup=cgroup)
        yield "eval", f"{done.seconds:.0f}", "", ""
    shutil.rmtree(run)
    shutil.rmtree(data)
