"""A group of processes on torch.distributed."""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from kgtrain.arrays import Ids
from kgtrain.distributed.group import Group
from kgtrain.distributed.pulse import Pulse

_POLL = timedelta(seconds=0.2)  # a wait in C++ hears neither a signal nor an alarm
_VERDICT_SECONDS = 6


class Alarm:
    """Whoever watches the group leaves here what has gone wrong, and every collective raises it."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self.is_broken = False  # a connection is, so a process must have gone

    def check(self) -> None:
        if self.cause:
            raise self.cause from None

    def explain(self) -> None:
        """A closed connection says little, so give the watcher time to find the cause."""
        self.is_broken, deadline = True, time.monotonic() + _VERDICT_SECONDS
        while not self.cause and time.monotonic() < deadline:
            time.sleep(0.02)
        self.check()


class GlooGroup(Group):
    def __init__(
        self, rank: int, size: int, store: Any, interface: str, pulse: Pulse, alarm: Alarm
    ) -> None:
        super().__init__(pulse)
        self.rank, self.size, self._alarm = rank, size, alarm
        joining: Future[None] = Future()

        def join() -> None:
            try:
                # A long wait is a slow neighbour. A dead or hung one is the watcher's to notice.
                forever = timedelta(days=20)
                dist.init_process_group("gloo", None, forever, size, rank, store)
                joining.set_result(None)
            except Exception as error:
                joining.set_exception(error)

        with patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface):
            Thread(target=join, daemon=True).start()
            self._await(joining.done, lambda: joining.result(_POLL.total_seconds()))

    @classmethod
    def local(cls, rank: int, size: int, rendezvous: Path, pulse: Pulse, alarm: Alarm) -> Self:
        """A TCP store would listen on every address. A file and the loopback interface do not."""
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return cls(rank, size, dist.FileStore(str(rendezvous), size), loopback, pulse, alarm)

    def barrier(self) -> None:
        self._finish(dist.barrier(async_op=True))

    def start_sum(self, values: Ids) -> Callable[[], None]:
        work = dist.all_reduce(torch.from_numpy(values), async_op=True)
        return lambda: self._finish(work)

    def broadcast(self, values: np.ndarray) -> None:
        self._finish(dist.broadcast(_bytes(values), 0, async_op=True))

    def exchange(self, outgoing: np.ndarray, sent: Ids, incoming: np.ndarray, due: Ids) -> None:
        row = outgoing.itemsize * int(np.prod(outgoing.shape[1:]))
        sizes = (due * row).tolist(), (sent * row).tolist()
        self._finish(
            dist.all_to_all_single(_bytes(incoming), _bytes(outgoing), *sizes, async_op=True)
        )

    def close(self) -> None:
        dist.destroy_process_group()

    def _finish(self, work: Any) -> None:
        self._await(work.is_completed, lambda: work.wait(_POLL))

    def _await(self, is_done: Callable[[], bool], wait: Callable[[], object]) -> None:
        with self.pulse.waiting():
            while not is_done():
                self._alarm.check()
                with suppress(RuntimeError, TimeoutError):  # a true failure comes again below
                    wait()
            try:
                wait()
            except RuntimeError:
                self._alarm.explain()
                raise


def _bytes(array: np.ndarray) -> torch.Tensor:
    """The memory of a contiguous array. gloo lacks some of NumPy's types."""
    return torch.from_numpy(array.reshape(-1, copy=False).view(np.uint8))
