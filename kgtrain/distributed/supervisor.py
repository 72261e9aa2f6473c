"""Starts a job's workers, relays their reports, and ends them all when one fails."""

import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

import numpy as np

from kgtrain.core import launcher
from kgtrain.core.arrays import SharedArray
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.system import collect_rarely, environment, signals_blocked
from kgtrain.distributed.events import Event, Failed, Logged, Report, from_json
from kgtrain.distributed.group import Group
from kgtrain.distributed.watchdog import (
    HEARTBEAT_SECONDS,
    HUNG,
    Alarm,
    Heartbeat,
    Watchdog,
    describe,
    exit_status,
)

# A lost worker breaks its neighbours' collectives. This long is left for the cause to arrive.
_GRACE_SECONDS = 1.0
_EXIT = ""  # in place of a method's name
_STARTING = threading.Lock()  # a start changes what all threads share, and puts it back


class Job(Protocol):
    """What each worker does. It is copied to them, so large arrays must be shared ones."""

    def run(self, group: Group, report: Report) -> None: ...


def run_job(job: Job, workers: int, hang_timeout: float, report: Report) -> None:
    """Return when every worker has done the job."""
    with worker_pool(job, workers, hang_timeout) as call:
        call("run", report)


@contextmanager
def worker_pool(
    job: object, workers: int, hang_timeout: float
) -> Iterator[Callable[[str, Report], None]]:
    """Yields a function that has every worker run a method of its job, such as `Job.run`.

    The workers and their copies of the job last between calls. A lone worker is this process.
    """
    if workers == 1:
        group = Group()
        yield lambda method, report: getattr(job, method)(group, report)
        return
    with _started(job, range(workers), hang_timeout) as supervisor:
        yield supervisor.call
        supervisor.call(_EXIT)


@contextmanager
def leading(job: Job, workers: int, hang_timeout: float) -> Iterator[Group]:
    """A group of which this process is the first worker, while the others do the job.

    When one of them fails, the next collective raises the cause.
    """
    from kgtrain.distributed.gloo import GlooGroup

    alarm = Alarm()
    with ExitStack() as closing, _started(job, range(1, workers), hang_timeout) as supervisor:

        def watch() -> None:
            try:
                supervisor.call("run")
                supervisor.call(_EXIT)
            except Exception as cause:
                alarm.ring(cause)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            group = GlooGroup.local(0, workers, supervisor.rendezvous, Heartbeat(), alarm)
            closing.callback(group.close)
            group.barrier()
            yield group
            group.barrier()
            closing.close()  # with the others, since NCCL may wait for them
        finally:
            alarm.on_ring()  # or else without them
            supervisor.kill()
            watcher.join()


@dataclass
class _Supervisor:
    rendezvous: Path
    heartbeats: SharedArray  # (world size,)
    hang_timeout: float
    workers: dict[Connection, tuple[int, BaseProcess]] = field(default_factory=dict)  # with ranks
    logged: set[Logged] = field(default_factory=set)  # workers tend to have the same to say

    def call(self, method: str, report: Report = lambda _: None) -> None:
        """Relay the workers' events until each has returned from the method, or has ended."""
        busy, watchdog = dict(self.workers), Watchdog(self.hang_timeout, HUNG)
        crash, deadline = None, math.inf
        for pipe in busy:
            _send(pipe, method)
        while busy and time.monotonic() < deadline:
            ready, counts = wait(list(busy), _GRACE_SECONDS), self.heartbeats.array.tolist()
            named = {f"{p.name} (process {p.pid})": counts[rank] for rank, p in busy.values()}
            if fault := watchdog.check(named):
                raise KgtrainError(fault)
            for pipe in [each for each in busy if each in ready]:
                match _receive(pipe, worker := busy[pipe][1]):
                    case None:
                        del busy[pipe]
                    case Logged() as event:
                        if event not in self.logged:
                            log.log(event.level, event.message)
                        self.logged.add(event)
                    case Failed(message, expected=True):
                        raise KgtrainError(message)
                    case Failed(message):
                        crash = crash or RuntimeError(f"{worker.name} failed:\n{message}")
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                    case event:
                        report(event)
                        if event.is_awaited:
                            _send(pipe, "")
        if crash:
            raise crash

    def kill(self) -> None:
        for _, worker in self.workers.values():
            worker.kill()


def _send(pipe: Connection, text: str) -> None:
    with suppress(ConnectionError):  # the other side's death shows elsewhere
        pipe.send_bytes(text.encode())


def _receive(pipe: Connection, worker: BaseProcess) -> Event | None:
    """None if the worker has returned, or has ended well."""
    try:
        return from_json(text) if (text := pipe.recv_bytes()) else None
    except (EOFError, OSError):
        worker.join()
    if worker.exitcode:
        raise KgtrainError(f"{worker.name} {describe(exit_status(worker.exitcode))}")
    return None


@contextmanager
def _started(job: object, ranks: range, hang_timeout: float) -> Iterator[_Supervisor]:
    """The last workers of a group."""
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    heartbeats = SharedArray.zeros((ranks.stop,), np.int64)
    with tempfile.TemporaryDirectory(prefix="kgtrain-", ignore_cleanup_errors=True) as folder:
        supervisor = _Supervisor(Path(folder, "rendezvous"), heartbeats, hang_timeout)
        try:
            for rank in ranks:
                ours, theirs = context.Pipe()
                arguments = job, rank, heartbeats, supervisor.rendezvous, theirs
                process = context.Process(target=_work, args=arguments, name=f"worker {rank}")
                with theirs, _STARTING, _quiet_start():
                    process.start()
                    supervisor.workers[ours] = rank, process
            yield supervisor
        finally:
            supervisor.kill()
            for pipe, (_, worker) in supervisor.workers.items():
                worker.join()
                pipe.close()


@contextmanager
def _quiet_start() -> Iterator[None]:
    """A child started in here neither runs the caller's script again nor hears a signal to stop."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    method = multiprocessing.get_start_method(allow_none=True)  # which a start would fix for good
    try:
        # NumPy's BLAS is not used, but would start a thread for each core in each worker.
        with signals_blocked(), environment(OPENBLAS_NUM_THREADS="1"):
            yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)


def _work(job: object, rank: int, counts: SharedArray, rendezvous: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it
    collect_rarely()
    heartbeat, folder = Heartbeat(counts.array[rank : rank + 1]), rendezvous.parent
    threading.Thread(target=_live_with_parent, args=(heartbeat, folder), daemon=True).start()

    def answer() -> str:
        # If the parent is gone, the thread above ends this process.
        with suppress(ConnectionError, EOFError), heartbeat.waiting():
            return pipe.recv_bytes().decode()
        return _EXIT

    def report(event: Event) -> None:
        with heartbeat.waiting():
            _send(pipe, event.to_json())
        if event.is_awaited:
            answer()

    def forward(record: logging.LogRecord) -> bool:
        report(Logged(record.levelno, record.getMessage()))
        return False

    launcher.worker_number = rank
    log.addFilter(forward)
    log.setLevel(logging.DEBUG)  # the parent's level decides
    try:
        from kgtrain.distributed.gloo import GlooGroup

        group = GlooGroup.local(rank, len(counts.array), rendezvous, heartbeat, Alarm())
        group.barrier()
        shutil.rmtree(folder, ignore_errors=True)  # now, since a killed run could not
        for method in iter(answer, _EXIT):
            getattr(job, method)(group, report)
            _send(pipe, "")
        group.barrier()  # none leaves while another still waits for its part of a collective
        group.close()
    except KgtrainError as error:
        report(Failed(str(error), expected=True))
    except Exception:
        report(Failed(traceback.format_exc(), expected=False))
    os._exit(0)  # nothing is left to flush, and unloading PyTorch takes a second


def _live_with_parent(heartbeat: Heartbeat, folder: Path) -> None:
    if parent := multiprocessing.parent_process():
        while parent.is_alive():
            heartbeat.beat_if_waiting()
            parent.join(HEARTBEAT_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
