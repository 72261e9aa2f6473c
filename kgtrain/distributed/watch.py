"""Ranks on different hosts watch each other through the launcher's store, and end together."""

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Thread
from typing import Any

import numpy as np

from kgtrain.core.errors import Interrupted, KgtrainError
from kgtrain.distributed.gloo import Alarm
from kgtrain.distributed.group import Heartbeat

_BEAT_SECONDS = 0.25
_SUSPECT_SECONDS = 2.0  # of silence, that are enough once a connection has closed
_LEAVE_SECONDS = 3.0  # for a rank to tidy up, and for the others to hear why it ends


class Watch:
    """`lead` may go without progress, since it alone reads the data and writes the files."""

    def __init__(
        self,
        store: Any,
        place: str,
        rank: int,
        names: Sequence[str],
        timeout: float,
        hang_timeout: float,
    ) -> None:
        self._store, self._place, self._rank, self._names = store, place, rank, names
        self._timeout, self._hang_timeout = timeout, hang_timeout
        self._progress = np.zeros(1, np.int64)
        self.heartbeat, self.alarm = Heartbeat(self._progress), Alarm()
        self.lead: int | None = None
        self.signal = 0  # that this rank has heard, for the lead to act on
        self._verdict: list[Any] | None = None  # this rank's own: [message, signal]
        self._answered, self._left = time.monotonic(), Event()
        for target in (self._listen, self._enforce):
            Thread(target=target, daemon=True).start()

    def leave(self, cause: BaseException | None) -> None:
        """Tell the others why this rank ends, and keep the store up until they have heard."""
        if cause is None or isinstance(cause, Interrupted):
            self._verdict = ["", cause.signal if cause else 0]
        else:
            text = str(cause) if isinstance(cause, KgtrainError | OSError) else repr(cause)
            self._verdict = [f"{self._names[self._rank]} failed: {text}", 0]
        self._left.wait(_LEAVE_SECONDS)

    def _listen(self) -> None:
        try:
            self._rounds()
            self._store.add("left", 1)
            while self._store.add("left", 0) < len(self._names):
                time.sleep(_BEAT_SECONDS / 5)
        except RuntimeError:
            self._sound(KgtrainError(f"{self._store_name} is gone: its connection has closed"))
        self._left.set()

    @property
    def _store_name(self) -> str:
        return f"the job's store at {self._place}, on the host of {self._names[0]},"

    def _rounds(self) -> None:
        """Until any rank has come to a verdict. The first one stands."""
        keys = [f"beat {rank}" for rank in range(len(self._names))]
        for key in keys if self._rank == 0 else ():
            self._store.compare_set(key, "", "[0, 0, 0]")
        seen, tick, is_passed_on = np.zeros((len(keys), 2), np.int64), 0, False
        silences = np.zeros((len(keys), 2))  # of each rank's watch, and of its work
        while not self._store.check(["verdict"]):
            self.heartbeat.beat_if_waiting()
            tick += 1
            self._store.set(
                keys[self._rank], json.dumps([tick, int(self._progress[0]), self.signal])
            )
            beats = np.array([json.loads(beat) for beat in self._store.multi_get(keys)])
            before, self._answered = self._answered, time.monotonic()
            # A longer gap means that this process was asleep, or cut off itself.
            silences += min(self._answered - before, 4 * _BEAT_SECONDS)
            silences[beats[:, :2] != seen], seen = 0, beats[:, :2]
            if self._rank == self.lead and beats[:, 2].any() and not is_passed_on:
                is_passed_on = True
                os.kill(os.getpid(), signal.SIGTERM)
            if verdict := self._verdict or self._judge(silences):
                self._store.compare_set("verdict", "", json.dumps(verdict))
            else:
                time.sleep(_BEAT_SECONDS)
        message, number = json.loads(self._store.get("verdict"))
        if message or number:
            self._sound(KgtrainError(message) if message else Interrupted(number))
        self._answered = float("inf")

    def _judge(self, silences: np.ndarray) -> list[Any] | None:
        silent, unused = silences.T.copy()
        if self.lead is not None:
            unused[self.lead] = 0
        if silent.max() > self._timeout:
            cause = f"has been silent for {self._timeout:g} s (--peer_timeout)"
            return [f"{self._names[silent.argmax()]} is lost, or the link to it: it {cause}", 0]
        if self.alarm.is_broken and silent.max() > _SUSPECT_SECONDS:
            return [f"{self._names[silent.argmax()]} is lost: its connections have closed", 0]
        if unused.max() > self._hang_timeout:
            cause = f"it has made no progress for {self._hang_timeout:g} s (--hang_timeout)"
            return [f"{self._names[unused.argmax()]} hangs: {cause}", 0]
        return None

    def _sound(self, cause: BaseException) -> None:
        self.alarm.ring(self.alarm.cause or cause)

    def _enforce(self) -> None:
        """Over a cut link the other thread never returns. Nor may the main one, from long work."""
        silence, answered = 0.0, self._answered
        while not self.alarm.cause:
            time.sleep(_BEAT_SECONDS)
            is_answered = answered != self._answered or answered == float("inf")
            silence, answered = 0 if is_answered else silence + _BEAT_SECONDS, self._answered
            if silence > self._timeout:
                self._sound(
                    KgtrainError(
                        f"{self._store_name} is lost, or the link to it: it has been silent for "
                        f"{self._timeout:g} s (--peer_timeout)"
                    )
                )
                self._left.set()
        time.sleep(_LEAVE_SECONDS + 1)
        cause = self.alarm.cause
        with suppress(OSError):
            print(f"kgtrain: error: {cause}", file=sys.stderr, flush=True)
        os._exit(128 + cause.signal if isinstance(cause, Interrupted) else 1)
