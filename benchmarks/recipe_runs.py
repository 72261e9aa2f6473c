"""Test MRR of `kgtrain train` on two cores, with no flags and with a recipe file."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter

from benchmarks.runs import Bench, first_cores


def recipes(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """Test MRR and minutes on two cores, with no flags and with each of --configs."""
    yield "Recipe", "Test MRR", "Validation MRR", "Minutes, whole command"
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
        scores = (f"{mrr:.3f}" for mrr in final_scores(run))
        yield config.name if config else "no flags", *scores, f"{minutes:.1f}"


def final_scores(run: Path) -> tuple[float, float]:
    """The test MRR of a run, and the best of its validations."""
    events = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    test, valid = (
        max((e["metrics"]["MRR"] for e in events if e.get("split") == split), default=float("nan"))
        for split in ("test", "valid")
    )
    return test, valid
