"""Watching processes that belong together: when one fails, or a signal comes, all must end."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from typing import IO

from kgtrain.core.system import SIGNALS

Process = subprocess.Popen[bytes]

STOP_TIMEOUT = 300.0
STOPPED = tuple(128 + number for number in SIGNALS)  # statuses of a job that saved and stopped
KILLED = 128 + 9  # by SIGKILL
SSH_FAILED = 255

_TICK = 0.05
_ECHO = 0.5  # a wrapper passes Ctrl-C to its child, which has had it from the terminal too
_LAST_WORDS = 3.0  # for the other ranks to name the cause of a failure, before they are stopped
_AFTER_FAULT = 10.0  # with a shard lost, there is no checkpoint to wait for


class Order(Enum):
    """What processes are to do. The values go from a launcher to its starters."""

    GO_ON = b"."
    STOP = b"s"
    KILL = b"k"


class ProcessWatch:
    def __init__(self, stop_timeout: float) -> None:
        self.heard = 0  # the first signal
        self.failures: dict[str, int] = {}  # statuses in order of time, up to an order to kill
        self._stop_timeout = stop_timeout
        self._heard_at = self._stop_at = self._kill_at = math.inf

    def stop(self, after: float = 0.0) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + after)
        self.kill(after + self._stop_timeout)

    def kill(self, after: float = 0.0) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + after)

    @property
    def order(self) -> Order:
        now = time.monotonic()
        if now >= self._kill_at:
            return Order.KILL
        return Order.STOP if now >= self._stop_at else Order.GO_ON

    def orders(self, processes: Mapping[str, Process]) -> Iterator[Order]:
        """The order that stands, many times a second, until all have ended."""
        running = dict(processes)
        while running:
            yield (order := self.order)
            time.sleep(_TICK)
            for name, process in list(running.items()):
                if (code := process.poll()) is not None:
                    del running[name]
                    if code and order is not Order.KILL:
                        self._fail(name, code if code > 0 else 128 - code)

    def _fail(self, name: str, status: int) -> None:
        self.failures[name] = status
        self.stop(_LAST_WORDS)
        if status not in (*STOPPED, SSH_FAILED):  # ranks may outlive a connection, and still save
            self.kill(_AFTER_FAULT)

    def causes(self) -> dict[str, int]:
        """The failures that the others follow from: a rank that loses a peer ends with 1."""
        faults = {name: code for name, code in self.failures.items() if code not in STOPPED}
        return {name: code for name, code in faults.items() if code != 1} or faults

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, self._hear))
            yield

    def _hear(self, number: int, _: object) -> None:
        if not self.heard:
            self.heard, self._heard_at = number, time.monotonic()
            self.stop()
        elif number == signal.SIGINT and time.monotonic() > self._heard_at + _ECHO:
            self.kill()


def describe(status: int) -> str:
    with suppress(ValueError):
        return f"was ended by {signal.Signals(status - 128).name}"
    return f"ended with status {status}"


def say(line: str) -> None:
    _write(2, os.fsencode(line + "\n"))


def relay(process: Process, label: str = "") -> list[threading.Thread]:
    """Pass its output on. A reader that has gone must not break a rank that is saving."""

    def copy(source: IO[bytes], target: int, prefix: bytes) -> None:
        with source:
            for line in source:
                _write(target, prefix + line)

    streams = (process.stdout, 1, b""), (process.stderr, 2, label.encode())
    threads = [threading.Thread(target=copy, args=each, daemon=True) for each in streams]
    for thread in threads:
        thread.start()
    return threads


def _write(target: int, text: bytes) -> None:
    with suppress(OSError):
        while text:
            text = text[os.write(target, text) :]
