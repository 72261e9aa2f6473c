"""Tables that start from an earlier model's. The graph has its names first, and new ones behind."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kgtrain.config.options import LINK, ModelSettings
from kgtrain.config.spec import ENTITIES, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, SharedArray
from kgtrain.core.errors import KgtrainError
from kgtrain.data.graph import Graph
from kgtrain.inference.loaders import open_model

if TYPE_CHECKING:
    from kgtrain.storage.tables import EmbeddingTable


@dataclass(frozen=True)
class Growth:
    model: str  # its absolute path
    entities: int  # that it knows
    relations: int
    mappings: str | None = None  # the folder of its names, if it has none itself

    def start(self, tables: Mapping[str, Floats], graph: Graph, settings: ModelSettings) -> None:
        """Give known names their rows, and move those of new names to their neighbours."""
        from kgtrain.heads.link.new_rows import start_new_rows

        model = open_model(
            Path(self.model), vars(settings), Path(self.mappings) if self.mappings else None
        )
        names = graph.entities[: self.entities], graph.relations[: self.relations]
        model = model.only(LINK)
        spec, known = ScoreSpec.of(settings), (model.graph.entities, model.graph.relations)
        if names != known or spec != ScoreSpec.of(model.settings):
            raise KgtrainError(f"{self.model} is no longer the model that this run started from")
        for name, table in tables.items():
            is_known = self.knows(name, np.arange(len(table)), len(graph.relations))
            table[is_known] = model.tables[name].array
        start_new_rows(spec, tables, graph, self.entities, self.relations)

    def frozen(self, name: str, table: "EmbeddingTable", relations: int) -> "EmbeddingTable":
        mask = self.knows(name, np.arange(len(table.values.array)), relations)
        return replace(table, frozen=SharedArray.copy_of(mask))

    def knows(self, table: str, rows: Ids, relations: int) -> NDArray[np.bool_]:
        """Which of these rows the earlier model has, in a graph of so many relations."""
        if table == ENTITIES:
            return rows < self.entities
        return rows % relations < self.relations  # inverses come behind
