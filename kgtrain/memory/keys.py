"""The vectors by which queries are similar. They follow from a model, and are not stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kgtrain.arrays import ANCHOR_COLUMN, RELATION_COLUMN, Floats, Ids, Side
from kgtrain.model.folder import StoredModel
from kgtrain.options import LINK, ModelSettings
from kgtrain.own_score import CUSTOM
from kgtrain.scoring.spec import ENTITIES, ScoreSpec
from kgtrain.search.links import Links
from kgtrain.search.top import finite


@dataclass(frozen=True)
class Keys:
    """Query vectors, or the anchors' own vectors where no `settings` give a query operator."""

    settings: ModelSettings | None
    tables: Mapping[str, Floats]

    @classmethod
    def of_model(cls, model: StoredModel) -> Self:
        spec = ScoreSpec.of(model.settings)
        if not spec.has_link or spec.model.name == CUSTOM:
            return cls(None, {ENTITIES: model.vectors[ENTITIES]})
        tables = {name: model.arrays[name] for name in spec.tables(0, 0)}
        return cls(replace(model.settings, objective=(LINK,)), tables)

    def of(self, side: Side, relation: int, anchors: Ids) -> Floats:
        if spec := self.settings and ScoreSpec.of(self.settings):
            queries = np.zeros((len(anchors), 3), np.int32)
            queries[:, RELATION_COLUMN], queries[:, ANCHOR_COLUMN[side]] = relation, anchors
            keys = finite(Links(spec, self.tables).vectors(side, queries))
            if spec.comparator != "dot":
                return keys
        else:
            keys = finite(self.tables[ENTITIES][anchors])
        # Under a product, a query's length says how sure it is, and not what it asks for.
        return keys / np.linalg.norm(keys, axis=1, keepdims=True).clip(min=1e-30)
