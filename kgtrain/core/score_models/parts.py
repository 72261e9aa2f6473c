"""What a score model is made of. Rows are the last axis, and the others broadcast.

They are PyTorch's tensors or NumPy's arrays, so that an answer need not wait for PyTorch's import.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

Array: TypeAlias = Any
# Under "scaled_l1", a query's second half scales a candidate of unit length, to meet its first.
Comparator = Literal["dot", "l1", "l2", "modulus", "scaled_l1"]
# Those that `kernels/` has.
Operator = Literal["translate", "scale", "complex", "simple", "rotate", "bilinear"]
# (anchors, relations, +1 to ask for tails or -1 for heads), to what candidates are compared with.
Query = Callable[[Array, Array, int], Array]
# From the widths of the entities and the relations, and the dropout, a new `torch.nn.Module` whose
# `query(anchors, relations)` asks for tails. The file imports PyTorch only once it is called.
NewModule = Callable[[int, int, float], Any]
TINY = 1e-30  # keeps a root and its gradient finite at zero


class StartingPoint(NamedTuple):
    """For the automatic recipe, unless the model has a softmax of products and no module.

    A learning rate means something only beside the scale of the rows and the scores.
    """

    hidden_dim: int
    gamma: float
    lr: float
    regularization_coef: float
    others: Mapping[str, Any] = {}  # settings, by their flags


@dataclass(frozen=True)
class ScoreModel:
    name: str
    query: Query | None  # a user's function of whole triples has none
    comparator: Comparator  # of a query and a candidate
    starting_point: StartingPoint = field(compare=False)
    fused: Operator | None = None  # the kernel that equals `query`; without one, PyTorch runs that
    aliases: tuple[str, ...] = ()
    parts: int = 1  # of a row, which are equally wide
    has_angles: bool = False  # for relations: one for each complex coordinate of an entity
    has_matrices: bool = False  # for relations: square ones, row-major
    is_projected: bool = False  # entities first pass through their relation's projection matrix
    limit: float = math.inf  # of a score's size
    module: NewModule | None = None  # which has weights of its own, and makes the queries
    weights_by_relation: bool = False  # they work once for each relation of a batch
    has_bias: bool = False  # one more float in an entity's row
    softmax_lr: float = 0.3
    regularizer: str = "N3"  # both are the recipe's, under a softmax of products
    is_custom: bool = False  # so its code is its user's

    @property
    def is_product(self) -> bool:
        """The others score by a distance."""
        return self.comparator == "dot"

    @property
    def is_scaled(self) -> bool:
        """Then its queries and its relations are twice as wide as its entities."""
        return self.comparator == "scaled_l1"

    @property
    def is_one_way(self) -> bool:
        """A module's queries ask only for tails, so heads need inverse relations."""
        return self.query is by_module

    @property
    def is_linear(self) -> bool:
        """In a relation's vector."""
        return self.fused in ("scale", "complex", "simple")


def by_module(*_: Any) -> NoReturn:
    """Stands for a module's `query`, until that has its weights."""
    raise AssertionError("the module has no weights yet")


def library(rows: Array) -> Any:
    return import_module("torch" if hasattr(rows, "requires_grad") else "numpy")


def halves(rows: Array) -> Sequence[Array]:
    return rows.chunk(2, -1) if hasattr(rows, "chunk") else library(rows).split(rows, 2, -1)


def joined(*parts: Array) -> Array:
    return library(parts[0]).concat(parts, -1)


def unit(rows: Array) -> Array:
    return rows * ((rows * rows).sum(-1)[..., None] + TINY) ** -0.5


def dropped(rows: Array, rate: float) -> Array:
    """Dropout on a tensor. Each draw serves four values, since drawing takes most of its time."""
    if not rate:
        return rows
    torch = library(rows)
    draws = torch.empty(-(-rows.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    is_kept = draws.view(torch.int16)[: rows.numel()] >= int(rate * 2**16) - 2**15
    return rows * is_kept.view(rows.shape).to(rows.dtype).div_(1 - rate)


def matrices(rows: Array, height: int) -> Array:
    return rows.reshape(*rows.shape[:-1], height, rows.shape[-1] // height)


def translated(anchors: Array, relations: Array, sign: int) -> Array:
    return anchors + relations if sign > 0 else anchors - relations


def times(anchors: Array, real: Array, imaginary: Array, sign: int) -> Array:
    """The complex product with the relation, which is conjugated to ask for a head."""
    a, b = halves(anchors)
    imaginary = imaginary if sign > 0 else -imaginary
    return joined(a * real - b * imaginary, a * imaginary + b * real)
