"""Real worker processes: what they share, where they meet, and how they end."""

import copy
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from benchmarks.faults import run_faults
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import KgtrainError
from kgtrain.core.timers import Timers
from kgtrain.distributed.group import Group
from kgtrain.distributed.supervisor import run_job
from kgtrain.storage import tables
from kgtrain.storage.tables import LocalStore
from kgtrain.training import trainer
from kgtrain.training import workers as teams
from tests.support import events, metrics_in, printed_metrics, random_triples, write_splits

SAMPLE = "train sample --hidden_dim 32 -g 8 --lr 0.2 --neg_sample_size 50 -adv --no_valid --seed 0"
PATIENCE = 120  # seconds before a hang counts as one; not a measure of speed
# The timeout also runs while workers start, which on a busy host takes many seconds.
HANG_FLAGS = {signal.SIGKILL: "", signal.SIGSTOP: "--hang_timeout 45"}


@dataclass
class Meetings:
    """In each round another worker dawdles. All note how far the slowest had come."""

    arrived: SharedArray
    slowest: SharedArray

    def run(self, group, report):
        for number in range(self.slowest.array.shape[1]):
            time.sleep(0.05 * (number % group.size == group.rank))
            self.arrived.array[group.rank] = number + 1
            group.barrier()
            self.slowest.array[group.rank, number] = self.arrived.array.min()
            group.barrier()


def test_no_worker_passes_a_barrier_alone():
    job = Meetings(SharedArray.zeros((3,), np.int64), SharedArray.zeros((3, 6), np.int64))
    run_job(job, 3, PATIENCE, print)
    assert (job.slowest.array == np.arange(1, 7)).all()


class Bug:
    def run(self, group, report):
        if group.rank:
            raise ZeroDivisionError("the true cause")
        group.barrier()


def test_a_bug_in_a_worker_shows_its_cause():
    with pytest.raises(RuntimeError, match=r"(?s)worker 1 failed.*the true cause"):
        run_job(Bug(), 2, PATIENCE, print)


@pytest.mark.parametrize("flags", ["", "--rel_part --async_update"])
def test_two_workers_learn_as_one_does(cli, flags):
    cli(f"kgtrain {SAMPLE} --output one --steps 401")
    # The second worker has no step in the last round, which ends in a barrier and a validation.
    meetings = "--force_sync_interval 67 --valid --eval_interval 201 --no_keep_best --patience 0"
    cli(f"kgtrain {SAMPLE} --output two --steps 401 --num_proc 2 {meetings} {flags}")
    (alone,), (valid, test) = events("one", "evaluated"), events("two", "evaluated")
    assert test["metrics"]["MRR"] > 0.85 * alone["metrics"]["MRR"] > 0.5
    assert {e["worker"]: e["of"] for e in events("two", "interval")} == {0: 201, 1: 200}
    # Ranks merged over workers are those of one process on the saved tables.
    assert valid["metrics"] == metrics_in(cli("kgtrain eval two --split valid --json").out)
    assert test["metrics"] == metrics_in(cli("kgtrain eval two --json").out)


def test_steps_that_miss_three_updates_do_not_overshoot(cli, monkeypatch):
    """One worker takes the steps of four, and holds each update back as a race would at worst."""

    def late(store, gradients, lr):
        waiting.append(copy.deepcopy(gradients))
        if len(waiting) > 3:
            apply(store, waiting.pop(0), lr)

    waiting, apply = [], LocalStore.push
    alone = float(cli(f"kgtrain {SAMPLE} --output one --steps 400").out.split()[1])
    monkeypatch.setattr(LocalStore, "push", late)
    monkeypatch.setattr(
        trainer, "worker_group", lambda *_: nullcontext(teams.SharedWorkers(1, PATIENCE, Path()))
    )
    out = cli(f"kgtrain {SAMPLE} --output four --steps 400 --num_proc 4").out
    assert float(out.split()[1]) > 0.9 * alone > 0.6


def test_force_sync_interval_sets_the_barriers(cli, monkeypatch):
    counts = []
    for flag in ("--force_sync_interval -1", "--force_sync_interval 3"):
        monkeypatch.setattr(Group, "barrier", barrier := Mock())
        cli(f"kgtrain {SAMPLE} --output run --overwrite --steps 20 {flag}")
        counts.append(barrier.call_count)
    assert counts[1] - counts[0] == 20 // 3


@pytest.mark.parametrize("flag", ["", "--async_update"])
def test_async_update_moves_updates_to_another_thread(cli, monkeypatch, flag):
    threads = set()
    monkeypatch.setattr(tables, "row_adagrad", lambda *_: threads.add(threading.current_thread()))
    cli(f"kgtrain {SAMPLE} --output run --steps 3 {flag}")
    assert [thread is threading.current_thread() for thread in threads] == [not flag]


@pytest.mark.parametrize("flag", ["", "--rel_part"])
def test_rel_part_decides_which_relations_a_worker_draws(cli, monkeypatch, flag):
    write_splits(Path("g"), train=random_triples(2000, 50, 40))
    monkeypatch.setattr(teams, "worker_pool", started := Mock(side_effect=KgtrainError("enough")))
    cli.refusal(f"kgtrain train g --output run --num_proc 2 --no_valid {flag}")
    job = started.call_args.args[0]
    samplers = [job.state.steps(Mock(rank=rank), Timers()).batches for rank in range(2)]
    first, second = ({*np.concatenate([each(k).relations for k in range(8)])} for each in samplers)
    assert len(first | second) == 40 and len(first & second) == (0 if flag else 40)


def test_more_workers_than_triples_steps_or_test_triples(cli):
    write_splits(Path("g"), train=[(0, 0, 1), (1, 0, 2)], test=[(2, 0, 0)])
    trained = cli("kgtrain train g --output run --num_proc 3 --steps 1 --rel_part")
    assert "--num_proc is lowered to 2" in trained.err
    assert (
        printed_metrics(cli("kgtrain eval run --num_proc 3").out)
        == printed_metrics(trained.out)
        != []
    )


def test_divergence_in_a_worker_ends_the_run(cli):
    assert "diverged" in cli.refusal(f"kgtrain {SAMPLE} --output run --num_proc 2 --lr 1e30")
    assert not Path("run/model").exists()


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once(tmp_path):
    arguments = [*SAMPLE.split(), "--output", "run", "--steps", "2", "--num_proc", "2"]
    script = tmp_path / "script.py"
    script.write_text(f"from kgtrain.cli.main import main\nprint('began')\nmain({arguments})")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("began") == 1, done.stderr


@contextmanager
def endless_run(folder, flags=""):
    """A parent whose two workers are training, and those workers."""
    flags = f"--steps 1000000000 --num_proc 2 --force_sync_interval 5 {flags}"
    command = [sys.executable, "-m", "kgtrain", *f"{SAMPLE} {flags}".split(), "--output", folder]
    # A shell's background job, which may be running these tests, ignores Ctrl-C.
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0, "preexec_fn": hear}
    with subprocess.Popen(command, **options) as parent:
        try:
            said = ""
            while "Training for" not in said:
                said += (line := parent.stderr.readline())
                assert line, said
            children = psutil.Process(parent.pid).children()
            workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
            assert len(workers) == 2
            yield parent, workers
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
def test_killed_runs_leave_nothing_behind_and_resume():
    assert sum(count["kills"] for count in run_faults(kills=4, seed=1).values()) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGKILL, "worker 1 died of signal 9"),
        (signal.SIGSTOP, "worker 1 (process {}) hangs"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_named(tmp_path, number, message):
    with endless_run(tmp_path / "run", HANG_FLAGS[number]) as (parent, workers):
        workers[1].send_signal(number)
        # Every process of the run holds this pipe, so it ends only when all of them have.
        _, errors = parent.communicate(timeout=PATIENCE)
    assert parent.returncode == 1 and "Traceback" not in errors
    assert message.format(workers[1].pid) in errors


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_a_checkpoint_and_a_model(cli, tmp_path, number):
    with endless_run(tmp_path / "run") as (parent, _):
        if number == signal.SIGINT:
            parent.stderr.close()  # Ctrl-C also ends the `tee` that reads the output
            os.killpg(parent.pid, number)
            parent.wait(PATIENCE)
        else:
            os.killpg(parent.pid, number)
            assert "kgtrain train --resume" in parent.communicate(timeout=PATIENCE)[1]
            assert parent.returncode == 128 + number
    (saved,) = events("run", "checkpointed")
    cli("kgtrain eval run")
    cli(f"kgtrain train --resume run --num_proc 1 --steps {saved['steps'] + 1}")
    assert events("run", "started")[-1]["first"] == saved["steps"] > 0


@pytest.mark.slow
def test_a_second_ctrl_c_exits_without_waiting(tmp_path):
    with endless_run(tmp_path / "run") as (parent, workers):
        workers[0].suspend()
        os.killpg(parent.pid, signal.SIGINT)
        assert any("Ctrl-C again" in line for line in parent.stderr)
        time.sleep(0.3)
        os.killpg(parent.pid, signal.SIGINT)
        parent.communicate(timeout=PATIENCE)
    assert parent.returncode == 130 and not events(tmp_path / "run", "checkpointed")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_map_the_same_tables_outside_dev_shm(tmp_path):
    with endless_run(tmp_path / "run") as (_, workers):
        maps = [Path(f"/proc/{worker.pid}/maps").read_text().splitlines() for worker in workers]
    inodes = [{line.split()[4] for line in lines if "memfd:kgtrain" in line} for lines in maps]
    assert inodes[0] == inodes[1] != set()
    assert not [line for line in maps[0] if "/dev/shm/" in line]
