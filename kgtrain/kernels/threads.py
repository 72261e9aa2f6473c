"""A worker's threads, and the floating-point mode that they share."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")


class Threads:
    """Runs jobs side by side, the first on the calling thread. Kernels release the GIL."""

    def __init__(self, count: int) -> None:
        self.count = count
        # Started on first use. They inherit their starter's handling of denormals, and end when
        # this object is collected.
        self._pool = ThreadPoolExecutor(max(count - 1, 1), thread_name_prefix="kgtrain")

    def map(self, job: Callable[[A], R], arguments: Sequence[A]) -> list[R]:
        others = [self._pool.submit(job, argument) for argument in arguments[1:]]
        return [job(arguments[0]), *(other.result() for other in others)]
