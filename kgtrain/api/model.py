"""`kgtrain.Model` and `kgtrain.load`."""

from collections.abc import Iterable, Sized
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from kgtrain.api.arguments import StrPath, parted, path_of, with_score
from kgtrain.data.graph import SPLITS, Names, ids_of
from kgtrain.data.reading import Weights
from kgtrain.model.folder import StoredModel, copy_model
from kgtrain.model.opening import open_model, retyped
from kgtrain.own_score import CUSTOM, ScoreFunction
from kgtrain.scoring.spec import ENTITIES, RELATIONS, ScoreSpec
from kgtrain.sections import require
from kgtrain.settings import ComputeSettings, EvalSettings, ModelSettings

Name = str | int


class Model:
    """A trained model, from `kgtrain.train` or `kgtrain.load`. Its tables are mapped, not read."""

    def __init__(self, _stored: StoredModel) -> None:
        self._stored, self._graph = _stored, _stored.graph

    def __repr__(self) -> str:
        settings, graph = self._stored.settings, self._graph
        return (
            f"<kgtrain.Model: {settings.model_name}, {len(graph.entities):,} entities of "
            f"{settings.entity_dim} floats, {len(graph.relations):,} relations>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model is not pickled or copied: use its save, and kgtrain.load")

    @cached_property
    def entities(self) -> list[str]:
        """Their names, in the order of their rows."""
        return self._graph.entities.to_pylist()

    @cached_property
    def relations(self) -> list[str]:
        """Their names, in the order of their rows."""
        return self._graph.relations.to_pylist()

    def entity_vectors(self, names: Name | Iterable[Name] | None = None) -> NDArray[np.float32]:
        """The vector of one name, a row for each of several, or all rows, which are read-only."""
        return self._vectors(ENTITIES, self._graph.entities, names, "entity")

    def relation_vectors(self, names: Name | Iterable[Name] | None = None) -> NDArray[np.float32]:
        """As `entity_vectors`. The rows of inverse relations are left out."""
        return self._vectors(RELATIONS, self._graph.relations, names, "relation")

    def _vectors(self, table: str, known: Names, names: Any, kind: str) -> NDArray[np.float32]:
        rows, lack = self._stored.tables[table].array, f"the model has no {kind}"
        if names is None:
            return np.lib.stride_tricks.as_strided(rows[: len(known)], writeable=False)
        if isinstance(names, str) or not isinstance(names, Iterable):
            return rows[ids_of([str(names)], known, lack)][0]
        listed = names.tolist() if hasattr(names, "tolist") else names
        return rows[ids_of([*map(str, listed)], known, lack)]

    def score(self, triples: Any, **reading: Any) -> NDArray[np.float32]:
        """A score for each of some triples, in any form that `train` takes. Higher is likelier."""
        from kgtrain.cli.data import load_data
        from kgtrain.search.plain_scorer import PlainScorer
        from kgtrain.training.launch import check_score

        check_score(self._stored.settings)
        is_flat = isinstance(triples, tuple | list) or getattr(triples, "ndim", None) == 1
        if is_flat and isinstance(next(iter(triples), None), Name | np.integer):
            triples = [tuple(triples)]
        is_rows = isinstance(triples, Sized) and not isinstance(triples, str | dict)
        if is_rows and not len(triples):
            return np.empty(0, np.float32)
        data = load_data(triples, parted(reading, [], "score")[0], Weights.IGNORED, "test")
        ids = data.renumbered("test", self._graph, strict=True)
        require(
            not is_rows or len(ids) == len(triples),
            "some of the rows are blank, negated or a header, and so can have no score",
        )
        tables = {name: table.array for name, table in self._stored.tables.items()}
        return PlainScorer(ScoreSpec.of(self._stored.settings), tables).of_triples(ids)

    def evaluate(
        self,
        data: Any = None,
        *,
        split: Literal["train", "valid", "test"] = "test",
        **settings: Any,
    ) -> dict[str, float]:
        """The ranking metrics of `kgtrain eval`, whose flags are the keywords.

        Without `data`, it ranks a split that is kept with the model. A lone table is ranked whole.
        """
        from kgtrain.cli.evaluate import evaluate

        require(split in SPLITS, f"split must be one of {SPLITS}")
        reading, flags = parted(settings, [EvalSettings, ComputeSettings], "evaluate")
        return evaluate(self._stored, data, reading, split, flags).metrics

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a model folder, which `load` and the commands take."""
        copy_model(self._stored, Path(path), overwrite)


def load(
    path: StrPath,
    *,
    score: ScoreFunction | None = None,
    mappings: StrPath | None = None,
    model_name: str | None = None,
    gamma: float | None = None,
) -> Model:
    """Open a run or model folder, one of DGL-KE's, or one of bare .npy tables. No code is run.

    score: the function that the model was trained with, if that was your own.
    mappings: the folder of entities.tsv and relations.tsv, for tables that have no names.
    model_name, gamma: for bare tables, where their file names do not say, or it is RotatE.
    """
    _, flags = parted({"model_name": model_name, "gamma": gamma}, [ModelSettings], "load")
    stored = open_model(Path(path), given := with_score(flags, score), path_of(mappings))
    name = stored.settings.model_name
    require(score is None or name == CUSTOM, f"{path} holds a {name} model, which takes no score")
    return Model(retyped(stored, given))
