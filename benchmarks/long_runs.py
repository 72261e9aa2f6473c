"""What checkpoints cost, what growing a model saves, and what a very large graph takes."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.runs import Bench, first_cores, write_plain
from kgtrain.data.sources import load_graph

Table = Iterator[Sequence[str]]

_WIDTH, _RELATIONS, _HELD_OUT = 128, 100, 250
_LINES_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Command:
    seconds: float
    peak_bytes: int
    out: str


def _resident_bytes(parent: psutil.Process) -> int:
    """Of a process and its children. What they share is counted once."""
    sizes = []
    with suppress(psutil.Error):
        sizes = [process.memory_info() for process in [parent, *parent.children()]]
    return sum(size.rss - size.shared for size in sizes) + max([0, *(s.shared for s in sizes)])


def print_table(title: str | None, rows: Table) -> None:
    print(f"\n{title}\n")
    for number, row in enumerate(rows):
        print("|", " | ".join(row), "|", flush=True)
        if not number:
            print("|---" * len(row) + "|")


def kgtrain(
    *arguments: object,
    stop_when: Callable[[], bool] | None = None,
    is_pinned: bool = True,
    module: str = "kgtrain",
    cgroup: Path | None = None,
) -> Command:
    """Run a command, on two cores if it is pinned. It gets SIGTERM once `stop_when()` holds."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    cores = first_cores(2) if is_pinned else os.sched_getaffinity(0)
    start, peak, status = time.perf_counter(), 0, 0

    def confine() -> None:
        os.sched_setaffinity(0, cores)
        if cgroup:
            (cgroup / "cgroup.procs").write_text(str(os.getpid()))

    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as out,  # a pipe would fill, and block it
        psutil.Popen(command, stdout=out, preexec_fn=confine) as process,
    ):
        while process.poll() is None:
            peak = max(peak, _resident_bytes(process))
            if stop_when and not status and stop_when():
                process.terminate()
                status = 128 + signal.SIGTERM
            time.sleep(0.1)
        if process.returncode != status:
            sys.exit(f"that command ended with status {process.returncode}")
        out.seek(0)
        return Command(time.perf_counter() - start, peak, out.read())


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    whole = (json.loads(line) for line in lines if line.endswith(b"\n"))
    return [event for event in whole if event["event"] == kind]


def seconds_in(run: Path, kind: str) -> float:
    return sum(event["seconds"] for event in events(run, kind))


def growth(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Training without a tenth of the entities and then adding them, against starting again."""
    yield "Run", "Test MRR", "Whole command, s", "Training, s", "Checkpoints", "Their share"
    graph = load_graph(str(bench.data))
    count = len(graph.entities)
    is_late = np.random.default_rng(0).permutation(count) < count // 10
    splits = {name: part[~is_late[part[:, ::2]].any(axis=1)] for name, part in graph.splits.items()}
    early, base = (
        write_plain(replace(graph, splits=splits), bench.work / "early"),
        bench.work / "base",
    )
    runs: dict[str, list[object]] = {
        "Nine tenths": [early],
        "All, from noise": [bench.data],
        "All, --init_from": [bench.data, "--init_from", base],
        "All, --init_from --freeze_known": [bench.data, "--init_from", base, "--freeze_known"],
    }
    for name, arguments in runs.items():
        run = base if arguments == [early] else bench.work / "run"
        done = kgtrain("train", *arguments, "--output", run, "--overwrite", "--no_rerank")
        training, saving = seconds_in(run, "trained"), seconds_in(run, "checkpointed")
        yield (
            *(name, done.out.split()[1], f"{done.seconds:.0f}", f"{training:.0f}"),
            *(str(len(events(run, "checkpointed"))), f"{saving / training:.1%}"),
        )


def generate(folder: Path, entities: int, edges: int, valid: int = _HELD_OUT) -> Path:
    """Heads take turns. Half of the tails are any entity, and half among a relation's hubs."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    for split, size in {"train": edges, "valid": valid, "test": _HELD_OUT}.items():
        with open(folder / f"{split}.tsv", "wb") as file:
            for start in range(0, size, _LINES_AT_ONCE):
                count = min(_LINES_AT_ONCE, size - start)
                heads = random.permutation((start + np.arange(count)) % entities)
                heads = heads if split == "train" else random.integers(entities, size=count)
                relations = random.integers(_RELATIONS, size=count)
                hubs = 10 * relations + random.integers(10, size=count)
                others = random.integers(entities, size=count)
                tails = np.where(random.random(count) < 0.5, hubs, others)
                columns = {
                    name: pc.binary_join_element_wise(name[0], pa.array(ids).cast(pa.string()), "")
                    for name, ids in {"Q1": heads, "P": relations, "Q2": tails}.items()
                }
                pyarrow.csv.write_csv(pa.table(columns), file, options)
    return folder


def scale(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """A generated graph is trained on, stopped, resumed and ranked, at two sizes."""
    yield (
        *("Entities", "Edges", "Optimiser", "Triples a second", "To the first step, s"),
        *("A checkpoint, s", "Ranking, s", "Tables, state and edges, GB"),
        *("Peak: training", "resuming", "eval"),
    )
    for entities, edges in [(10**6, 5 * 10**6), (10**7, 5 * 10**7)]:
        data = generate(bench.work / "large", entities, edges)
        for optimizer, state in {"Adagrad": _WIDTH, "RowAdagrad": 1}.items():
            yield (
                f"{entities:,}",
                f"{edges:,}",
                optimizer,
                *_at_scale(
                    data,
                    bench.work / "run",
                    optimizer,
                    4 * entities * (_WIDTH + state) + 12 * edges,
                ),
            )
        shutil.rmtree(data)


def _at_scale(data: Path, run: Path, optimizer: str, needed: int) -> list[str]:
    shutil.rmtree(run, ignore_errors=True)
    start, first_step = time.perf_counter(), []

    def is_halfway() -> bool:
        if not (run / "metrics.jsonl").exists():
            return False
        if events(run, "started"):
            first_step.append(time.perf_counter() - start)
        return any(event["step"] >= 12_000 for event in events(run, "interval"))

    flags = f"--hidden_dim {_WIDTH} --optimizer {optimizer} --num_proc 2 --steps 48000"
    flags += " --neg_sample_size 250 --log_interval 1000 --eval_interval 8000 --no_rerank"
    first = kgtrain("train", data, "--output", run, *flags.split(), stop_when=is_halfway)
    resumed = kgtrain("train", "--resume", run)
    ranked = kgtrain("eval", run, "--num_proc", 2)
    rates = [each["steps"] / each["seconds"] for each in events(run, "interval")]
    rate = 2 * np.median(rates) * events(run, "started")[0]["triples_per_step"]
    saving = max(event["seconds"] for event in events(run, "checkpointed"))
    shutil.rmtree(run)
    return [
        *(f"{rate:,.0f}", f"{first_step[0]:.0f}", f"{saving:.1f}", f"{ranked.seconds:.0f}"),
        f"{needed / 1e9:.2f}",
        *(f"{each.peak_bytes / needed:.2f}x" for each in (first, resumed, ranked)),
    ]
