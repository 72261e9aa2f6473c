"""Tables in host memory, with their Adagrad state."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kgtrain.arrays import Floats, Ids
from kgtrain.distributed.shared import SharedArray
from kgtrain.kernels.rows import adagrad, row_adagrad
from kgtrain.scoring.spec import TableSpec
from kgtrain.seeds import Stream, generator


@dataclass(frozen=True)
class Table:
    values: SharedArray  # (rows, width) float32
    state: SharedArray  # float32: the sum so far of g² (rows, width), or of mean(g²) (rows,)
    frozen: SharedArray  # bool: the rows that no update may change (rows,), or (0,) for none

    @classmethod
    def zeros(cls, spec: TableSpec, row_wise: bool) -> Self:
        shape = spec.rows, spec.width
        return cls(
            SharedArray.zeros(shape, np.float32),
            SharedArray.zeros(shape[:1] if row_wise else shape, np.float32),
            SharedArray.zeros((0,), np.bool_),
        )

    @classmethod
    def random(cls, spec: TableSpec, seed: int, number: int, row_wise: bool = True) -> Self:
        table = cls.zeros(spec, row_wise)
        randomise(table.values.array, spec, seed, number)
        return table

    def private(self) -> Self:
        return type(self)(self.values.private(), self.state.private(), self.frozen)

    def update(
        self, ids: Ids, sums: Floats, squares: Floats, once: bool, damping: float, lr: float
    ) -> None:
        """Adagrad on distinct rows, from the merged gradients of a `Block`."""
        values, state, frozen = self.values.array, self.state.array, self.frozen.array
        if state.ndim == 1:
            row_adagrad(values, state, frozen, ids, sums, squares, once, damping, lr)
        else:
            adagrad(values, state, frozen, ids, sums, lr)


def randomise(values: Floats, spec: TableSpec, seed: int, *key: int) -> None:
    generator(seed, Stream.TABLE, *key).random(dtype=np.float32, out=values)
    values -= 0.5
    values *= 2 * spec.init_range
