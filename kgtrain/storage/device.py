"""Tables on a device, and their way there and back."""

import numpy as np
from torch import Tensor

from kgtrain.core.arrays import Ids
from kgtrain.kernels.cuda.devices import Device

_BYTES_AT_ONCE = 1 << 24


def upload(array: np.ndarray, out: Tensor, device: Device, rows: Ids | None = None) -> Tensor:
    """Fill `out` with an array, or with some of its `rows`, in bounded memory."""
    for part in _parts(array, len(out)) if len(array) else ():
        device.send(array[part if rows is None else rows[part]], out[part])
        device.wait()
    return out


def _parts(array: np.ndarray, count: int) -> list[slice]:
    size = max(1, _BYTES_AT_ONCE // max(1, array[:1].nbytes))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
