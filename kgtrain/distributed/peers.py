"""Ranks send their heartbeats through the launcher's store, and so end together."""

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Thread
from typing import Any

from kgtrain.core.errors import Interrupted, KgtrainError
from kgtrain.distributed.watchdog import HEARTBEAT_SECONDS, HUNG, LOST, Alarm, Heartbeat, Watchdog

_SUSPECT_SECONDS = 2.0  # of silence, that are enough once a connection has closed
_LEAVE_SECONDS = 3.0  # for a rank to tidy up, and for the others to hear why it ends
_HEAR_SECONDS = 15.0  # more, while none is lost or hung: a busy host can stall a rank for seconds


class PeerMonitor:
    """No other thread may use the connection `store`.

    `lead` may go without progress, since it alone reads the data and writes the files.
    """

    def __init__(
        self,
        store: Any,
        place: str,
        rank: int,
        names: Sequence[str],
        peer_timeout: float,
        hang_timeout: float,
    ) -> None:
        self._store, self._rank, self._names = store, rank, names
        self._store_name = f"the job's store at {place}, on the host of {names[0]},"
        self._peer_timeout, self._hang_timeout = peer_timeout, hang_timeout
        self.heartbeat, self.alarm = Heartbeat(), Alarm()
        self.lead: int | None = None
        self.signal = 0  # that this rank has heard, for the lead to act on
        self._verdict: tuple[str, int] | None = None  # this rank's own: a message, or a signal
        self._rounds, self._is_done = 0, False
        self._decided, self._left = Event(), Event()
        self._has_fault = False  # a rank is lost or hung, and so may never hear the verdict
        for target in (self._listen, self._enforce):
            Thread(target=target, daemon=True).start()

    def finish(self) -> None:
        """Return when every rank has done its work, or raise what has kept one from it.

        A barrier would let one rank declare success while another still waits in it, unwatched.
        """
        self._is_done = True
        with self.heartbeat.waiting():
            while not self._decided.wait(HEARTBEAT_SECONDS):
                self.alarm.check()
        self.alarm.check()

    def leave(self, cause: BaseException | None) -> None:
        """Tell the others why this rank ends, and keep the store up until they have heard."""
        if cause is None:  # a rank that has not heard of the success would fail the job
            self._left.wait(self._peer_timeout)
            return
        if isinstance(cause, Interrupted):
            self._verdict = "", cause.signal
        else:
            text = str(cause) if isinstance(cause, KgtrainError | OSError) else repr(cause)
            self._verdict = f"{self._names[self._rank]} failed: {text}", 0
        if not self._left.wait(_LEAVE_SECONDS) and not self._has_fault:
            self._left.wait(_HEAR_SECONDS)

    def _listen(self) -> None:
        try:
            message, number = self._await_verdict()
            if message or number:
                self.alarm.ring(KgtrainError(message) if message else Interrupted(number))
            self._decided.set()
            self._store.add("left", 1)
            while self._store.add("left", 0) < len(self._names):
                time.sleep(HEARTBEAT_SECONDS / 5)
        except RuntimeError:
            if not self._decided.is_set():  # after the verdict, the store's host is free to end
                gone = f"{self._store_name} is gone: its connection has closed"
                self.alarm.ring(KgtrainError(gone))
        self._left.set()

    def _await_verdict(self) -> tuple[str, int]:
        """The first that any rank comes to stands. No message and no signal means success."""
        keys, is_passed_on = [f"heartbeat {rank}" for rank in range(len(self._names))], False
        for key in keys if self._rank == 0 else ():
            self._store.compare_set(key, "", "[0, 0, 0, false]")
        lost, hung = Watchdog(self._peer_timeout, LOST), Watchdog(self._hang_timeout, HUNG)
        closed = Watchdog(_SUSPECT_SECONDS, "is lost: its connections have closed")
        while not self._store.check(["verdict"]):
            self.heartbeat.beat_if_waiting()
            own = self._rounds + 1, self.heartbeat.cell[0], self.signal, self._is_done
            self._store.set(keys[self._rank], json.dumps(own))
            columns = zip(*map(json.loads, self._store.multi_get(keys)), strict=True)
            rounds, work, signals, done = (dict(zip(self._names, c, strict=True)) for c in columns)
            self._rounds += 1
            if self.lead is not None:
                del work[self._names[self.lead]]
            if self._rank == self.lead and any(signals.values()) and not is_passed_on:
                is_passed_on = True
                os.kill(os.getpid(), signal.SIGTERM)
            suspect = closed.check(rounds)
            fault = lost.check(rounds) or (self.alarm.is_broken and suspect) or hung.check(work)
            if fault:
                self._store.set("fault", "1")
            if self._verdict or fault or all(done.values()):
                verdict = self._verdict or (fault or "", 0)
                self._store.compare_set("verdict", "", json.dumps(verdict))
            else:
                time.sleep(HEARTBEAT_SECONDS)
        self._has_fault = self._store.check(["fault"])
        return json.loads(self._store.get("verdict"))

    def _enforce(self) -> None:
        """Over a cut link the other thread never returns. Nor may the main one, from long work."""
        watchdog = Watchdog(self._peer_timeout, LOST)
        while not (cause := self.alarm.cause):
            time.sleep(HEARTBEAT_SECONDS)
            fault = watchdog.check({self._store_name: self._rounds})
            if fault and not self._decided.is_set():
                self.alarm.ring(KgtrainError(fault))
                self._left.set()
        if not self._has_fault:
            self._left.wait(_HEAR_SECONDS)
        time.sleep(_LEAVE_SECONDS + 1)
        with suppress(OSError):
            sys.stderr.write(f"kgtrain: error: {cause}\n")  # whole, among ranks
        os._exit(128 + cause.signal if isinstance(cause, Interrupted) else 1)
