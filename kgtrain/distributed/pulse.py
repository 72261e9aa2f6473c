"""The signs of life by which a worker that hangs is told from one that waits for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kgtrain.arrays import Ids


class Pulse:
    """Counts beats in `cell` (1,), which a supervisor may watch."""

    def __init__(self, cell: Ids | None = None) -> None:
        self._cell = np.zeros(1, np.int64) if cell is None else cell
        self._is_waiting = False

    def beat(self) -> None:
        """Some work has been done."""
        self._cell[0] += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for another process."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def beat_if_waiting(self) -> None:
        """For a second thread to call now and then, which it cannot in a frozen process."""
        if self._is_waiting:
            self.beat()
