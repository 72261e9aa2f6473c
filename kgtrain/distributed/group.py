"""The workers of a job, as each of them sees the others."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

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

    def sum(self, values: Ids) -> None:
        """Replace `values` by their sum over the workers."""
        self.start_sum(values)()

    def start_sum(self, values: Ids) -> Callable[[], None]:
        """The same, in the background. `values` hold the sum once the result has been called."""
        return lambda: None

    def close(self) -> None:
        pass


class LocalGroup(Group):
    """Processes of one host, on torch.distributed."""

    def __init__(self, rank: int, size: int, rendezvous: Path, pulse: Pulse) -> None:
        import torch.distributed

        super().__init__(pulse)
        self.rank, self.size = rank, size
        self._torch = torch
        # A TCP store would listen on every address. A file and the loopback interface do not.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        with pulse.waiting():
            torch.distributed.init_process_group(
                "gloo",
                store=torch.distributed.FileStore(str(rendezvous), size),
                rank=rank,
                world_size=size,
                # A long wait is a slow neighbour. A dead or hung one is the supervisor's to notice.
                timeout=timedelta(days=20),
            )

    def barrier(self) -> None:
        with self.pulse.waiting():
            self._torch.distributed.barrier()

    def start_sum(self, values: Ids) -> Callable[[], None]:
        work = self._torch.distributed.all_reduce(self._torch.from_numpy(values), async_op=True)

        def wait() -> None:
            with self.pulse.waiting():
                work.wait()

        return wait

    def close(self) -> None:
        self._torch.distributed.destroy_process_group()
