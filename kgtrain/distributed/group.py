"""The workers of a job, as each of them sees the others."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kgtrain.arrays import Ids
from kgtrain.distributed.pulse import Pulse


class Group:
    """A lone worker, who always agrees."""

    rank = 0
    size = 1

    def __init__(self, pulse: Pulse | None = None) -> None:
        self.pulse = pulse or Pulse()

    def barrier(self) -> None:
        """Wait until every worker is here."""

    def sum(self, values: np.ndarray) -> None:
        """Replace `values` by their sum over the workers."""
        self.start_sum(values)()

    def start_sum(self, values: Ids) -> Callable[[], None]:
        """The same, in the background. `values` hold the sum once the result has been called."""
        return lambda: None

    def broadcast(self, values: np.ndarray) -> None:
        """Replace `values` by the first worker's."""

    def exchange(self, outgoing: np.ndarray, sent: Ids, incoming: np.ndarray, due: Ids) -> None:
        """Worker k gets the next `sent[k]` rows of `outgoing`, and fills `due[k]` of `incoming`."""
        incoming[...] = outgoing

    def link_devices(self, device: Any, timeout: float) -> None:
        """Prepare for exchanges between this `torch.device` and the other workers'."""

    def exchange_on_device(self, outgoing: Any, sent: Ids, incoming: Any, due: Ids) -> None:
        """`exchange` for tensors. It is queued on the device's current stream."""
        incoming.copy_(outgoing)

    def close(self) -> None:
        pass
