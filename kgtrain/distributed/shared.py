"""Arrays that the workers of one host share."""

import math
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kgtrain.system import IS_WINDOWS, Handed


class SharedArray:
    """An array in a nameless file. Given to a starting process, it is mapped there, not copied.

    Having no name, it leaves nothing behind when a job is killed. Nor does it lie in /dev/shm,
    whose size a container may limit.
    """

    def __init__(
        self,
        descriptor: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        header: int = 0,
        is_private: bool = False,
    ) -> None:
        """A file with a `header`, of so many bytes, is a .npy file, and is only read."""
        self._descriptor, self._header = descriptor, header
        weakref.finalize(self, os.close, descriptor)
        access = mmap.ACCESS_READ if header else mmap.ACCESS_WRITE
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY if is_private else access)
        self.array: NDArray[Any] = np.ndarray(shape, dtype, mapping, header)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """It stays as it is if the file is then replaced, which on Windows takes a copy."""
        array = np.lib.format.open_memmap(path, mode="r")
        if IS_WINDOWS or not array.flags.c_contiguous:
            return cls.copy_of(array)
        return cls(os.open(path, os.O_RDONLY), array.shape, array.dtype, array.offset)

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

    def private(self) -> Self:
        """A copy that costs only the pages written to it. The original must stand still."""
        shape, dtype = self.array.shape, self.array.dtype
        return type(self)(os.dup(self._descriptor), shape, dtype, self._header, is_private=True)

    def __reduce__(self) -> tuple[Any, ...]:
        handle = Handed(self._descriptor)
        return _attach, (handle, self.array.shape, self.array.dtype, self._header)


def _attach(handle: Handed, shape: tuple[int, ...], dtype: DTypeLike, header: int) -> SharedArray:
    return SharedArray(handle.descriptor(), shape, dtype, header)
