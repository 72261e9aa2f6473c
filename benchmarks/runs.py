"""Runs either trainer by DGL-KE's flags on pinned cores, and reads its log."""

import os
import re
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter

from benchmarks import peers
from kgtrain.data.graph import Graph

_DATA = "--dataset graph --format raw_udd_hrt --data_files train.tsv valid.tsv test.tsv"
ENVIRONMENT = {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class Run:
    log: str
    first_step: float  # seconds from the command to its first step
    peak_bytes: int  # resident, in the largest process
    system_share: float  # of its CPU time, spent in the operating system

    def number(self, pattern: str) -> float:
        """The number that follows a pattern in the log."""
        (found,) = re.findall(rf"{pattern} ?([\d.]+)", self.log)
        return float(found)

    @property
    def mrr(self) -> float:
        return self.number("Test average MRR ?:")

    @property
    def steps_a_second(self) -> float:
        """Of all workers together, after each one's first interval, which warms it up."""
        intervals: dict[str, list[float]] = {}
        pattern = r"\[proc (\d+)\]\[Train\] (\d+) steps take ([\d.]+)"
        for worker, steps, seconds in re.findall(pattern, self.log):
            intervals.setdefault(worker, []).append(float(seconds) / int(steps))
        return sum(1 / statistics.mean(times[1:]) for times in intervals.values())


class Bench:
    def __init__(
        self, work: Path, data: Path, configs: Sequence[Path] = (), graphs: Sequence[str] = ()
    ) -> None:
        self.work, self.data, self.configs, self.graphs = work, data, configs, graphs
        self.ours = [str(Path(sys.executable).with_name("dglke_train"))]

    @cached_property
    def theirs(self) -> list[str]:
        return [str(peers.install("dglke", self.work) / "dglke_train")]

    def train(
        self,
        trainer: Sequence[str],
        flags: str,
        workers: int = 1,
        on_line: Callable[[int, str], None] | None = None,
    ) -> Run:
        """Run on the first `workers` cores. `on_line` gets the process id and each line."""
        cores = first_cores(workers)
        command = [*trainer, "--data_path", str(self.data)]
        command += f"{_DATA} {flags} --num_proc {workers} --num_thread 1 --no_save_emb".split()
        print(shlex.join(command), file=sys.stderr, flush=True)
        lines, start, first_step = [], perf_counter(), float("nan")
        with subprocess.Popen(
            command,
            cwd=self.work,
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if line.startswith("Total initialize time"):
                    first_step = perf_counter() - start
                if on_line:
                    on_line(process.pid, line)
            _, status, usage = os.wait4(process.pid, 0)
        log = "".join(lines)
        with open(self.work / "log.txt", "a", encoding="utf-8") as file:
            file.write(f"$ {shlex.join(command)}\n{log}")
        if status:
            sys.exit(f"that command failed:\n{log[-2000:]}")
        system_share = usage.ru_stime / (usage.ru_stime + usage.ru_utime)
        return Run(log, first_step, usage.ru_maxrss * 1024, system_share)


def ratio(fast: Sequence[float], slow: Sequence[float], digits: int = 1) -> str:
    """The median and range over rounds, each run against its neighbour in time."""
    ratios = [a / b for a, b in zip(fast, slow, strict=True)]
    middle, least, most = (f"{of(ratios):.{digits}f}" for of in (statistics.median, min, max))
    return f"{middle}x ({least}-{most})"


def first_cores(count: int) -> list[int]:
    cores = sorted(os.sched_getaffinity(0))[:count]
    if len(cores) < count:
        sys.exit(f"this part needs {count} cores")
    return cores


def write_plain(graph: Graph, folder: Path) -> Path:
    """DGL-KE needs plain files, in a folder that it can write to."""
    folder.mkdir(parents=True, exist_ok=True)
    entities, relations = graph.entities.to_pylist(), graph.relations.to_pylist()
    for split in ("train", "valid", "test"):
        with open(folder / f"{split}.tsv", "w", encoding="utf-8") as file:
            for h, r, t in graph.split(split, "the benchmark"):
                file.write(f"{entities[h]}\t{relations[r]}\t{entities[t]}\n")
    return folder
