"""Test MRR of `kgtrain train` on two cores, with no flags and with a recipe file."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from time import perf_counter

from benchmarks.runs import Bench, first_cores


def recipes(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """Test MRR and minutes on two cores, with no flags and with each of --configs."""
    yield "Recipe", "Test MRR", "Training, s", "Minutes, whole command"
    cores, run = first_cores(2), bench.work / "run"
    for config in [None, *bench.configs]:
        command = [sys.executable, "-m", "kgtrain", "train", bench.data, "--output", run]
        start = perf_counter()
        subprocess.run(
            [*map(str, command), "--overwrite", *(["--config", str(config)] if config else [])],
            stdout=sys.stderr,
            check=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        minutes = (perf_counter() - start) / 60
        events = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
        (mrr,) = (event["metrics"]["MRR"] for event in events if event.get("split") == "test")
        seconds = sum(event["seconds"] for event in events if event["event"] == "trained")
        name = config.name if config else "no flags"
        yield name, f"{mrr:.4f}", f"{seconds:.0f}", f"{minutes:.1f}"
