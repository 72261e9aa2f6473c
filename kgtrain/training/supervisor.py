"""Starts a job's workers, relays their reports, and ends them all when one fails."""

import multiprocessing.resource_tracker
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
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol
from unittest.mock import patch

from kgtrain.distributed.group import Group, LocalGroup
from kgtrain.errors import KgtrainError
from kgtrain.training.events import Event, Failed, Report, from_json

# A lost worker breaks its neighbours' collectives. This long is left for the cause to arrive.
_GRACE_SECONDS = 1.0


class Job(Protocol):
    """What each worker does. It is copied to them, so large arrays must be shared ones."""

    def run(self, group: Group, report: Report) -> None: ...


def run_job(job: Job, workers: int, report: Report) -> None:
    """Return when every worker has done the job. A lone worker is this process."""
    if workers == 1:
        job.run(Group(), report)
        return
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    running: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="kgtrain-", ignore_cleanup_errors=True) as folder:
        try:
            for rank in range(workers):
                receiver, sender = context.Pipe(duplex=False)
                arguments = job, rank, workers, Path(folder), sender
                process = context.Process(target=_work, args=arguments, name=f"worker {rank}")
                with sender, _quiet_start():
                    process.start()
                    running[receiver] = process
            _relay(dict(running), report)
        finally:
            for child in running.values():
                child.kill()
            for receiver, child in running.items():
                child.join()
                receiver.close()


@contextmanager
def _quiet_start() -> Iterator[None]:
    """A child started in here neither runs the caller's script again nor hears Ctrl-C."""
    # Starting the tracker unblocks signals, so it must come first.
    multiprocessing.resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        # NumPy's BLAS is not used, but would start a thread for each core in each worker.
        with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
            yield
    finally:
        sys.modules["__main__"] = main
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _relay(running: dict[Connection, BaseProcess], report: Report) -> None:
    crash: RuntimeError | None = None
    deadline = 0.0
    while running and not (crash and time.monotonic() > deadline):
        ready = wait(list(running), _GRACE_SECONDS)
        for receiver in [each for each in running if each in ready]:
            process = running[receiver]
            try:
                event = from_json(receiver.recv_bytes())
            except (EOFError, OSError):
                del running[receiver]
                _check_exit(process)
                continue
            if not isinstance(event, Failed):
                report(event)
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
        cause = ", which often means that memory ran out" if -status == signal.SIGKILL else ""
        raise KgtrainError(
            f"{process.name} died of signal {-status} ({signal.strsignal(-status)}){cause}"
        )
    if status:
        raise KgtrainError(f"{process.name} ended with status {status}")


def _work(job: Job, rank: int, size: int, folder: Path, sender: Connection) -> None:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()

    def report(event: Event) -> None:
        with suppress(BrokenPipeError):  # the parent is gone, which the thread above handles
            sender.send_bytes(event.to_json().encode())

    try:
        group = LocalGroup(rank, size, folder / "rendezvous")
        job.run(group, report)
        group.barrier()  # none leaves while another still waits for its part of a collective
        group.close()
    except KgtrainError as error:
        report(Failed(str(error), expected=True))
    except Exception:
        report(Failed(traceback.format_exc(), expected=False))
    os._exit(0)  # nothing is left to flush, and unloading PyTorch takes a second


def _end_with_parent(folder: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
