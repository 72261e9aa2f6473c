"""Kills runs at random moments, and checks what each leaves behind and resumes to.

python -m benchmarks.faults [--kills N] [--seed N] [--flags "FLAG ..."]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

# (victim, workers). A lone worker is its own parent.
CASES = [("worker", 2), ("parent", 2), ("group", 2), ("parent", 1)]
_STEPS = 120
# Wide rows, so that much of the run goes to saving. Batches are large enough for the MRR to level
# off: while it still climbs, racing workers alone move it by a good part of what is allowed.
_FLAGS = (
    f"--steps {_STEPS} --checkpoint_interval 7 --eval_interval 20 --valid_size 100 --patience 0 "
    "--hidden_dim 400 --batch_size 2000 --neg_sample_size 50 -rc 0.01 --seed 0 --no_rerank"
)
_PATIENCE = 120  # seconds before a wait counts as a hang
_SHARE_AT_START = 0.15  # of the kills, which fall before training has begun


class Broken(Exception):
    """A promise was not kept."""


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


@dataclass(frozen=True)
class Unbroken:
    starting: float  # seconds from the command to its first step
    training: float  # and from there to the saved model
    model: dict[str, bytes]
    mrr: float


@contextmanager
def _running(folder: Path, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-m", "kgtrain", "train", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes) as run:  # type: ignore[call-overload]
        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def _first_command(workers: int, flags: str) -> list[str]:
    return f"sample --resume run --num_proc {workers} {_FLAGS} {flags}".split()


def _wait_for(run: "subprocess.Popen[str]", text: str) -> None:
    _expect(any(line.startswith(text) for line in run.stdout or ()), f"no run said {text!r}")


def _events(folder: Path, kind: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_bytes().splitlines())
    return [line for line in lines if line["event"] == kind]


def _result(folder: Path) -> tuple[dict[str, bytes], float]:
    files = {path.name: path.read_bytes() for path in (folder / "run/model").iterdir()}
    return files, _events(folder, "evaluated")[-1]["metrics"]["MRR"]


def _unbroken(workers: int, flags: str) -> Unbroken:
    with tempfile.TemporaryDirectory() as name:
        times = [time.monotonic()]
        with _running(Path(name), *_first_command(workers, flags)) as run:
            for text in ("Training for", "Saved the run"):
                _wait_for(run, text)
                times.append(time.monotonic())
            run.communicate(timeout=_PATIENCE)
        return Unbroken(times[1] - times[0], times[2] - times[1], *_result(Path(name)))


def _strike(run: "subprocess.Popen[str]", victim: str, chance: random.Random) -> bool:
    """Whether there was still such a process to kill."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        if run.poll() is not None:
            return False
        if victim == "worker":
            children = psutil.Process(run.pid).children()
            if not (workers := [c for c in children if "spawn_main" in " ".join(c.cmdline())]):
                return False
            chance.choice(workers).kill()
        else:
            (os.killpg if victim == "group" else os.kill)(run.pid, signal.SIGKILL)
        return True
    return False


def _survivors(session: int) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.pid)
    return found


def _named_memory() -> set[str]:
    """What can outlive its processes: POSIX's objects, and System V's segments."""
    segments = Path("/proc/sysvipc/shm")
    return {
        *os.listdir("/dev/shm"),
        *(segments.read_text() if segments.exists() else "").split("\n"),
    }


def _trial(
    victim: str, workers: int, flags: str, unbroken: Unbroken, chance: random.Random
) -> list[str]:
    """Kill one run and resume it. Returns what describes the case; nothing if the kill missed."""
    with tempfile.TemporaryDirectory() as name:
        folder, memory = Path(name), _named_memory()
        with _running(folder, *_first_command(workers, flags)) as run:
            if chance.random() < _SHARE_AT_START:
                time.sleep(chance.uniform(0, unbroken.starting))
            else:
                _wait_for(run, "Training for")
                time.sleep(chance.uniform(0, unbroken.training))
            if not _strike(run, victim, chance):
                return []
            said, _ = run.communicate(timeout=_PATIENCE)
            _expect("Traceback" not in said, f"the run crashed:\n{said}")
            deadline = time.monotonic() + _PATIENCE
            while left := _survivors(run.pid):
                _expect(time.monotonic() < deadline, f"processes {left} are left")
                time.sleep(0.05)
        while not _named_memory() <= memory:  # which other programs may take for a while
            _expect(time.monotonic() < deadline, "shared memory is left")
            time.sleep(0.05)

        index = folder / "run/checkpoints/checkpoint.json"
        position = json.loads(index.read_bytes())["position"] if index.exists() else None
        saved, was_saving = position["steps"] if position else 0, _leftovers(folder)
        if (folder / "run/metrics.jsonl").exists():
            promised = max((each["steps"] for each in _events(folder, "checkpointed")), default=0)
            _expect(saved >= promised, f"the checkpoint of step {promised} is lost")

        # The run checks every file of its checkpoint against the sum that was taken on writing it.
        command = ["--resume", "run"] if index.exists() else _first_command(workers, flags)
        with _running(folder, *command) as run:
            said, _ = run.communicate(timeout=_PATIENCE)
        _expect(run.returncode == 0, f"resuming failed:\n{said}")
        _expect(_events(folder, "started")[-1]["first"] == saved, "it began at another step")
        _expect(_events(folder, "trained")[-1]["steps"] == _STEPS, "it ended at another step")
        _expect(not _leftovers(folder), "the folder keeps half-written files")
        model, mrr = _result(folder)
        races = workers > 1 and ("--sharded" not in flags or "--async_update" in flags)
        _expect(races or model == unbroken.model, "the model is not the unbroken run's")
        _expect(abs(mrr - unbroken.mrr) < 0.1, f"MRR is {mrr}, and {unbroken.mrr} unbroken")
        return ["kills", "resumed" if saved else "afresh", *["in a save"] * was_saving]


def _leftovers(folder: Path) -> bool:
    """Whether the run folder has a part of a checkpoint that is not current, or of a model."""
    index = folder / "run/checkpoints/checkpoint.json"
    snapshots = json.loads(index.read_bytes())["snapshots"] if index.exists() else {}
    named = {index.name, *(snapshot["folder"] for snapshot in snapshots.values())}
    # A best model may be newer than the checkpoint, with no save under way.
    others = [p for p in index.parent.glob("*") if p.name not in named and "best" not in p.name]
    return bool(others or [*folder.glob("run/.kgtrain-aside-*")])


def run_faults(kills: int, seed: int, flags: str = "") -> dict[tuple[str, int], Counter[str]]:
    """Raises `Broken` at the first kill that is not survived."""
    chance, unbroken = random.Random(seed), {count: _unbroken(count, flags) for count in (1, 2)}
    counts: dict[tuple[str, int], Counter[str]] = {case: Counter() for case in CASES}
    for victim, workers in islice(cycle(CASES), kills):
        while not (labels := _trial(victim, workers, flags, unbroken[workers], chance)):
            pass
        counts[victim, workers].update(labels)
        print(f"{victim} of {workers}: {', '.join(labels[1:])}", file=sys.stderr, flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser("benchmarks/run.sh faults", allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flags", default="", help="more for kgtrain train")
    columns = "kills", "in a save", "resumed", "afresh"
    table = run_faults(**vars(parser.parse_args()))
    print("| Victim | Workers |", " | ".join(columns), "|\n" + "|---" * 6 + "|")
    for case, count in table.items():
        print("|", " | ".join(map(str, [*case, *(count[name] for name in columns)])), "|")
