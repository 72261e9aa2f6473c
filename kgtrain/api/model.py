"""`kgtrain.Model`, `kgtrain.load` and `kgtrain.add_to_memory`."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from kgtrain.api import DIAGNOSE_FLAGS, HOST, PORT
from kgtrain.api.arguments import (
    StrPath,
    TextSource,
    as_path,
    parted,
    path_of,
    require_taken,
    with_score,
)
from kgtrain.api.predict import (
    ListRequest,
    PredictRequest,
    QueryRequest,
    SimilarRequest,
    contexts_of,
    with_memory,
)
from kgtrain.config.custom import ScoreFunction
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.reading import NAMES, OF_ENTITIES, Reading, Weights
from kgtrain.config.sections import picked
from kgtrain.config.settings import SECTIONS
from kgtrain.config.spec import ENTITIES, RELATIONS, ScoreSpec
from kgtrain.config.weights import unpacked
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.descriptions import or_else, read_texts
from kgtrain.data.graph import SPLITS, Graph, places_of
from kgtrain.data.loading import load_data, note_encoding, with_descriptions
from kgtrain.data.name_lists import as_names, by_names
from kgtrain.data.strings import shown
from kgtrain.inference.context import Context
from kgtrain.inference.loaders import open_model, retyped
from kgtrain.inference.model import StoredModel, require_inductive, require_types, with_entities
from kgtrain.inference.model_folder import copy_model
from kgtrain.inference.questions import ids_named
from kgtrain.inference.retrievers import version_of

Name = str | int


class Model:
    """A trained model, from `kgtrain.train` or `kgtrain.load`. Threads may share it."""

    def __init__(self, _stored: StoredModel) -> None:
        self._stored, self._graph = _stored, _stored.graph
        self._mixed: tuple[object, Context] | None = None
        self._mixing = threading.Lock()

    def __repr__(self) -> str:
        settings, graph = self._stored.settings, self._graph
        has_vectors = any(head.vectors for head in settings.heads)
        width = f" of {self._stored.vectors[ENTITIES].shape[1]} floats" if has_vectors else ""
        return (
            f"<kgtrain.Model: {settings.title}, {len(graph.entities):,} entities{width}, "
            f"{len(graph.relations):,} relations>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model is not pickled or copied: use its save, and kgtrain.load")

    @cached_property
    def _context(self) -> Context:
        return Context(self._stored)

    @cached_property
    def _unreranked(self) -> Context:
        return Context(self._stored, reranks=False)

    @cached_property
    def entities(self) -> list[str]:
        """The entities' names, in the order of their vectors."""
        return self._graph.entities.to_pylist()

    @cached_property
    def relations(self) -> list[str]:
        """The relations' names, in the order of their vectors."""
        return self._graph.relations.to_pylist()

    def entity_vectors(self, names: Name | Iterable[Name] | None = None) -> NDArray[np.float32]:
        """Return one name's vector, a matrix for several names, or the whole read-only table."""
        return self._vectors(ENTITIES, names)

    def relation_vectors(self, names: Name | Iterable[Name] | None = None) -> NDArray[np.float32]:
        """Return relations' vectors, as `entity_vectors` does. Inverse relations are left out."""
        return self._vectors(RELATIONS, names)

    @property
    def weights(self) -> dict[str, NDArray[Any]]:
        """A copy of the state of TuckER's, ConvE's or your own module, under its own names."""
        return unpacked(ScoreSpec.of(self._stored.settings).layout, self._stored.arrays)

    def _vectors(self, table: str, names: Any) -> NDArray[np.float32]:
        rows, known = self._stored.vectors[table], getattr(self._graph, table)
        if names is None:
            self._stored.verify()
            return np.lib.stride_tricks.as_strided(rows[: len(known)], writeable=False)
        found = rows[ids_named(self._graph, as_names(names), table == RELATIONS)]
        return found[0] if _is_one(names) else found

    def query_vectors(
        self,
        head: Name | Iterable[Name] | None = None,
        relation: Name | Iterable[Name] | None = None,
        tail: Name | Iterable[Name] | None = None,
    ) -> tuple[NDArray[np.float32], str]:
        """Return query vectors, and the measure by which to compare `entity_vectors` with them.

        Give the relation and one end. Several names give a row for each pair of them, in order.
        The measure is "dot", where higher is better, or the distance "l2", "l1" or "modulus".
        """
        require(
            relation is not None and (head is None) != (tail is None),
            "give the relation, and either the head or the tail",
        )
        if not (search := (scorer := self._context.scorer).search):
            raise KgtrainError(
                "this model's scores are no search among its vectors, as is so for TransR, PairRE, "
                "a score function of your own, and two heads together"
            )
        ends = tail if head is None else head
        ids = [ids_named(self._graph, as_names(n), k == 1) for k, n in enumerate([ends, relation])]
        counts = {len(own) for own in ids} - {1}
        require(len(counts) < 2, "give one relation, or one for each entity")
        vectors = scorer.vectors("head" if head is None else "tail", *np.broadcast_arrays(*ids))
        return vectors[0] if _is_one(ends) and _is_one(relation) else vectors, search[1]

    def score(self, triples: Any, **reading: Any) -> NDArray[np.float32]:
        """Return a score for each triple, from any data that `train` takes. Higher is better."""
        self._stored.settings.require_function()
        is_flat = isinstance(triples, tuple | list) or getattr(triples, "ndim", None) == 1
        if is_flat and isinstance(next(iter(triples), None), Name | np.integer):
            triples = [tuple(triples)]
        is_rows = isinstance(triples, Sized) and not isinstance(triples, str | dict)
        if is_rows and not len(triples):
            return np.empty(0, np.float32)
        form = parted(reading, [], "score")[0]
        form = replace(form, truth_column=form.truth_column or "")  # every row gets its score
        data = load_data(triples, form, Weights.IGNORED, "test")
        ids = by_names(data, self._graph).renumbered("test", self._graph, strict=True)
        require(
            not is_rows or len(ids) == len(triples),
            "some of the rows are blank, negated or a header, and so can have no score",
        )
        return self._context.scorer.exact(ids)

    def predict(
        self,
        head: Name | Iterable[Name] | None = None,
        relation: Name | Iterable[Name] | None = None,
        tail: Name | Iterable[Name] | None = None,
        *,
        head_text: str | None = None,
        tail_text: str | None = None,
        queries: Any = None,
        skip_unknown: bool = False,
        top: int | None = None,
        candidates: StrPath | Iterable[Name] | None = None,
        type: str | Iterable[str] | None = None,
        include_known: bool = False,
        symmetric: bool = False,
        explain: bool = False,
        paths: int | None = None,
        exact: bool = False,
        together_with: "Model | Iterable[Model]" = (),
        data: Any = None,
        memory: StrPath | None = None,
        memory_weight: float | None = None,
        rerank: bool = True,
        graph: Any = None,
        **reading: Any,
    ) -> list[dict[str, Any]]:
        """Return the rows of `kgtrain predict --json`, whose flags are the keywords.

        Leave out the part that you ask for, or both ends for a relation's likeliest missing facts.
        `together_with` are other models of the same graph.
        """
        form = _of_data(reading, self.predict, NAMES)
        request = picked(PredictRequest, locals(), reading=form, memory=path_of(memory))
        contexts = _contexts([self, *_models(together_with)], request)
        answers = request.predictor(contexts, self._with_memory).answers()
        return [row for rows in answers for row in rows]

    def _with_memory(self, context: Context, memory: Path | None, weight: Any) -> Context:
        """The last one stays open, for as long as its folder stays as it is."""
        if memory is None or context not in (self._context, self._unreranked):
            return with_memory(context, memory, weight)
        with self._mixing:
            state = context, weight, version_of(memory)
            if not self._mixed or self._mixed[0] != state:
                self._mixed = state, with_memory(context, memory, weight)
            return self._mixed[1]

    def query(
        self,
        where: Iterable[Iterable[Name]],
        without: Iterable[Iterable[Name]] = (),
        *,
        select: str | None = None,
        top: int | None = None,
        candidates: StrPath | Iterable[Name] | None = None,
        type: str | Iterable[str] | None = None,
        skip_known: bool = False,
        **reading: Any,
    ) -> list[dict[str, Any]]:
        """Return the rows of `kgtrain query --json`, whose flags are the keywords.

        A condition is a (head, relation, tail) triple, in which a variable begins with "?".
        """
        form = _of_data(reading, self.query, OF_ENTITIES)
        request = picked(QueryRequest, locals(), reading=form)
        return request.rows(*_contexts([self], request))

    def similar(
        self,
        name: Name | Iterable[Name] | None = None,
        *,
        text: str | None = None,
        vector: Any = None,
        top: int | None = None,
        measure: str = "cosine",
        relations: bool = False,
        candidates: StrPath | Iterable[Name] | None = None,
        type: str | Iterable[str] | None = None,
        exact: bool = False,
        **reading: Any,
    ) -> list[dict[str, Any]]:
        """Return the rows of `kgtrain similar --json`, whose flags are the keywords."""
        form = _of_data(reading, self.similar, OF_ENTITIES)
        request = picked(SimilarRequest, locals(), reading=form)
        return request.rows(*_contexts([self], request))

    def with_entities(self, texts: TextSource, **reading: Any) -> "Model":
        """Return an unsaved model with more entities, from a file or a dict of texts by name."""
        form, graph = _of_data(reading, self.with_entities, OF_ENTITIES), self._graph
        require_inductive(self._stored, "adding entities")
        names, given = read_texts(texts, form.encoding)
        require("" not in names.to_pylist(), "a text has no name")
        is_new = np.asarray(places_of(names.cast(graph.entities.type), graph.entities).is_null())
        require(bool(is_new.any()), "there is nothing to add: the texts name no entity that is new")
        if len(known := names.filter(~is_new)):
            log.warning(
                f"the model has {len(known):,} of the names, such as {shown(known[0].as_py())}, "
                "and they keep their vectors"
            )
        new = with_descriptions(Graph(names.filter(is_new), graph.relations, {}), form)
        require_types(self._stored, new.types is not None)
        described = or_else(given.filter(is_new), or_else(new.labels, new.entities))
        return Model(with_entities(self._stored, new, described))

    def update(
        self,
        add: Any = None,
        remove: Any = None,
        forget: Name | Iterable[Name] | None = None,
        *,
        output: StrPath | None = None,
        overwrite: bool = False,
        entity_text: TextSource | None = None,
        memory: StrPath | Iterable[StrPath] = (),
        seed: int = 0,
        **reading: Any,
    ) -> "Model":
        """Return an updated model, as `kgtrain update` does, from any data that `train` takes.

        It is saved only with an `output`, which may be the folder that this one came from.
        """
        from kgtrain.api.update import UpdateRequest

        add, remove = (None if isinstance(own, list) and not own else own for own in (add, remove))
        paths = [*map(as_path, [memory] if isinstance(memory, str | os.PathLike) else memory or ())]
        form = _of_data(reading, self.update, NAMES)
        request = picked(
            UpdateRequest, locals(), reading=form, memory=paths, output=path_of(output)
        )
        return Model(request.apply(self._stored))

    def serve(
        self, port: int = PORT, *, host: str = HOST, allowed_hosts: str | Iterable[str] = ()
    ) -> None:
        """Run the server of `kgtrain serve`, until it is interrupted."""
        from kgtrain.api.server import serve

        def opened(path: Path) -> StoredModel:
            custom = {"custom": stored.settings.custom}
            return retyped(open_model(path, {}, stored.mappings), custom)

        stored = self._stored
        serve(stored, stored.folder, opened, host, port, as_names(allowed_hosts))

    def with_reranker(self, data: Any = None, **reading: Any) -> "Model":
        """Return an unsaved model with a new reranker, as `kgtrain rerank` does."""
        from kgtrain.api.rerank import reranked

        return Model(reranked(self._stored, data, _of_data(reading, self.with_reranker, NAMES)))

    def rules(
        self, relation: Name | Iterable[Name] | None = None, *, top: int | None = None
    ) -> list[dict[str, Any]]:
        """Return the rows of `kgtrain rules --json`, whose flags are the keywords."""
        from kgtrain.api.rerank import rule_rows

        return rule_rows(self._stored, relation, top)

    def build_index(self) -> dict[str, float]:
        """Build the indexes of `kgtrain index` in the model's folder, and return their recalls."""
        return self._context.indexes.build()

    def build_memory(
        self,
        output: StrPath,
        data: Any = None,
        *,
        overwrite: bool = False,
        neighbours: int | None = None,
        temperature: float | None = None,
        exact: bool = False,
        **reading: Any,
    ) -> None:
        """Write a memory, as by `kgtrain memory build`, whose flags are the keywords."""
        from kgtrain.api.memory import MemoryRequest, build_memory

        form, path = _of_data(reading, self.build_memory, NAMES), as_path(output)
        build_memory(self._stored, picked(MemoryRequest, locals(), reading=form, output=path))

    def export(
        self, output: StrPath, format: str = "parquet", *, overwrite: bool = False, **reading: Any
    ) -> list[Path]:
        """Write the vectors into the folder `output`, and return the files' paths."""
        from kgtrain.inference.export import export

        note_encoding(form := _of_data(reading, self.export, OF_ENTITIES), has_file=False)
        if format in ("numpy", "word2vec"):
            form.note_unused(OF_ENTITIES, "a format that holds only names")
        self._stored.verify()
        graph = with_descriptions(self._graph, form)
        return export(graph, self._stored.vectors, as_path(output), format, overwrite)

    def evaluate(
        self,
        data: Any = None,
        *,
        split: Literal["train", "valid", "test"] = "test",
        baselines: bool = True,
        false_triples: Any = None,
        valid_false_triples: Any = None,
        memory: StrPath | None = None,
        memory_weight: float | None = None,
        together_with: "Model | Iterable[Model]" = (),
        rerank: bool = True,
        graph: Any = None,
        negatives: Any = None,
        ranks: StrPath | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Return the figures of `kgtrain eval --json`, whose flags are the keywords.

        Without `data`, it ranks a split that the model keeps. A single table is ranked whole.
        """
        from kgtrain.api.evaluate import Evaluation

        require(split in SPLITS, f"split must be one of {SPLITS}")
        reading, flags = parted(settings, [EvalSettings, ComputeSettings], "evaluate")
        models = [model._stored for model in [self, *_models(together_with)]]
        paths = {"memory": path_of(memory), "ranks": path_of(ranks)}
        return picked(Evaluation, locals(), **paths).report(flags)

    def diagnose(self, data: Any = None, **settings: Any) -> list[dict[str, Any]]:
        """Return the figures of `kgtrain diagnose --json`, whose flags are the keywords."""
        from kgtrain.api.diagnose import diagnosed

        require_taken(settings, self.diagnose, {*DIAGNOSE_FLAGS, *NAMES})
        return diagnosed(self._stored, data, *parted(settings, SECTIONS, "diagnose"))

    def save(self, output: StrPath, *, overwrite: bool = False) -> None:
        """Write a model folder, which `load` and the commands take."""
        copy_model(self._stored, as_path(output), overwrite)


def _is_one(names: Any) -> bool:
    return isinstance(names, str) or not isinstance(names, Iterable)


def _models(others: "Model | Iterable[Model]") -> list[Model]:
    models = [*others] if isinstance(others, Iterable) else [others]
    require(all(isinstance(each, Model) for each in models), "together_with takes models")
    return models


def _contexts(models: list[Model], request: ListRequest) -> list[Context]:
    """The models' own, which keep what they work out, unless the request adds to them."""
    has_data = request.data is not None or request.graph is not None
    if request.texts or has_data or request.reading.given():
        return contexts_of([model._stored for model in models], request)
    return [model._context if request.rerank else model._unreranked for model in models]


def _of_data(
    keywords: dict[str, Any], caller: Callable[..., Any], taken: Collection[str]
) -> Reading:
    require_taken(keywords, caller, taken)
    return parted(keywords, [], caller.__name__)[0]


def add_to_memory(memory: StrPath, data: Any, **reading: Any) -> int:
    """Add facts to a memory, from any data that `train` takes, and return how many were new."""
    from kgtrain.api.memory import add_facts

    return add_facts(as_path(memory), data, parted(reading, [], "add_to_memory")[0])


def load(
    path: StrPath,
    *,
    score: ScoreFunction | None = None,
    mappings: StrPath | None = None,
    model_name: str | None = None,
    gamma: float | None = None,
    objective: str | None = None,
) -> Model:
    """Open a run or model folder, one of DGL-KE's, or one of bare .npy tables. No code is run.

    score: the function or module that the model was trained with, if that was your own.
    mappings: the folder of entities.tsv and relations.tsv, for tables that have no names.
    model_name, gamma: for bare tables, where their file names do not say, or it is RotatE.
    objective: "link" or "retrieval", to use only that head of a model that has both.
    """
    _, flags = parted({"model_name": model_name, "gamma": gamma}, [ModelSettings], "load")
    stored = open_model(as_path(path), given := with_score(flags, score), path_of(mappings))
    name = stored.settings.model_name
    if score is not None:
        require(
            stored.settings.score.is_custom, f"{path} holds a {name} model, which takes no score"
        )
        require(given["model_name"] == name, f"score is not what {path} was trained with")
    return Model(retyped(stored, given).only(objective))
