"""A group of threads, which stands in for processes where a test needs many groups."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from threading import Barrier, BrokenBarrierError

import numpy as np

from kgtrain.distributed.group import Group


class ThreadGroup(Group):
    def __init__(self, rank, board, gate):
        super().__init__()
        self.rank, self.size, self._board, self._gate = rank, len(board), board, gate

    def _all(self, kind, value):
        self._board[self.rank] = kind, value
        self.barrier()
        kinds, values = zip(*self._board, strict=True)
        self.barrier()
        assert set(kinds) == {kind}, "the ranks are at different collectives"
        return values

    def barrier(self):
        self._gate.wait()

    def start_sum(self, values):
        values[...] = np.sum(self._all("sum", values.copy()), axis=0)
        return lambda: None

    def broadcast(self, values):
        values[...] = self._all("broadcast", values.copy())[0]

    def exchange(self, outgoing, sent, incoming, due):
        parts = self._all("exchange", np.split(outgoing.copy(), sent.cumsum()[:-1]))
        assert [len(each[self.rank]) for each in parts] == due.tolist()
        incoming[...] = np.concatenate([each[self.rank] for each in parts])

    def exchange_on_device(self, outgoing, sent, incoming, due):
        self.exchange(outgoing.numpy(), sent, incoming.numpy(), due)


@contextmanager
def leading(job, size, hang_timeout=120):
    """As the supervisor's function of this name."""
    board, gate = [None] * size, Barrier(size, timeout=hang_timeout)

    def follow(rank):
        try:
            copy(job).run(ThreadGroup(rank, board, gate), None)
        except BrokenBarrierError:
            pass
        except BaseException:
            gate.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        others = [pool.submit(follow, rank) for rank in range(1, size)]
        try:
            yield ThreadGroup(0, board, gate)
        except BaseException:
            gate.abort()
            raise
        finally:
            for other in others:
                other.result()


def in_threads(size, work):
    """What `work` returns for each worker of a group."""
    board, gate = [None] * size, Barrier(size, timeout=120)

    def run(rank):
        try:
            return work(ThreadGroup(rank, board, gate))
        except BaseException:
            gate.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return [*pool.map(run, range(size))]
