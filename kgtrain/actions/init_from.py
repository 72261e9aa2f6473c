"""`kgtrain train --init_from`: the earlier model, as the planning of a new run sees it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.data.graph import Graph
from kgtrain.errors import log
from kgtrain.evaluation.held_out import count_among
from kgtrain.model.opening import open_model
from kgtrain.options import LINK, MEMORY, RETRIEVAL
from kgtrain.recipes.facts import Facts
from kgtrain.recipes.growth import inherited, resolve_growth
from kgtrain.recipes.resolve import Plan
from kgtrain.scoring.spec import ENTITIES
from kgtrain.sections import require
from kgtrain.training.growth import Growth

_ROWS_MEASURED = 1000


class Base:
    def __init__(self, path: Path, given: Mapping[str, Any], mappings: Path | None) -> None:
        self._path, self._model = path, open_model(path, given, mappings)
        if {*given.get("objective", ())} == {LINK}:
            self._model = self._model.only(LINK)
        require(
            MEMORY not in {*self._model.settings.objective, *given.get("objective", ())},
            "--init_from cannot start or grow a decoder: build a new memory, and train one on that",
        )
        require(
            not (self._model.has_text or RETRIEVAL in given.get("objective", ())),
            "--init_from grows only the head of --objective link. A retrieval head takes new "
            "entities from `kgtrain add`, and new facts from a new run",
        )
        known, named_by = self._model.graph, self._model.mappings
        sizes = len(known.entities), len(known.relations)
        self.growth = Growth(
            os.path.abspath(path), *sizes, os.path.abspath(named_by) if named_by else None
        )

    def inherited(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return inherited(self._model.settings, self._model.trained_with, given)

    def plan(self, recipe: str, given: Mapping[str, Any], facts: Facts) -> Plan:
        rows = self._model.tables[ENTITIES].array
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
        for split in [*graph.splits][1:] if "train" in known.splits else ():
            if count := count_among(graph, graph.splits[split], known.splits["train"]):
                log.warning(f"{self._path} was trained on {count:,} of the {split} triples")
        return graph
