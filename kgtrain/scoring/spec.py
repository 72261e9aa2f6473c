"""What each model is made of: a query operator, a comparator and its tables. Free of PyTorch."""

import math
from dataclasses import dataclass, field
from typing import Literal, Self

from kgtrain.arrays import Ids, Side
from kgtrain.own_score import CUSTOM, OwnScore
from kgtrain.sections import require
from kgtrain.settings import RETRIEVAL, ModelSettings

Operator = Literal["translate", "scale", "complex", "simple", "rotate", "bilinear", "own"]
Comparator = Literal["dot", "l1", "l2", "modulus"]

ENTITIES, RELATIONS, PROJECTIONS = "entities", "relations", "projections"

_PARTS: dict[str, tuple[Operator, Comparator]] = {
    "TransE": ("translate", "l2"),
    "TransE_l1": ("translate", "l1"),
    "TransE_l2": ("translate", "l2"),
    "TransR": ("translate", "l1"),
    "RESCAL": ("bilinear", "dot"),
    "DistMult": ("scale", "dot"),
    "ComplEx": ("complex", "dot"),
    "RotatE": ("rotate", "modulus"),
    "SimplE": ("simple", "dot"),
    CUSTOM: ("own", "dot"),  # which has no such parts
}


def require_function(model: ModelSettings) -> None:
    require(
        model.model_name != CUSTOM or isinstance(model.model_name, OwnScore),
        "the model scores by a function of its user's, which no folder holds: in Python, give "
        "it as score= to kgtrain.load or kgtrain.train",
    )


@dataclass(frozen=True)
class TableSpec:
    rows: int
    width: int
    init_range: float  # values start uniform within plus and minus this


@dataclass(frozen=True)
class ScoreSpec:
    """score = clamp(offset + comparator(operator(anchor, relation), candidate), ±limit).

    A comparator that is a distance is negated, so higher is always better.
    """

    operator: Operator
    comparator: Comparator
    projected: bool  # entities first pass through their relation's projection matrix
    inverse: bool  # the second half of each table of relations asks for heads
    entity_dim: int
    relation_dim: int
    init_range: float  # also the stored value that stands for half a turn in a rotation
    offset: float
    limit: float
    own: OwnScore | None = field(default=None, compare=False)  # in the place of all that
    has_link: bool = True  # which is the head that the rest describes
    has_text: bool = False

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        operator, comparator = _PARTS[model.model_name]
        return cls(
            operator,
            comparator,
            projected=model.model_name == "TransR",
            inverse=model.inverse_relations,
            entity_dim=model.entity_dim,
            relation_dim=model.relation_dim,
            init_range=model.init_range,
            offset=0.0 if comparator == "dot" else float(model.gamma),
            limit=20.0 if model.model_name == "SimplE" else math.inf,
            own=model.model_name if isinstance(model.model_name, OwnScore) else None,
            has_link=model.has_tables,
            has_text=RETRIEVAL in model.objective,
        )

    @property
    def query_dim(self) -> int:
        return self.relation_dim if self.projected else self.entity_dim

    @property
    def dura_weights(self) -> tuple[float, float]:
        """Of the squared norms of a triple's entities, and of its queries, as DURA published."""
        return (1.0, 1.0) if self.operator == "bilinear" else (0.5, 1.5)

    def directed(self, side: Side, relations: Ids, rows: int) -> tuple[Side, Ids]:
        """The operator's side and the relations' rows, out of `rows`, that ask for `side`."""
        if self.inverse and side == "head":
            return "tail", relations + rows // 2
        return side, relations

    def tables(self, entities: int, relations: int, init_size: float = 0) -> dict[str, TableSpec]:
        """Of the link head."""
        if not self.has_link:
            return {}
        relations *= 1 + self.inverse
        size = init_size or self.init_range
        matrix = self.entity_dim * self.relation_dim
        relation_width = matrix if self.operator == "bilinear" else self.relation_dim
        tables = {
            ENTITIES: TableSpec(entities, self.entity_dim, size),
            RELATIONS: TableSpec(
                relations, relation_width, self.init_range if self.operator == "rotate" else size
            ),
        }
        if self.projected:
            tables[PROJECTIONS] = TableSpec(relations, matrix, 1.0)
        return tables
