"""A worker's working memory, which is laid out for the cache, and its threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from kgtrain.core.arrays import Floats

_LINE = 16  # floats in a cache line
A = TypeVar("A")
R = TypeVar("R")


def matrix(rows: int, columns: int) -> Floats:
    """Zeros whose rows start on cache lines, an odd number apart.

    At a power-of-two stride a column would fall into a handful of cache sets.
    """
    stride = (-(-columns // _LINE) | 1) * _LINE
    flat = np.zeros(rows * stride + _LINE, np.float32)
    start = -flat.ctypes.data // flat.itemsize % _LINE
    return flat[start : start + rows * stride].reshape(rows, stride)[:, :columns]


class Scratch:
    """A matrix of whatever shape is asked for, in memory that only ever grows."""

    def __init__(self) -> None:
        self._whole = self._view = matrix(0, 0)

    def __call__(self, rows: int, columns: int) -> Floats:
        if self._view.shape != (rows, columns):
            height, width = self._whole.shape
            if rows > height or columns > width:
                self._whole = matrix(max(rows, height), max(columns, width))
            self._view = self._whole[:rows, :columns]
        return self._view


class Threads:
    """Runs jobs side by side, the first on the calling thread. Kernels release the GIL."""

    def __init__(self, count: int) -> None:
        self.count, self.numbers = count, range(count)
        # Started on first use. They inherit their starter's handling of denormals, and end when
        # this object is collected.
        self._pool = ThreadPoolExecutor(max(count - 1, 1), thread_name_prefix="kgtrain")

    def map(self, job: Callable[[A], R], arguments: Sequence[A]) -> list[R]:
        others = [self._pool.submit(job, argument) for argument in arguments[1:]]
        return [job(arguments[0]), *(other.result() for other in others)]
