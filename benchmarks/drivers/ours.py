"""`kgtrain train`, with any flags that follow a `--`.

The clock starts when the data has been read, so it counts the trials, the workers' start and every
validation. Only the run's own model is copied: at the given times, and when it is finished.
The time at which its reranker is ready goes into reranked.txt.
"""

import json
import sys
import threading
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from kgtrain.cli.main import main
from kgtrain.data.graph import Graph
from kgtrain.distributed.events import Event, Report, Reranked, Started, Trained
from kgtrain.training import trainer
from kgtrain.training.jobs import TrainJob
from kgtrain.training.trainer import Trainer

split = sys.argv.index("--")
DATA, OUT, MARKS = sys.argv[1], Path(sys.argv[2]), [*map(float, sys.argv[3:split])]
jobs: list[TrainJob] = []


def make_job(*arguments: Any) -> TrainJob:
    jobs.append(TrainJob(*arguments))
    return jobs[-1]


def watched(graph: Graph, state: Any, report: Report, *rest: Any) -> Trainer:
    def copy() -> None:
        tables: dict[str, Any] = dict(jobs[-1].state.values)
        np.savez(OUT / f"{time.monotonic() - start:.1f}.npz", **tables)

    def copy_at_marks() -> None:
        for mark in MARKS:
            wait = start + mark - time.monotonic()
            if wait > 0 and not ended.wait(wait):
                copy()

    def watch(event: Event) -> None:
        report(event)
        if isinstance(event, Started):
            threading.Thread(target=copy_at_marks, daemon=True).start()
        elif isinstance(event, Trained):
            ended.set()
            copy()
        elif isinstance(event, Reranked):
            (OUT / "reranked.txt").write_text(f"{time.monotonic() - start:.1f}")

    names = [graph.entities.to_pylist(), graph.relations.to_pylist()]
    (OUT / "names.json").write_text(json.dumps(names))
    start, ended = time.monotonic(), threading.Event()
    return Trainer(graph, state, watch, *rest)


with patch.object(trainer, "Trainer", watched), patch.object(trainer, "TrainJob", make_job):
    main(["train", DATA, "--output", str(OUT / "run"), *sys.argv[split + 1 :]])
