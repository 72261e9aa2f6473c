"""Ctrl-C, a scheduler's SIGTERM and a closed terminal, as a request to save and stop."""

import signal
import time
from contextlib import AbstractContextManager, suppress

import numpy as np

from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import Interrupted, log
from kgtrain.system import signals_handled

# A wrapper such as `timeout` passes one signal to its child, and again to the whole group.
_ECHO_SECONDS = 0.1


class Stop:
    """The parent hears the signals. Workers get a copy of this, and see what it heard."""

    def __init__(self) -> None:
        self._heard = SharedArray.zeros((1,), np.int64)
        self._is_held, self._since = False, 0.0

    def is_asked(self) -> bool:
        return bool(self._heard.array[0])

    def listening(self) -> AbstractContextManager[None]:
        """In here a signal raises `Interrupted`, at once unless it is held."""
        return signals_handled(self._hear)

    def hold(self) -> None:
        """From now on there is work to lose."""
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        if self.is_asked():
            raise Interrupted(int(self._heard.array[0]))

    def _hear(self, number: int, _: object) -> None:
        if not self.is_asked():
            self._heard.array[0], self._since = number, time.monotonic()
            if not self._is_held:
                raise Interrupted(number)
            with suppress(OSError, RuntimeError):  # the stream is gone, or in the middle of a line
                log.info("Saving, and then stopping. Ctrl-C again exits at once.")
        elif number == signal.SIGINT and time.monotonic() > self._since + _ECHO_SECONDS:
            raise Interrupted(number)
