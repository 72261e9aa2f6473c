"""What each model is made of: a query operator, a comparator and its tables."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from kgtrain.config.custom import CustomScore
from kgtrain.config.options import ModelSettings
from kgtrain.config.weights import WEIGHTS, Layout, layout_of, shapes_of
from kgtrain.core.score_models.parts import Comparator, NewModule, ScoreModel

if TYPE_CHECKING:
    from kgtrain.core.arrays import Ids, Side

ENTITIES, RELATIONS, PROJECTIONS = "entities", "relations", "projections"


@dataclass(frozen=True)
class TableSpec:
    rows: int
    width: int
    init_range: float  # values start uniform within plus and minus this


@dataclass(frozen=True)
class ScoreSpec:
    """score = clamp(offset + comparator(query(anchor, relation), candidate), ±limit).

    A comparator that is a distance is negated, so higher is always better.
    """

    model: ScoreModel
    inverse: bool  # the second half of each table of relations asks for heads
    entity_dim: int
    relation_dim: int
    init_range: float  # also the stored value that stands for half a turn in a rotation
    offset: float
    own: CustomScore | None = field(default=None, compare=False)  # in the place of all that
    layout: Layout = ()  # of its module's tensors
    module: Any = field(default=None, compare=False)  # a user's, as it came

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        custom, layout = model.custom, model.stored_layout
        if custom:
            layout = custom.layout
        elif model.score.module and not layout:
            layout = _layout(model.score.module, model.entity_dim, model.relation_dim)
        return cls(
            model.score,
            inverse=model.inverse_relations,
            entity_dim=model.entity_dim,
            relation_dim=model.relation_dim,
            init_range=model.init_range,
            offset=0.0 if model.score.is_product else float(model.gamma),
            own=None if model.score.query else custom,
            layout=layout,
            module=custom.function if custom and custom.is_module else None,
        )

    @property
    def has_module(self) -> bool:
        return bool(self.model.module) or self.module is not None

    @property
    def module_shapes(self) -> dict[str, tuple[int, int]]:
        return shapes_of(self.layout)

    def new_module(self, dropout: float = 0.0, seed: int = 0) -> Any:
        if self.model.module:
            return _made(self.model.module, self.entity_dim, self.relation_dim, dropout, seed)
        return deepcopy(self.module)

    @property
    def comparator(self) -> Comparator:
        return self.model.comparator

    @property
    def projected(self) -> bool:
        return self.model.is_projected

    @property
    def query_dim(self) -> int:
        return self.relation_dim if self.projected or self.model.is_scaled else self.entity_dim

    @property
    def dura_weights(self) -> tuple[float, float]:
        """Of the squared norms of a triple's entities, and of its queries, as DURA published."""
        return (1.0, 1.0) if self.model.has_matrices else (0.5, 1.5)

    def directed(self, side: "Side", relations: "Ids", rows: int) -> tuple["Side", "Ids"]:
        """The operator's side and the relations' rows, out of `rows`, that ask for `side`."""
        if self.inverse and side == "head":
            return "tail", relations + rows // 2
        return side, relations

    def tables(self, entities: int, relations: int, init_size: float = 0) -> dict[str, TableSpec]:
        relations *= 1 + self.inverse
        size = init_size or self.init_range
        matrix = self.entity_dim * self.relation_dim
        relation_width = matrix if self.model.has_matrices else self.relation_dim
        tables = {
            ENTITIES: TableSpec(entities, self.entity_dim, size),
            RELATIONS: TableSpec(
                relations, relation_width, self.init_range if self.model.has_angles else size
            ),
        }
        if self.projected:
            tables[PROJECTIONS] = TableSpec(relations, matrix, 1.0)
        if shape := self.module_shapes.get(WEIGHTS):
            tables[WEIGHTS] = TableSpec(*shape, 0.0)
        return tables


def _made(new: NewModule, entity_dim: int, relation_dim: int, dropout: float, seed: int) -> Any:
    import torch

    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return new(entity_dim, relation_dim, dropout)


@cache
def _layout(new: NewModule, entity_dim: int, relation_dim: int) -> Layout:
    """It takes no memory, so that too large a module can still be refused in words."""
    import torch

    with torch.device("meta"):
        return layout_of(_made(new, entity_dim, relation_dim, 0.0, 0))
