"""Tables in host memory, with their Adagrad state."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kgtrain.distributed.shared import SharedArray
from kgtrain.scoring.spec import TableSpec
from kgtrain.seeds import Stream, generator


@dataclass(frozen=True)
class Table:
    values: SharedArray  # (rows, width) float32
    state: SharedArray  # float32: the sum so far of g² (rows, width), or of mean(g²) (rows,)

    @classmethod
    def random(cls, spec: TableSpec, seed: int, number: int, row_wise: bool = True) -> Self:
        values = SharedArray.zeros((spec.rows, spec.width), np.float32)
        generator(seed, Stream.TABLE, number).random(dtype=np.float32, out=values.array)
        values.array -= 0.5
        values.array *= 2 * spec.init_range
        shape = (spec.rows,) if row_wise else (spec.rows, spec.width)
        return cls(values, SharedArray.zeros(shape, np.float32))
