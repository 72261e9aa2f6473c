"""Runs torchrun on one host of a job, for as long as the launcher's heartbeat lasts.

torchrun starts, restarts and ends the ranks. It cannot tell that its launcher has gone, name a
host that does not come, keep to loopback, or take its ranks along when it is killed.
"""

import ctypes
import json
import logging
import os
import select
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import RLock, Thread
from typing import IO, NamedTuple, NoReturn

import psutil

from kgtrain.core.errors import require
from kgtrain.core.system import SIGNALS, signals_handled
from kgtrain.distributed.watchdog import (
    HEARTBEAT_SECONDS,
    LOST,
    Watchdog,
    describe,
    exit_status,
    root_causes,
)

GO_ON, STOP, KILL = b".", b"s", b"k"  # each of the launcher's heartbeats is one of these orders
_SET_PDEATHSIG = 1


class JobSpec(NamedTuple):
    hosts: Sequence[str]
    port: int  # of the rendezvous, on the first host
    ranks_per_host: int
    max_restarts: int
    stop_timeout: float
    peer_timeout: float
    hang_timeout: float

    def arguments(self, host: int, module: Sequence[str]) -> list[str]:
        """Python's, to start the agent of a host whose ranks run `python -m` on `module`."""
        spec = json.dumps(self._asdict())
        return ["-P", "-m", "kgtrain.distributed.agent", str(host), spec, *module]


class _Agent:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._exiting, self._relays = spec, RLock(), []
        for descriptor in (1, 2):  # which the ranks inherit
            source, sink = os.pipe()
            self._relays.append(relay(os.fdopen(source, "rb"), os.dup(descriptor)))
            os.dup2(sink, descriptor)
            os.close(sink)

    def run(self, host: int, module: Sequence[str]) -> NoReturn:
        with signals_handled(self._stop):
            Thread(target=self._obey, daemon=True).start()
            try:
                self._exit(_torchrun(self._spec, host, module))
            except Exception as error:
                say(f"error: {error}".splitlines()[0])
                self._exit({}, 1)

    def _obey(self) -> None:
        watchdog = Watchdog(self._spec.peer_timeout + 10, LOST)  # a cut link gives no end of file
        beats, order = 0, GO_ON
        while order == GO_ON and not (fault := watchdog.check({"the launcher": beats})):
            if select.select([0], [], [], HEARTBEAT_SECONDS)[0]:
                beats, order = beats + 1, os.read(0, 4096)[-1:]
        if ranks := _ranks():  # without any, torchrun may be waiting for a host, deaf to signals
            os.kill(os.getpid(), signal.SIGTERM)
        if fault:
            say(fault)
        while ranks and order != KILL:
            if not (order := os.read(0, 4096)[-1:]):
                return
        self._exit({}, 128 + signal.SIGTERM)

    def _stop(self, number: int, _: object) -> None:
        """torchrun's own handler would hide how the ranks end. This one also holds off restarts."""
        for each in SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        for rank in (ranks := _ranks()):
            with suppress(psutil.NoSuchProcess):
                rank.terminate()
        ended, alive = psutil.wait_procs(ranks, self._spec.stop_timeout)
        codes = {ranks[rank]: rank.returncode or 0 for rank in ended}
        self._exit(codes, 0 if ended and not alive else 128 + number)

    def _exit(self, returncodes: Mapping[str, int], otherwise: int = 0) -> NoReturn:
        """With the status of the rank that caused the end. No process is left."""
        self._exiting.acquire()  # for good, so that only one thread does this
        left = _ranks()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        statuses = {name: exit_status(code) for name, code in returncodes.items() if code}
        for name, status in (causes := root_causes(statuses)).items():
            if status != 1:  # with 1 it has given its own reason
                say(f"{name} {describe(status)}")
        for name in left.values():
            say(f"{name} had not stopped, and was killed")
        os.closerange(1, 3)
        for thread in self._relays:
            thread.join(2)  # behind a cut link, the output has nowhere to go
        os._exit([*causes.values(), *statuses.values(), otherwise][0])


def _ranks() -> dict[psutil.Process, str]:
    """Those that are running here, with their names."""
    ranks = {}
    for child in psutil.Process().children():
        with suppress(psutil.Error, KeyError):
            ranks[child] = f"rank {child.environ()['RANK']}"
    return ranks


def _torchrun(spec: JobSpec, host: int, module: Sequence[str]) -> dict[str, int]:
    """Returns the return codes of the ranks that failed."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    logging.disable()  # we name a fault, in one line
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from kgtrain.distributed.cluster import LOOPBACK, open_store

    # torchrun takes this store over. Its own would listen on every address, even for one host.
    address = spec.hosts[0] if len(spec.hosts) > 1 else LOOPBACK
    store = open_store(address, spec.port, host == 0, spec.peer_timeout)
    store.set(f"host {spec.hosts[host]}", "")
    deadline = time.monotonic() + spec.hang_timeout
    for name in spec.hosts:
        while not store.check([f"host {name}"]):
            late = f"has not come in {spec.hang_timeout:g} s (--hang_timeout)"
            require(time.monotonic() < deadline, f"host {name} {late}")
            time.sleep(HEARTBEAT_SECONDS / 5)
    # The working folder may hold a checkout, which must not stand in for the installed package.
    os.environ["PYTHONSAFEPATH"] = "1"
    flags = torchrun.parse_args([
        "--rdzv-backend=static",  # c10d would unpickle what its peers write
        f"--master-addr={address}", f"--master-port={spec.port}",
        f"--nnodes={len(spec.hosts)}", f"--node-rank={host}",
        f"--nproc-per-node={spec.ranks_per_host}", f"--max-restarts={spec.max_restarts}",
        f"--log-dir={os.devnull}", "--signals-to-handle=SIGQUIT", "--no-python", sys.executable,
    ])  # fmt: skip
    code = "from kgtrain.distributed.agent import exec_rank; exec_rank()"
    words = [word.replace("$", "$$") for word in module]  # torchrun takes each for a template
    flags.training_script_args = ["-c", code, str(os.getpid()), *words]
    try:
        torchrun.run(flags)
    except ChildFailedError as error:
        return {f"rank {rank}": failure.exitcode for rank, failure in error.failures.items()}
    return {}


def exec_rank() -> None:
    """Become a rank that, on Linux, is killed with its agent."""
    _, agent, *module = sys.argv
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() == int(agent):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the orders are for the agent
        os.execv(sys.executable, [sys.executable, "-u", "-m", *module])


def relay(source: IO[bytes], target: int, prefix: bytes = b"") -> Thread:
    """Pass lines on. A reader that has gone must not break a rank that is saving."""

    def copy() -> None:
        with source:
            for line in source:
                _write(target, prefix + line)

    (thread := Thread(target=copy, daemon=True)).start()
    return thread


def say(line: str) -> None:
    _write(2, os.fsencode(line + "\n"))


def _write(target: int, text: bytes) -> None:
    with suppress(OSError):
        while text:
            text = text[os.write(target, text) :]


if __name__ == "__main__":
    _Agent(JobSpec(**json.loads(sys.argv[2]))).run(int(sys.argv[1]), sys.argv[3:])
