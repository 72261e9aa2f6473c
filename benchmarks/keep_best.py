"""The test MRR of the model that --keep_best saves, beside that of the run's last."""

import argparse
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import kgtrain
from benchmarks.long_runs import Table, print_table
from kgtrain.cli.entry import command
from kgtrain.config.file import read_settings
from kgtrain.core.errors import log


def _pair(data: str, settings: Mapping[str, Any]) -> tuple[float, float, bool]:
    """The kept model's MRR, the last one's, and whether they are two. One worker repeats a run."""
    with tempfile.TemporaryDirectory() as folder:
        mrrs = []
        for keep_best in (True, False):
            given = {**settings, "num_proc": 1, "test": True, "keep_best": keep_best}
            given["rerank"] = False
            kgtrain.train(
                data, output=(run := Path(folder, str(keep_best))), progress=False, **given
            )
            events = [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]
            mrrs.append(events[-1]["metrics"]["MRR"])
            if len({e["steps"] for e in events if e["event"] in ("kept", "trained")}) == 1:
                break
    return mrrs[0], mrrs[-1], len(mrrs) > 1


def compared(graphs: list[str], seeds: int, settings: Mapping[str, Any]) -> Table:
    """Mean test MRR over the seeds."""
    yield "Graph", "Kept", "Last", "Difference", "Runs that kept an earlier model"
    for data in graphs:
        pairs = [_pair(data, {**settings, "seed": seed}) for seed in range(1, seeds + 1)]
        kept, last, earlier = np.mean(pairs, axis=0)
        figures = f"{kept:.4f}", f"{last:.4f}", f"{kept - last:+.4f}"
        yield Path(data).name, *figures, f"{earlier * seeds:.0f} of {seeds}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser("benchmarks/run.sh keep_best", description=__doc__)
    parser.add_argument("data", nargs="+", help="folders with a validation and a test split")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--config", type=Path, help="settings in TOML, for every run")
    with command(parser.prog):
        flags, log.disabled = parser.parse_args(), True
        chosen = read_settings(flags.config) if flags.config else {}
        print_table(compared.__doc__, compared(flags.data, flags.seeds, chosen))
