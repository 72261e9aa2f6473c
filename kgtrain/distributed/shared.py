"""Arrays that the workers of one host share."""

import math
import mmap
import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray


class SharedArray:
    """An array in a nameless file. Given to a starting process, it is mapped there, not copied.

    Having no name, it leaves nothing behind when a job is killed. Nor does it lie in /dev/shm,
    whose size a container may limit.
    """

    def __init__(self, descriptor: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.array: NDArray[Any] = np.ndarray(shape, dtype, mmap.mmap(descriptor, 0))

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("kgtrain")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, max(1, math.prod(shape) * np.dtype(dtype).itemsize))
        return cls(descriptor, shape, dtype)

    @classmethod
    def copy_of(cls, values: NDArray[Any]) -> Self:
        shared = cls.zeros(values.shape, values.dtype)
        shared.array[...] = values
        return shared

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (reduction.DupFd(self._descriptor), self.array.shape, self.array.dtype)


def _attach(handle: Any, shape: tuple[int, ...], dtype: DTypeLike) -> SharedArray:
    return SharedArray(handle.detach(), shape, dtype)
