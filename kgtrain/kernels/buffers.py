"""Working memory that is allocated once and laid out for the cache."""

import numpy as np

from kgtrain.arrays import Floats

_LINE = 16  # floats in a cache line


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
