"""A group of processes on torch.distributed."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import Any, Self

import numpy as np
import psutil
import torch
import torch.distributed as dist

from kgtrain.core.arrays import Ids
from kgtrain.core.errors import KgtrainError
from kgtrain.core.system import environment
from kgtrain.distributed.group import Group
from kgtrain.distributed.watchdog import Alarm, Heartbeat

_POLL = timedelta(seconds=0.2)  # a wait in C++ hears neither a signal nor an alarm


def interface_of(address: str, remedy: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if address in (each.address for each in addresses):
            return name
    raise KgtrainError(f"no interface has the address {address}: {remedy}")


class GlooGroup(Group):
    def __init__(
        self, rank: int, size: int, store: Any, interface: str, heartbeat: Heartbeat, alarm: Alarm
    ) -> None:
        super().__init__(heartbeat)
        self.rank, self.size, self._alarm = rank, size, alarm
        self._interface = interface
        self._devices: Any = None
        self._closing = ExitStack()
        self._closing.enter_context(_without_preempting())
        joining: Future[None] = Future()

        def join() -> None:
            try:
                # A long wait is a slow neighbour. A dead or hung one is the watcher's to notice.
                forever = timedelta(days=20)
                dist.init_process_group("gloo", None, forever, size, rank, store)
                joining.set_result(None)
            except Exception as error:
                joining.set_exception(error)

        with environment(GLOO_SOCKET_IFNAME=interface):
            Thread(target=join, daemon=True).start()
            self._await(joining.done, lambda: joining.result(_POLL.total_seconds()))

    @classmethod
    def local(
        cls, rank: int, size: int, rendezvous: Path, heartbeat: Heartbeat, alarm: Alarm
    ) -> Self:
        """A TCP store would listen on every address. A file and the loopback interface do not."""
        path = str(rendezvous)
        if sys.platform == "linux":
            # The file is soon removed, but NCCL meets there later, so a descriptor keeps it. That
            # is never closed: the store writes there when it is collected, whenever that may be.
            path = f"/proc/self/fd/{os.open(rendezvous, os.O_RDWR | os.O_CREAT, 0o600)}"
        loopback = interface_of("127.0.0.1", "bring the loopback interface up")
        return cls(rank, size, dist.FileStore(path, size), loopback, heartbeat, alarm)

    def barrier(self) -> None:
        self._finish(dist.barrier(async_op=True))

    def start_sum(self, values: Ids) -> Callable[[], None]:
        work = dist.all_reduce(torch.from_numpy(values), async_op=True)
        return lambda: self._finish(work)

    def broadcast(self, values: np.ndarray) -> None:
        self._finish(dist.broadcast(_bytes(values), 0, async_op=True))

    def exchange(self, outgoing: np.ndarray, sent: Ids, incoming: np.ndarray, due: Ids) -> None:
        row = outgoing.itemsize * math.prod(outgoing.shape[1:])
        sizes = [row * n for n in due.tolist()], [row * n for n in sent.tolist()]
        self._finish(
            dist.all_to_all_single(_bytes(incoming), _bytes(outgoing), *sizes, async_op=True)
        )

    def link_devices(self, device: Any, timeout: float, is_shared: bool = False) -> None:
        """Through NCCL, whose own watchdog ends a process that waits for longer than `timeout`."""
        if self._devices is None:
            # NCCL refuses two ranks on one GPU.
            backend = "nccl" if device.type == "cuda" and not is_shared else "gloo"
            if backend == "nccl":  # which reads this at its first exchange
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._interface}")
            self.barrier()
            with environment(GLOO_SOCKET_IFNAME=self._interface):
                self._devices = dist.new_group(None, timedelta(seconds=timeout), backend)
            if backend == "nccl":  # whose exchange with a lost rank holds up the whole device
                self._alarm.on_ring = self._devices.abort

    def sum_on_device(self, values: Any) -> None:
        if self._devices is None:
            return super().sum_on_device(values)
        with self._on_devices():
            dist.all_reduce(values, group=self._devices)

    def exchange_on_device(self, outgoing: Any, sent: Ids, incoming: Any, due: Ids) -> None:
        with self._on_devices():
            dist.all_to_all_single(incoming, outgoing, due.tolist(), sent.tolist(), self._devices)

    @contextmanager
    def _on_devices(self) -> Iterator[None]:
        try:
            with self.heartbeat.waiting():
                yield
        except RuntimeError:
            self._alarm.explain()
            raise

    def close(self) -> None:
        with self._closing:
            dist.destroy_process_group()
            self._alarm.on_ring, self._devices = lambda: None, None

    def _finish(self, work: Any) -> None:
        self._await(work.is_completed, lambda: work.wait(_POLL))

    def _await(self, is_done: Callable[[], bool], wait: Callable[[], object]) -> None:
        self._alarm.check()  # an aborted exchange has left rubbish, which must not be saved
        with self.heartbeat.waiting():
            while not is_done():
                self._alarm.check()
                with suppress(RuntimeError, TimeoutError):  # a true failure comes again below
                    wait()
            try:
                wait()
            except RuntimeError:
                self._alarm.explain()
                raise


@contextmanager
def _without_preempting() -> Iterator[None]:
    """This thread, and those that it starts, wait their turn when they wake.

    With a rank on every core, each message would otherwise push a step off its core.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # only Linux has this, and a sandbox may refuse it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _bytes(array: np.ndarray) -> torch.Tensor:
    """The memory of a contiguous array. gloo lacks some of NumPy's types."""
    return torch.from_numpy(array.reshape(-1, copy=False).view(np.uint8))
