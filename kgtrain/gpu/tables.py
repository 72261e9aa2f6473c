"""Tables on a device, and their way there and back."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kgtrain.arrays import Ids
from kgtrain.gpu.devices import Device
from kgtrain.store.tables import Table

_BYTES_AT_ONCE = 1 << 24


class DeviceTable(NamedTuple):
    """Rows that the device updates, and behind them room for copies, which count as frozen."""

    values: Tensor  # (kept + room, width)
    state: Tensor  # (kept,) or (kept, width)
    frozen: Tensor  # (kept + room,) uint8

    @classmethod
    def of(cls, table: Table, device: Device, kept: Ids | None = None, room: int = 0) -> Self:
        """With the `kept` rows of a table, or all."""
        values, state, frozen = table.values.array, table.state.array, table.frozen.array
        count = len(values if kept is None else kept)
        copy = cls(
            device.zeros(count + room, values.shape[1]),
            device.zeros(count, *state.shape[1:]),
            device.zeros(count + room, dtype=torch.uint8),
        )
        copy.frozen[count:] = 1
        for array, out in zip((values, state, frozen.view(np.uint8)), copy, strict=True):
            upload(array, out[:count], device, kept)
        return copy

    def write_back(self, table: Table, kept: Ids | None = None) -> None:
        for array, rows in (table.values.array, self.values), (table.state.array, self.state):
            for part in _parts(array, len(self.state)):
                array[part if kept is None else kept[part]] = rows[part].cpu().numpy()


def upload(array: np.ndarray, out: Tensor, device: Device, rows: Ids | None = None) -> Tensor:
    """Fill `out` with an array, or with some of its `rows`, in bounded memory."""
    for part in _parts(array, len(out)) if len(array) else ():
        device.send(array[part if rows is None else rows[part]], out[part])
        device.wait()
    return out


def _parts(array: np.ndarray, count: int) -> list[slice]:
    size = max(1, _BYTES_AT_ONCE // max(1, array[:1].nbytes))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
