"""Runs one host's part of a job, and ends it when its launcher says so or is gone."""

import argparse
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from kgtrain.cli.entry import command
from kgtrain.distributed.hosts.watch import (
    KILLED,
    Order,
    Process,
    ProcessWatch,
    describe,
    relay,
    say,
)

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_TORCHRUN = "torchrun"
_TORCHRUN_EXIT = 3.0  # seconds that it gets after its last worker


@dataclass(frozen=True)
class HostRanks:
    first: int
    count: int
    world_size: int
    address: str
    port: int

    def environments(self) -> dict[str, dict[str, object]]:
        shared = {
            "WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": self.count,
            "MASTER_ADDR": self.address if self.count < self.world_size else "127.0.0.1",
            "MASTER_PORT": self.port,
        }
        return {
            f"rank {rank}": {"RANK": rank, "LOCAL_RANK": rank - self.first, **shared}
            for rank in range(self.first, self.first + self.count)
        }

    def flags(self) -> list[str]:
        return ["--ranks", *map(str, vars(self).values())]


def run(
    module: Sequence[str], ranks: HostRanks | None, watch: ProcessWatch, silence: float = 0.0
) -> int:
    """Run `python -m` for each rank or, with none, once for torchrun. Returns an exit status.

    With `silence`, orders come on standard input, at most so many seconds apart.
    """
    _prctl(_SET_CHILD_SUBREAPER, 1)  # torchrun's workers would outlive it
    # Killed in turn, torchrun could not end its workers.
    orphaned = signal.SIGKILL if ranks else signal.SIGTERM
    processes: dict[str, Process] = {}
    with watch.listening():
        try:
            for name, values in (ranks.environments() if ranks else {_TORCHRUN: {}}).items():
                processes[name] = _start(module, values, orphaned)
            # Threads come last, since a fork beside them is not safe.
            relays = [thread for process in processes.values() for thread in relay(process)]
            if silence:
                threading.Thread(target=_obey, args=(watch, silence), daemon=True).start()
            last = _supervise(processes, watch)
        finally:
            _kill_descendants()
    for thread in relays:
        thread.join(2)  # behind a cut link, the output has nowhere to go
    return _status(watch, last)


def _start(module: Sequence[str], values: Mapping[str, object], orphaned: int) -> Process:
    # The working folder may hold a checkout, which must not stand in for the installed package.
    added = {"PYTHONSAFEPATH": "1", **{name: str(value) for name, value in values.items()}}
    return subprocess.Popen(
        [sys.executable, "-u", "-m", *module],
        env=os.environ | added,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=partial(_end_with, os.getpid(), orphaned),
    )


def _end_with(parent: int, number: int) -> None:
    _prctl(_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _obey(watch: ProcessWatch, silence: float) -> None:
    # Across a cut link, no end of file arrives.
    while (is_heard := select.select([0], [], [], silence)[0]) and (orders := os.read(0, 4096)):
        if Order.STOP.value in orders:
            watch.stop()
        if Order.KILL.value in orders:
            watch.kill()
    watch.stop()
    if not is_heard:
        say(f"the launcher has been silent for {silence:g} s, so the ranks are stopped")


def _supervise(processes: Mapping[str, Process], watch: ProcessWatch) -> Order:
    """Returns the last order that was carried out."""
    last = Order.GO_ON
    for order in watch.orders(processes):
        if order is not last:
            last = order
            for name, process in processes.items():
                if order is Order.STOP:
                    process.terminate()
                elif process.poll() is None:
                    process.kill()
                    say(f"{name} had not stopped, and was killed")
        # Across a cut link it waits for minutes, deaf to signals, and with nothing left to save.
        if order is Order.STOP and _TORCHRUN in processes and _is_idle(processes[_TORCHRUN]):
            watch.kill(_TORCHRUN_EXIT)
    return last


def _is_idle(torchrun: Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(torchrun.pid).children()
        return all(worker.status() == psutil.STATUS_ZOMBIE for worker in workers)
    return False


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _status(watch: ProcessWatch, last: Order) -> int:
    if last is Order.STOP and watch.failures == {_TORCHRUN: 1}:  # its answer to any signal
        return 128 + (watch.heard or signal.SIGTERM)
    if causes := watch.causes():
        for name, status in causes.items():
            if status != 1:  # with 1 it has given its own reason
                say(f"{name} {describe(status)}")
        return next(iter(causes.values()))
    if last is Order.KILL:
        return KILLED
    stopped = next(iter(watch.failures.values()), 0)
    return 128 + watch.heard if stopped and watch.heard else stopped


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}.starter", description=__doc__)
    parser.add_argument("--ranks", nargs=5, metavar=("FIRST", "COUNT", "OF", "ADDRESS", "PORT"))
    parser.add_argument("--silence", type=float, required=True)
    parser.add_argument("--stop_timeout", type=float, required=True)
    parser.add_argument("module", nargs="+", help="after --, with its arguments")
    flags, ranks = parser.parse_args(), None
    if flags.ranks:
        first, count, world_size, address, port = flags.ranks
        ranks = HostRanks(int(first), int(count), int(world_size), address, int(port))
    with command("kgtrain"):
        sys.exit(run(flags.module, ranks, ProcessWatch(flags.stop_timeout), flags.silence))


if __name__ == "__main__":
    main()
