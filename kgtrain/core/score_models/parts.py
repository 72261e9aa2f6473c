"""What a score model is made of. Rows are the last axis, and the others broadcast.

They are PyTorch's tensors or NumPy's arrays, so that an answer need not wait for PyTorch's import.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeAlias

Array: TypeAlias = Any
Comparator = Literal["dot", "l1", "l2", "modulus"]
# Those that `kernels/` has.
Operator = Literal["translate", "scale", "complex", "simple", "rotate", "bilinear"]
# (anchors, relations, +1 to ask for tails or -1 for heads), to what candidates are compared with.
Query = Callable[[Array, Array, int], Array]


class StartingPoint(NamedTuple):
    """For the automatic recipe, under losses other than a softmax.

    A learning rate means something only beside the scale of the rows and the scores.
    """

    hidden_dim: int
    gamma: float
    lr: float
    regularization_coef: float


@dataclass(frozen=True)
class ScoreModel:
    name: str
    query: Query
    comparator: Comparator  # of a query and a candidate
    starting_point: StartingPoint
    fused: Operator | None = None  # the kernel that equals `query`; without one, PyTorch runs that
    aliases: tuple[str, ...] = ()
    has_halves: bool = False  # so a row's width is even
    has_angles: bool = False  # for relations: one for each complex coordinate of an entity
    has_matrices: bool = False  # for relations: square ones, row-major
    is_projected: bool = False  # entities first pass through their relation's projection matrix
    limit: float = math.inf  # of a score's size

    @property
    def is_product(self) -> bool:
        """The others score by a distance."""
        return self.comparator == "dot"


def library(rows: Array) -> Any:
    return import_module("torch" if hasattr(rows, "requires_grad") else "numpy")


def halves(rows: Array) -> Sequence[Array]:
    return rows.chunk(2, -1) if hasattr(rows, "chunk") else library(rows).split(rows, 2, -1)


def joined(first: Array, second: Array) -> Array:
    return library(first).concat([first, second], -1)


def matrices(rows: Array, height: int) -> Array:
    return rows.reshape(*rows.shape[:-1], height, rows.shape[-1] // height)


def translated(anchors: Array, relations: Array, sign: int) -> Array:
    return anchors + relations if sign > 0 else anchors - relations


def times(anchors: Array, real: Array, imaginary: Array, sign: int) -> Array:
    """The complex product with the relation, which is conjugated to ask for a head."""
    a, b = halves(anchors)
    imaginary = imaginary if sign > 0 else -imaginary
    return joined(a * real - b * imaginary, a * imaginary + b * real)
