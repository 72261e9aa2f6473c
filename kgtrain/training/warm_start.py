"""`kgtrain train --init_from`: a run that starts from an earlier model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgtrain.config.options import ModelSettings
from kgtrain.config.recipes import heads_of
from kgtrain.config.spec import ENTITIES, ScoreSpec
from kgtrain.config.weights import WEIGHTS
from kgtrain.core.arrays import Ids
from kgtrain.core.errors import log, require
from kgtrain.core.files import MODEL_FOLDER
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import among, with_ancestor
from kgtrain.heads.base import Arrays, Head, Values
from kgtrain.inference.loaders import open_model
from kgtrain.inference.model import StoredModel

_MOST_LOST_IN_PLACE = 0.05  # of the facts, as corrections to a graph may remove


@dataclass(frozen=True)
class Growth:
    """What a checkpoint keeps of it. The graph has the model's names first, and new ones behind."""

    model: str  # its absolute path
    entities: int  # that it knows
    relations: int
    mappings: str | None = None  # the folder of its names, if it has none itself

    def start(self, values: Arrays, graph: Graph, settings: ModelSettings) -> None:
        mappings = Path(self.mappings) if self.mappings else None
        model = open_model(Path(self.model), settings.stored(), mappings)
        heirs = _heirs(settings.heads, model)
        names = graph.entities[: self.entities], graph.relations[: self.relations]
        is_same = heirs and names == (model.graph.entities, model.graph.relations)
        if any(head.has_embeddings for head in heirs):
            is_same = is_same and ScoreSpec.of(settings) == ScoreSpec.of(model.settings)
        require(bool(is_same), f"{self.model} is no longer the model that this run started from")
        for head in heirs:
            head.grow(values, replace(model, settings=settings), graph)

    def knows(self, table: str, rows: Ids, relations: int) -> NDArray[np.bool_]:
        """Which of these rows the earlier model has, in a graph of so many relations."""
        if table == ENTITIES:
            return rows < self.entities
        if table == WEIGHTS:
            return np.ones(len(rows), np.bool_)
        return rows % relations < self.relations  # inverses come behind


def _heirs(heads: Sequence[Head], model: StoredModel) -> list[Head]:
    """Those that can start from the model. Any other starts from noise."""
    earlier = model.settings
    return [h for h in heads if h in earlier.heads or (h.has_embeddings and earlier.has_embeddings)]


class WarmStart:
    def __init__(self, path: Path, given: Values, mappings: Path | None) -> None:
        self._path, self.model = path, open_model(path, given, mappings)
        self.model.verify()
        known, named_by = self.model.graph, self.model.mappings
        sizes = len(known.entities), len(known.relations)
        named = os.path.abspath(named_by) if named_by else None
        self.growth = Growth(os.path.abspath(path), *sizes, named)

    def inherited(self, given: Values) -> dict[str, Any]:
        """The settings that the model passes on, its heads among them."""
        require(not given.get("refit"), "--refit starts again from noise: drop it, or --init_from")
        values: dict[str, Any] = {"objective": self.model.settings.objective}
        require(
            bool(heirs := _heirs(heads_of(given := {**values, **given}), self.model)),
            f"the model of --init_from has only a {' and a '.join(values['objective'])} head: add "
            "that to --objective, or drop --init_from",
        )
        for head in heirs:
            values |= head.inherited(self.model, given)
        return values

    def extended(self, data: Graph, is_frozen: bool, output: Path | None) -> Graph:
        """The data in the model's ids, with its new names behind them."""
        known, graph = self.model.graph, data.after(self.model.graph)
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
        remedy = "DATA is the whole graph, so give the old triples with the new"
        known, facts = self.model.graph, [*self.model.graph.splits.values()]
        total = sum(map(len, facts))
        lost = total - sum(int(among(graph, part, *graph.splits.values()).sum()) for part in facts)
        require(
            2 * lost <= total,
            f"the data lacks {lost:,} of the {total:,} facts of {self._path}, which the new model "
            f"would forget. {remedy}, as `cat old.tsv new.tsv > all.tsv` makes them. To do without "
            "those facts, drop --init_from",
        )
        is_in_place = output and (output / MODEL_FOLDER).resolve() == self.model.folder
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
