"""The launcher and torchrun, with a fake ssh and fake ranks. benchmarks/cluster has real ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.cli import ssh
from kgtrain.dglke import train as dglke_train
from kgtrain.distributed.agent import GO_ON, JobSpec
from tests.commands import python_words
from tests.fakes.hosts import (
    AWKWARD,
    FAKES,
    HOSTS,
    ROOT,
    call,
    reusing_fixtures,
    texts,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{FAKES}:{os.environ['PATH']}")
    return tmp_path


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Launcher:
    """A launcher in a process of its own, whose ranks play the parts given."""

    def __init__(self, arguments, parts, **environment):
        fakes = {"PYTHONPATH": f"{FAKES}:{ROOT}", "PARTS": parts, "REPORTS": os.getcwd()}
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | fakes | environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def started(self, count=0):
        wait_until(lambda: len([*Path().glob("started*.json")]) >= count)
        return [json.loads(path.read_text()) for path in sorted(Path().glob("started*.json"))]

    def ended(self):
        """Its status and messages, and the ranks that saved, once all of it has ended."""
        self.out, err = self.process.communicate(timeout=60)
        for rank in self.started():
            wait_until(
                lambda rank=rank: not (is_running(rank["pid"]) or is_running(rank["parent"]))
            )
        saved = sorted(int(path.stem[-1]) for path in Path().glob("saved*.json"))
        return self.process.returncode, err, saved


@pytest.fixture
def start(port):
    """Starts dglke_dist_train or another command, on two hosts if a comma divides `parts`."""
    jobs = []

    def start(parts, *arguments, command=None, **environment):
        hosts = HOSTS if "," in parts else HOSTS[1:]
        Path("ip_config.txt").write_text("\n".join([f"{hosts[0]} {port}", *hosts[1:]]))
        words = command or python_words("dglke_dist_train")
        jobs.append(Launcher([*words, *arguments], parts.replace(",", ""), **environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()
        for rank in job.started():
            if is_running(rank["pid"]):
                os.kill(rank["pid"], signal.SIGKILL)


@reusing_fixtures
@given(st.lists(texts, max_size=4))
def test_any_text_passes_the_remote_shell(folder, words):
    python = folder / AWKWARD / "python's"
    if not python.exists():
        python.parent.mkdir()
        python.write_text('#!/bin/sh\nprintf \'%s\\0\' "$PWD" "$@"')
        python.chmod(0o755)
    train = ["data", *(f"--resume={word}" for word in words if word != "--"), "--resume=run"]
    own = "--hosts=host", f"--path=~/{AWKWARD}", f"--remote_python={python}", "--dry_run"
    line = call(ssh.main, *own, *train)[1]
    out = subprocess.check_output(line, shell=True, env=os.environ | {"HOME": str(folder)})
    cwd, *arguments = os.fsdecode(out).split("\0")[:-1]
    assert cwd == str(python.parent) and arguments[5:] == ["kgtrain", "train", *train]


def listening(rank):
    sockets = psutil.Process(rank["parent"]).net_connections()
    return [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]


def test_each_host_gets_its_ranks(start, folder, port):
    (folder / AWKWARD).mkdir()
    text = AWKWARD + " $$ ${local_rank}"  # which torchrun would fill in
    flags = "--num_client_proc=2", f"--path={folder / AWKWARD}", "--data_path", text
    job = start("ends ends, ends ends", *flags)
    assert job.ended()[:2] == (0, "")
    assert sorted(job.out.splitlines()) == [f"rank {rank} is here" for rank in range(4)]
    ranks = job.started(4)
    assert ranks[0]["parent"] == ranks[1]["parent"] != ranks[2]["parent"] == ranks[3]["parent"]
    for rank in ranks:
        assert rank["argv"][-3:] == [dglke_train.__name__, "--data_path", text]
        facts = [rank[name] for name in ("cwd", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]
        assert facts == [str(folder / AWKWARD), "4", HOSTS[0], str(port)]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_ranks_save_and_end_with_their_launcher(start, port, number, status):
    job = start("waits, waits")
    assert [*map(listening, job.started(2))] == [[("127.0.0.1", port)], []]
    job.process.send_signal(number)
    assert job.ended()[::2] == (status, [0, 1])


def test_a_rank_that_does_not_stop_is_killed(start):
    job = start("deaf", "--stop_timeout=0.2")
    job.started(1)
    job.process.kill()
    assert job.ended()[2] == []


def test_a_second_ctrl_c_kills(start):
    job = start("deaf")
    job.started(1)
    job.process.send_signal(signal.SIGINT)
    assert "Ctrl-C again" in job.process.stderr.readline()
    time.sleep(0.6)  # or it counts as an echo of the first
    job.process.send_signal(signal.SIGINT)
    status, err, _ = job.ended()
    assert status == 130 and "rank 0 had not stopped, and was killed" in err


def test_a_rank_that_fails_while_it_saves_fails_the_job(start):
    job = start("waits deaf", "--num_client_proc=2")
    deaf = job.started(2)[1]
    job.process.terminate()
    wait_until(Path("saved0.json").exists)
    os.kill(deaf["pid"], signal.SIGUSR1)
    status, err, _ = job.ended()
    assert status == 1 and err.endswith("host 127.0.0.2 failed: a process ended with status 1\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "lines"),
    [
        ("pid", signal.SIGUSR1, ["[127.0.0.2] error: the disk is full", "ended with status 1"]),
        ("pid", signal.SIGKILL, ["[127.0.0.2] rank 1 died of signal 9"]),
        ("parent", signal.SIGKILL, ["a process died of signal 9"]),
    ],
)
def test_a_failed_host_is_named_and_ends_the_others(start, victim, number, lines):
    job = start("waits, deaf")
    os.kill(job.started(2)[1][victim], number)
    status, err, _ = job.ended()
    assert status == 1 and "error: host 127.0.0.2 failed" in err and "host 127.0.0.1" not in err
    assert all(line in err for line in lines) and "Traceback" not in err, err


@pytest.mark.slow
def test_a_frozen_host_is_named(start):
    job = start("deaf", "--stop_timeout=0")
    os.kill(job.started(1)[0]["parent"], signal.SIGSTOP)
    job.process.terminate()
    status, err, _ = job.ended()
    assert status == 1 and err.endswith("error: host 127.0.0.2 does not answer\n")


def test_a_host_that_cannot_be_reached_is_named(start):
    status, err, _ = start("waits, waits", UNREACHABLE=HOSTS[1]).ended()
    assert status == 1 and "No route to host" in err
    assert err.endswith("error: host 127.0.0.2 was lost, or ssh could not log in\n")


def test_a_missing_remote_python_names_its_flag(start):
    status, err, _ = start("", "--remote_python=/absent").ended()
    assert status == 1 and "name it with --remote_python" in err


def test_a_busy_port_is_named(start, port):
    with socket.create_server(("127.0.0.1", port)):
        status, err, _ = start("waits").ended()
    assert status == 1 and f"port {port} of 127.0.0.1 is busy" in err


def test_a_host_that_does_not_come_is_named(start, port):
    spec = JobSpec(HOSTS, port, 1, 0, stop_timeout=60, peer_timeout=60, hang_timeout=0.1)
    _, _, module, *arguments = spec.arguments(0, ["kgtrain"])
    job = start("waits", *arguments, command=["-m", module])
    assert "host 127.0.0.2 has not come in 0.1 s" in job.process.stderr.readline()
    assert job.process.wait(60) == job.ended()[0] == 1


def test_ranks_save_and_end_when_their_launcher_falls_silent(start, port):
    # An agent waits 10 s longer than the ranks.
    spec = JobSpec(HOSTS[:1], port, 1, 0, stop_timeout=60, peer_timeout=-8, hang_timeout=60)
    _, _, module, *arguments = spec.arguments(0, ["kgtrain"])
    job = start("waits", *arguments, command=["-m", module])
    wait_until(lambda: os.write(job.process.stdin.fileno(), GO_ON) and job.started())
    assert "the launcher is lost" in job.process.stderr.readline()
    assert job.ended()[::2] == (143, [0])


def test_failed_ranks_are_restarted_but_stopped_ones_are_not(start, port):
    flags = f"--hosts={HOSTS[1]} --port={port} --max_restarts=2 data --output run"
    job = start("waits", *flags.split(), command=["-m", ssh.__name__])
    os.kill(first := job.started(1)[0]["pid"], signal.SIGKILL)
    wait_until(lambda: job.started()[0]["pid"] != first)
    job.process.terminate()
    assert job.ended()[::2] == (143, [0]) and job.out.count("is here") <= 2


def test_a_client_starts_the_ranks_of_its_own_line_on_loopback(start, port):
    job = start("waits waits", "--num_client=2", "--lr=1e-7", command=python_words("dglke_client"))
    for rank in job.started(2):
        assert rank["argv"][-2:] == ["--lr", "1e-7"]
        assert listening(rank) == [(rank["MASTER_ADDR"], port)] == [("127.0.0.1", port)]
    job.process.terminate()
    assert job.ended()[::2] == (143, [0, 1])
