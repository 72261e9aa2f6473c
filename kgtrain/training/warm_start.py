"""`kgtrain train --init_from`: the earlier model, as the planning of a new run sees it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.cost import RunFacts
from kgtrain.config.options import LINK, MEMORY, RETRIEVAL, ModelSettings
from kgtrain.config.recipes import Plan, inherited, resolve_growth
from kgtrain.config.spec import ENTITIES, require_same_function
from kgtrain.core.errors import log, require
from kgtrain.core.files import MODEL_FOLDER
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import among, with_ancestor
from kgtrain.inference.loaders import open_model
from kgtrain.training.growth import Growth

_ROWS_MEASURED = 1000
_MOST_LOST_IN_PLACE = 0.05  # of the facts, as corrections to a graph may remove


class Base:
    def __init__(self, path: Path, given: Mapping[str, Any], mappings: Path | None) -> None:
        self._path, self._model = path, open_model(path, given, mappings)
        self._model.verify()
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

    def require_same_function(self, settings: ModelSettings) -> None:
        require_same_function(settings, self._model.sample_scores, self._path)

    def plan(self, recipe: str, given: Mapping[str, Any], facts: RunFacts) -> Plan:
        rows = self._model.tables[ENTITIES].array
        scale = np.sqrt(
            np.mean(np.square(rows[:: max(1, len(rows) // _ROWS_MEASURED)], dtype=float))
        )
        require(np.isfinite(scale), f"{self._path} holds values that are not finite")
        return resolve_growth(recipe, given, float(scale), facts)

    def extended(self, data: Graph, is_frozen: bool, output: Path | None) -> Graph:
        """The data in the model's ids, with its new names behind them."""
        known, graph = self._model.graph, data.after(self._model.graph)
        entities = len(graph.entities) - len(known.entities)
        relations = len(graph.relations) - len(known.relations)
        require(
            entities < len(data.entities),
            f"{self._path} knows none of the data's entities: it has names like "
            f"{known.entities[0].as_py()!r}, and the data like {data.entities[0].as_py()!r}",
        )
        self._require_most(graph, len(graph.entities) - len(data.entities), is_frozen, output)
        log.info(f"{entities:,} entities and {relations:,} relations are new to {self._path}.")
        if is_frozen and not (entities or relations):
            log.warning("with no new names, --freeze_known leaves nothing to train")
        return with_ancestor(graph, known)

    def _require_most(
        self, graph: Graph, missing: int, is_frozen: bool, output: Path | None
    ) -> None:
        """What is not trained on fades, and the new model keeps only the data's facts.

        `missing` counts the model's entities that the data lacks.
        """
        known, remedy = (
            self._model.graph,
            "DATA is the whole graph, so give the old triples with the new",
        )
        facts = [*known.splits.values()]
        total, lost = sum(map(len, facts)), 0
        for part in facts:
            lost += len(part) - int(among(graph, part, *graph.splits.values()).sum())
        require(
            2 * lost <= total,
            f"the data lacks {lost:,} of the {total:,} facts of {self._path}, which the new model "
            f"would forget. {remedy}, as `cat old.tsv new.tsv > all.tsv` makes them. To do without "
            "those facts, drop --init_from",
        )
        is_in_place = output and (output / MODEL_FOLDER).resolve() == self._model.folder
        require(
            not is_in_place or lost <= _MOST_LOST_IN_PLACE * total,
            f"the data lacks {lost:,} of the {total:,} facts of {self._path}, which would be lost "
            f"with it. {remedy}. To do without those facts, choose another --output",
        )
        require(
            bool(facts) or is_frozen or 2 * missing <= len(known.entities),
            f"the data lacks {missing:,} of the {len(known.entities):,} entities of {self._path}, "
            f"whose vectors would be spoiled. {remedy}, or add --freeze_known",
        )
        if missing:
            log.warning(
                f"the data lacks {missing:,} of the model's entities, which keep their places"
            )
        if lost:
            log.warning(f"the data lacks {lost:,} of the model's facts, which the new one drops")
