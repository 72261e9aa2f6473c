"""Ranks as real processes, started as a launcher starts them: how they meet, and how they end."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.distributed.test_workers import HANG_FLAGS, PATIENCE, endless_run
from tests.support import events, package_copy, random_triples, write_splits

FLAGS = "--hidden_dim 8 --batch_size 50 --neg_sample_size 10 -rc 0.01 --no_valid"
ENDLESS = f"train graph --output run {FLAGS} --steps 1000000000 --checkpoint_interval 20"


@pytest.fixture
def start(cli):
    """Starts a process, and ends it and its children with the test."""
    write_splits(Path("graph"), train=random_triples(900, 40, 3), test=random_triples(9, 40, 3, 1))

    def kill(process):
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()

    def started(line, cwd=".", **variables):
        environment = os.environ | {"PYTHONFAULTHANDLER": "1"}
        environment |= {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = psutil.Popen([sys.executable, *line.split()], cwd=cwd, env=environment, **pipes)
        stack.enter_context(process)
        stack.callback(kill, process)
        return process

    with ExitStack() as stack:
        yield started


@pytest.fixture
def rank(start, port):
    def started(number, size, line, program="-m kgtrain", **more):
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return start(f"{program} {line}", RANK=number, WORLD_SIZE=size, **place, **more)

    return started


def wait_for(process, text):
    said = []
    assert any(text in (said.append(line) or line) for line in process.stdout), "".join(said)


def ending(process, status=1):
    try:
        said = process.communicate(timeout=PATIENCE)[0]
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # at which it prints the stack of each thread
        pytest.fail(f"it has not ended:\n{process.communicate(timeout=PATIENCE)[0]}")
    assert process.returncode == status and "Traceback" not in said and "[c10d]" not in said, said
    return said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (1, signal.SIGKILL, r"rank 1 ("),
        (1, signal.SIGSTOP, "silent for 10 s (--peer_timeout)"),
        (0, signal.SIGKILL, "on the host of rank 0"),
        (0, signal.SIGSTOP, "silent for 10 s (--peer_timeout)"),
    ],
)
def test_a_lost_rank_ends_the_others_and_the_run_resumes(cli, rank, victim, number, message):
    flags = "--peer_timeout 10" + " --async_update" * (number == signal.SIGSTOP)
    ranks = [rank(k, 3, f"{ENDLESS} {flags}") for k in range(3)]
    wait_for(ranks[0], "checkpoint, in")
    ranks[victim].send_signal(number)
    for other in ranks[:victim] + ranks[victim + 1 :]:
        said = ending(other)
        assert message in said and f"rank {victim} (" in said
    ranks[victim].kill()
    ranks[victim].wait()
    steps = events("run", "checkpointed")[-1]["steps"]
    cli(f"kgtrain train --resume run --num_proc 1 --steps {steps + 100}")
    assert events("run", "started")[-1]["first"] >= steps > 0


@pytest.mark.slow
def test_the_rank_with_the_data_leads_and_a_signal_to_another_saves(rank):
    Path("bare").mkdir()
    ranks = [rank(0, 2, ENDLESS, cwd="bare"), rank(1, 2, ENDLESS)]
    wait_for(ranks[1], "Training for")
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in ranks[0].net_connections()}
    assert addresses == {"127.0.0.1"}
    ranks[0].terminate()
    assert "ranks of: kgtrain train --resume run" in ending(
        ranks[1], 143
    ) and "interrupted" in ending(ranks[0], 143)
    assert Path("run/model").exists() and not any(Path("bare").iterdir())


@pytest.mark.slow
def test_the_furthest_checkpoint_leads_though_it_is_older_and_has_no_data(cli, rank):
    cli(f"kgtrain train graph --output early {FLAGS} --steps 10")
    shutil.copytree("early", "bare/run")
    cli("kgtrain train --resume bare/run --steps 20")
    shutil.copytree("early", "run", copy_function=shutil.copyfile)
    line = "train graph --resume run --steps 30"
    for process in [rank(0, 2, line), rank(1, 2, line, cwd="bare")]:
        ending(process, 0)
    assert events("bare/run", "started")[-1]["first"] == 20 and len(events("run", "started")) == 1


def test_a_platforms_variables_for_one_process_change_nothing(cli, monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "", "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    assert "num_proc = 2\n" in cli("kgtrain train sample --dry_run --num_proc 2").out


@pytest.mark.slow
@pytest.mark.parametrize(
    "what", ["value of lr", "value of overwrite", "data", "version of kgtrain"]
)
def test_ranks_that_differ_are_refused(rank, what):
    shutil.copytree("graph", "other/graph")
    if what == "data":
        write_splits(Path("other/graph"), test=random_triples(9, 40, 3, 2))
    if what == "version of kgtrain":
        (package_copy("other") / "patch.py").write_text("# changed\n")
    other = ENDLESS + {"value of lr": " --lr 0.2", "value of overwrite": " --overwrite"}.get(
        what, ""
    )
    for process in [rank(0, 2, ENDLESS), rank(1, 2, other, cwd="other")]:
        assert f"the ranks differ in their {what}: rank 0" in ending(process)
    assert not Path("run").exists()


def test_the_leads_refusal_reaches_every_rank(rank):
    Path("graph/train.tsv").write_text("a\tr\tb\nb\tr\tc\none\tfield\n")
    for process in [rank(k, 2, ENDLESS) for k in range(2)]:
        assert "train.tsv, line 3: expected 3 fields" in ending(process)


STALLED = """
import os, time
from torch.distributed import HashStore
from kgtrain.distributed import peers

class Stalled:
    def __getattr__(self, name):
        time.sleep(max(0, until - time.monotonic()))
        return getattr(store, name)

store, until = HashStore(), time.monotonic() + peers._LEAVE_SECONDS + 1
lead, other = (
    peers.PeerMonitor(own, "here", rank, ["first", "second"], 60, 60)
    for rank, own in enumerate([store, Stalled()])
)
lead.leave(OSError("no data"))
print(other.alarm.cause, flush=True)
os._exit(0)
"""


def test_a_rank_that_fails_keeps_the_store_up_for_one_that_is_slow_to_hear(start):
    Path("stalled.py").write_text(STALLED)
    assert "first failed: no data" in ending(start("stalled.py"), 0)


# A job that does nothing, in which one thread is held back as a busy host might hold it.
DELAYED = """
import os, signal, sys, time
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
from torch.distributed import PrefixStore
from kgtrain.core.errors import KgtrainError
from kgtrain.distributed import peers
from kgtrain.distributed.cluster import Cluster, RankInfo
from kgtrain.distributed.peers import PeerMonitor
from kgtrain.distributed.watchdog import Alarm

def delay(owner, name, rank, wait):
    method = getattr(owner, name)
    if os.environ["RANK"] == str(rank):
        setattr(owner, name, lambda *arguments: (wait(), method(*arguments))[1])

def until_rank_0_has_beaten():
    seen = set()
    while len(seen) < 5 and not monitor.alarm.cause:
        seen.add(cluster._store.get("heartbeat 0"))
        time.sleep(0.05)

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

match sys.argv[1]:
    case "first_heartbeat":
        delay(PeerMonitor, "_listen", 0, lambda: time.sleep(1))
        delay(Cluster, "group", 1, lambda: time.sleep(0.3))
    case "joining":
        delay(Cluster, "group", 1, until_rank_0_has_beaten)
    case "hearing":  # for longer than a rank that fails would wait
        peers._LEAVE_SECONDS = peers._HEAR_SECONDS = 0
        delay(PrefixStore, "get", 1, lambda: time.sleep(1))
    case "leaving":  # until rank 0 has gone, with the store
        delay(PrefixStore, "add", 1, lambda: time.sleep(0.5))
        delay(Alarm, "check", 1, lambda: monitor._is_done and monitor._left.wait())
    case "signal":  # which another rank passes on to the lead when the work is done
        delay(PeerMonitor, "finish", 0, lambda: signal.raise_signal(signal.SIGTERM))
    case "frozen_before_the_end":
        delay(PeerMonitor, "finish", 2, freeze)
    case "frozen_after_the_end":
        delay(PrefixStore, "add", 2, freeze)

cluster = Cluster(RankInfo({"peer_timeout": 10}, None, [], None))
monitor = cluster._monitor
try:
    with cluster.group():
        pass
except KgtrainError as error:
    print(error, flush=True)
    os._exit(1)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("what", ["first_heartbeat", "joining", "hearing", "leaving", "signal"])
def test_a_job_succeeds_whichever_thread_is_late(rank, what):
    Path("delayed.py").write_text(DELAYED)
    for process in [rank(k, 2, what, "delayed.py") for k in range(2)]:
        assert ending(process, 0) == ""


@pytest.mark.slow
@pytest.mark.parametrize(("when", "status"), [("before", 1), ("after", 0)])
def test_a_rank_that_freezes_at_the_end_holds_up_no_other(rank, when, status):
    Path("delayed.py").write_text(DELAYED)
    *others, _ = [rank(k, 3, f"frozen_{when}_the_end", "delayed.py") for k in range(3)]
    for process in others:
        assert ending(process, status).startswith("rank 2 (") == bool(status)


IMPATIENT = """
from kgtrain.cli.main import main
from kgtrain.distributed import cluster
cluster._LEAST_SECONDS_TO_CONNECT = 0
main()
"""


@pytest.mark.slow
def test_a_rank_gives_up_on_a_store_that_is_frozen_before_all_have_met(rank, port):
    Path("impatient.py").write_text(IMPATIENT)
    with socket.create_server(("127.0.0.1", port)):  # which takes connections, and says nothing
        process = rank(1, 2, f"{ENDLESS} --peer_timeout 2 --hang_timeout 1", "impatient.py")
        assert f"port {port} of 127.0.0.1 has stopped answering" in ending(process)


def test_a_busy_port_is_named(rank, port):
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port} of 127.0.0.1 is busy" in ending(rank(0, 2, ENDLESS))


@pytest.mark.slow
def test_torchrun_restarts_a_job_from_its_checkpoint_but_takes_up_no_other_run(start, port):
    line = f"-m torch.distributed.run --master_addr 127.0.0.1 --master_port {port} "
    line += f"--nproc_per_node 2 --max_restarts 1 -m kgtrain {ENDLESS}"
    agent = start(f"{line} --overwrite")
    wait_for(agent, "checkpoint, in")
    agent.children()[1].kill()
    wait_for(agent, ", from step")
    time.sleep(0.5)
    agent.terminate()
    said = agent.communicate(timeout=PATIENCE)[0]
    assert events("run", "trained")[-1]["steps"] > events("run", "started")[1]["first"] > 0, said
    said = start(line).communicate(timeout=PATIENCE)[0]
    assert "run holds a run" in said and len(events("run", "started")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "worker 2 died of signal 9"), (signal.SIGSTOP, "worker 2 (process")],
)
def test_ranks_of_one_host_listen_on_loopback_and_end_together(tmp_path, number, message):
    flags = f"--sharded --num_proc 3 --async_update {HANG_FLAGS[number]}"
    with endless_run(tmp_path / "run", flags) as (lead, others):
        sockets = [s for p in [psutil.Process(lead.pid), *others] for s in p.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        others[1].send_signal(number)
        _, errors = lead.communicate(timeout=PATIENCE)
    assert lead.returncode == 1 and message in errors and "Traceback" not in errors
