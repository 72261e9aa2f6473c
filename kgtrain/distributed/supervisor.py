"""Starts a job's workers, relays their reports, and ends them all when one fails."""

import logging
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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

import numpy as np

from kgtrain.core import launcher
from kgtrain.core.arrays import Ids, SharedArray
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.system import collect_rarely, environment, signals_blocked
from kgtrain.distributed.events import Event, Failed, Logged, Report, from_json
from kgtrain.distributed.group import Group, Heartbeat

# A lost worker breaks its neighbours' collectives. This long is left for the cause to arrive.
_GRACE_SECONDS = 1.0
_BEAT_SECONDS = 0.2
_RENDEZVOUS = "rendezvous"
_STARTING = threading.Lock()  # a start changes what all threads share, and puts it back


class Job(Protocol):
    """What each worker does. It is copied to them, so large arrays must be shared ones."""

    def run(self, group: Group, report: Report) -> None: ...


def run_job(job: Job, workers: int, hang_timeout: float, report: Report) -> None:
    """Return when every worker has done the job. A lone worker is this process."""
    if workers == 1:
        job.run(Group(), report)
        return
    with _started(job, range(workers)) as (running, beats, _):
        _relay(running, _Watchdog([*running.values()], beats.array, hang_timeout), report)


@contextmanager
def leading(job: Job, workers: int, hang_timeout: float) -> Iterator[Group]:
    """A group of which this process is the first worker, while the others do the job.

    When one of them fails, the next collective raises the cause.
    """
    from kgtrain.distributed.gloo import Alarm, GlooGroup

    alarm = Alarm()
    with ExitStack() as closing, _started(job, range(1, workers)) as (running, beats, folder):

        def watch() -> None:
            try:
                watchdog = _Watchdog([*running.values()], beats.array[1:], hang_timeout)
                _relay(running, watchdog, lambda _: None)
            except Exception as cause:
                alarm.ring(cause)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            group = GlooGroup.local(0, workers, folder / _RENDEZVOUS, Heartbeat(), alarm)
            closing.callback(group.close)
            group.barrier()
            yield group
            group.barrier()
            closing.close()  # with the others, since NCCL may wait for them
        finally:
            alarm.on_ring()  # or else without them
            for process in running.values():
                process.kill()
            watcher.join()


@contextmanager
def _started(
    job: Job, ranks: range
) -> Iterator[tuple[dict[Connection, BaseProcess], SharedArray, Path]]:
    """The last workers of a group, with their pipes; the pulses of all; and where they meet."""
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    running: dict[Connection, BaseProcess] = {}
    beats = SharedArray.zeros((ranks.stop,), np.int64)
    with tempfile.TemporaryDirectory(prefix="kgtrain-", ignore_cleanup_errors=True) as folder:
        try:
            for rank in ranks:
                receiver, sender = context.Pipe()
                arguments = job, rank, beats, Path(folder), sender
                process = context.Process(target=_work, args=arguments, name=f"worker {rank}")
                with sender, _STARTING, _quiet_start():
                    process.start()
                    running[receiver] = process
            yield running, beats, Path(folder)
        finally:
            for child in running.values():
                child.kill()
            for receiver, child in running.items():
                child.join()
                receiver.close()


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


class _Watchdog:
    def __init__(self, workers: list[BaseProcess], beats: Ids, timeout: float) -> None:
        self._workers, self._beats, self._timeout = workers, beats, timeout
        self._seen, self._silences = beats.copy(), np.zeros(len(beats))
        self._looked = time.monotonic()

    def check(self) -> None:
        before, self._looked, beats = self._looked, time.monotonic(), self._beats.copy()
        # A longer gap means that this process was busy, or asleep with all the others.
        self._silences += min(self._looked - before, _GRACE_SECONDS)
        self._silences[beats != self._seen], self._seen = 0, beats
        for rank in np.flatnonzero(self._silences > self._timeout):
            if (worker := self._workers[rank]).is_alive():
                raise KgtrainError(
                    f"{worker.name} (process {worker.pid}) hangs: it has made no progress for "
                    f"{self._timeout:g} s (--hang_timeout)"
                )


def _relay(running: dict[Connection, BaseProcess], watchdog: _Watchdog, report: Report) -> None:
    crash: RuntimeError | None = None
    running, deadline, logged = dict(running), 0.0, set()
    while running and not (crash and time.monotonic() > deadline):
        ready = wait(list(running), _GRACE_SECONDS)
        watchdog.check()
        for receiver in [each for each in running if each in ready]:
            process = running[receiver]
            try:
                event = from_json(receiver.recv_bytes())
            except (EOFError, OSError):
                del running[receiver]
                _check_exit(process)
                continue
            if isinstance(event, Logged):
                if event not in logged:  # workers tend to have the same to say
                    log.log(event.level, event.message)
                logged.add(event)
            elif not isinstance(event, Failed):
                report(event)
                if event.is_awaited:
                    with suppress(ConnectionError):  # a worker's death shows at the next read
                        receiver.send_bytes(b"")
            elif event.expected:
                raise KgtrainError(event.message)
            elif not crash:
                crash = RuntimeError(f"{process.name} failed:\n{event.message}")
                deadline = time.monotonic() + _GRACE_SECONDS
    if crash:
        raise crash


def _check_exit(process: BaseProcess) -> None:
    process.join()
    status = process.exitcode or 0
    if status < 0:
        cause = ", which often means that memory ran out" if status == -9 else ""  # SIGKILL
        raise KgtrainError(
            f"{process.name} died of signal {-status} ({signal.strsignal(-status)}){cause}"
        )
    if status:
        raise KgtrainError(f"{process.name} ended with status {status}")


def _work(job: Job, rank: int, beats: SharedArray, folder: Path, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it
    collect_rarely()
    heartbeat = Heartbeat(beats.array[rank : rank + 1])
    threading.Thread(target=_live_with_parent, args=(heartbeat, folder), daemon=True).start()

    def report(event: Event) -> None:
        # If the parent is gone, the thread above ends this process.
        with suppress(ConnectionError, EOFError), heartbeat.waiting():
            sender.send_bytes(event.to_json().encode())
            if event.is_awaited:
                sender.recv_bytes()

    launcher.worker_number = rank
    log.addHandler(_Forwarder(report))
    log.setLevel(logging.INFO)  # the parent's level decides
    try:
        from kgtrain.distributed.gloo import Alarm, GlooGroup

        group = GlooGroup.local(rank, len(beats.array), folder / _RENDEZVOUS, heartbeat, Alarm())
        group.barrier()
        shutil.rmtree(folder, ignore_errors=True)  # now, since a killed run could not
        job.run(group, report)
        group.barrier()  # none leaves while another still waits for its part of a collective
        group.close()
    except KgtrainError as error:
        report(Failed(str(error), expected=True))
    except Exception:
        report(Failed(traceback.format_exc(), expected=False))
    os._exit(0)  # nothing is left to flush, and unloading PyTorch takes a second


class _Forwarder(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report(Logged(record.levelno, record.getMessage()))


def _live_with_parent(heartbeat: Heartbeat, folder: Path) -> None:
    if parent := multiprocessing.parent_process():
        while parent.is_alive():
            heartbeat.beat_if_waiting()
            parent.join(_BEAT_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
