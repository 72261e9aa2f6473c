"""`kgtrain train --init_from`: the earlier model, as the planning of a new run sees it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.data.graph import Graph
from kgtrain.errors import log
from kgtrain.evaluation.held_out import count_trained_on
from kgtrain.model.dglke_folder import load_any_model
from kgtrain.model.folder import map_array
from kgtrain.recipes.facts import Facts
from kgtrain.recipes.growth import inherited, resolve_growth
from kgtrain.recipes.resolve import Plan
from kgtrain.scoring.spec import ENTITIES
from kgtrain.sections import require
from kgtrain.training.growth import Growth

_ROWS_MEASURED = 1000


class Base:
    def __init__(self, path: Path) -> None:
        self._path, self._model = path, load_any_model(path)
        known = self._model.graph
        self.growth = Growth(os.path.abspath(path), len(known.entities), len(known.relations))

    def inherited(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return inherited(self._model.settings, self._model.trained_with, given)

    def plan(self, recipe: str, given: Mapping[str, Any], facts: Facts) -> Plan:
        rows = map_array(self._model.table_files[ENTITIES])
        scale = np.sqrt(
            np.mean(np.square(rows[:: max(1, len(rows) // _ROWS_MEASURED)], dtype=float))
        )
        require(np.isfinite(scale), f"{self._path} holds values that are not finite")
        return resolve_growth(recipe, given, float(scale), facts)

    def extended(self, data: Graph, is_frozen: bool) -> Graph:
        """The data in the model's ids, with its new names behind them."""
        known, graph = self._model.graph, data.after(self._model.graph)
        entities = len(graph.entities) - len(known.entities)
        relations = len(graph.relations) - len(known.relations)
        require(
            entities < len(data.entities),
            f"{self._path} knows none of the data's entities: it has names like "
            f"{known.entities[0].as_py()!r}, and the data like {data.entities[0].as_py()!r}",
        )
        log.info(f"{entities:,} entities and {relations:,} relations are new to {self._path}.")
        if missing := len(graph.entities) - len(data.entities):
            log.warning(
                f"the data lacks {missing:,} of the model's entities. They keep their places, but "
                "what is not trained on fades: give the old triples together with the new"
            )
        if is_frozen and not (entities or relations):
            log.warning("with no new names, --freeze_known leaves nothing to train")
        seen = replace(graph, splits=known.splits)
        for split in ("valid", "test") if "train" in known.splits else ():
            if count := count_trained_on(seen, graph.splits.get(split, known.splits["train"][:0])):
                log.warning(f"{self._path} was trained on {count:,} of the {split} triples")
        return graph
