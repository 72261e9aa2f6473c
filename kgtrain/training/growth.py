"""Tables that start from an earlier model's. The graph has its names first, and new ones behind."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kgtrain.arrays import Floats
from kgtrain.data.graph import Graph
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import KgtrainError
from kgtrain.model.dglke_folder import load_any_model
from kgtrain.model.folder import map_array
from kgtrain.scoring.spec import ENTITIES, ScoreSpec
from kgtrain.settings import ModelSettings
from kgtrain.store.tables import Table


@dataclass(frozen=True)
class Growth:
    model: str  # its absolute path
    entities: int  # that it knows
    relations: int

    def start(self, tables: Mapping[str, Floats], graph: Graph, settings: ModelSettings) -> None:
        """Give known names their rows, and move those of new names to their neighbours."""
        from kgtrain.training.new_rows import start_new_rows

        model = load_any_model(Path(self.model))
        names = graph.entities[: self.entities], graph.relations[: self.relations]
        spec, known = ScoreSpec.of(settings), (model.graph.entities, model.graph.relations)
        if names != known or spec != ScoreSpec.of(model.settings):
            raise KgtrainError(f"{self.model} is no longer the model that this run started from")
        for name, table in tables.items():
            table[self._known_rows(name, len(table), graph)] = map_array(model.table_files[name])
        start_new_rows(spec, tables, graph, self.entities, self.relations)

    def freeze(self, tables: Mapping[str, Table], graph: Graph) -> dict[str, Table]:
        masks = {
            name: SharedArray.copy_of(self._known_rows(name, len(table.values.array), graph))
            for name, table in tables.items()
        }
        return {name: replace(table, frozen=masks[name]) for name, table in tables.items()}

    def _known_rows(self, table: str, rows: int, graph: Graph) -> np.ndarray:
        if table == ENTITIES:
            return np.arange(rows) < self.entities
        return np.arange(rows) % len(graph.relations) < self.relations  # inverses come behind
