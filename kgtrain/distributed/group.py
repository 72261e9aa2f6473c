"""The workers of a job, as each of them sees the others."""

import os
import sys
from datetime import timedelta
from pathlib import Path

from kgtrain.arrays import Ids


class Group:
    """A lone worker, who always agrees."""

    rank = 0
    size = 1

    def barrier(self) -> None:
        """Wait until every worker is here."""

    def sum(self, values: Ids) -> None:
        """Replace `values` by their sum over the workers."""

    def close(self) -> None:
        pass


class LocalGroup(Group):
    """Processes of one host, on torch.distributed."""

    def __init__(self, rank: int, size: int, rendezvous: Path) -> None:
        import torch.distributed

        self.rank, self.size = rank, size
        self._torch = torch
        # A TCP store would listen on every address. A file and the loopback interface do not.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.distributed.init_process_group(
            "gloo",
            store=torch.distributed.FileStore(str(rendezvous), size),
            rank=rank,
            world_size=size,
            # A long wait is a slow neighbour. A dead one is the supervisor's to notice.
            timeout=timedelta(days=20),
        )

    def barrier(self) -> None:
        self._torch.distributed.barrier()

    def sum(self, values: Ids) -> None:
        self._torch.distributed.all_reduce(self._torch.from_numpy(values))

    def close(self) -> None:
        self._torch.distributed.destroy_process_group()
