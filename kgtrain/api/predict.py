"""Asking for missing links, and for like entities."""

import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.api import MEASURES, PARTS, PATHS, TOP
from kgtrain.config.reading import FOR_FORMATS, NAMES, OF_ENTITIES, Reading, Weights
from kgtrain.core.arrays import RELATION_COLUMN, Floats
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.loading import load_data, note_encoding, triples_of, with_descriptions
from kgtrain.data.name_lists import as_names, listed
from kgtrain.inference.context import Context
from kgtrain.inference.interpolation import MemoryContext
from kgtrain.inference.model import StoredModel, with_texts
from kgtrain.inference.patterns import Pattern, answer_rows
from kgtrain.inference.predict import Predictor
from kgtrain.inference.questions import WHOLE, of_relations, pooled, tabled
from kgtrain.inference.shortlists import Options, similar

_FOR_LISTS = ("top", "candidates", "type", "include_known")
_UNSEEN = "<text>"


@dataclass(frozen=True, kw_only=True)
class ListRequest:
    """The fields are named as the flags are."""

    reading: Reading
    top: int | None = None
    candidates: Any = None
    type: Any = None
    exact: bool = False
    data: Any = None
    rerank: bool = True
    graph: Any = None

    @property
    def texts(self) -> dict[str, str]:
        """Of entities that the model lacks, by the names that stand for them."""
        return {}

    def options(self, **more: Any) -> Options:
        types = None if self.type is None else as_names(self.type)
        require(types is None or bool(types), "--type has no names")
        top, names = count_of("top", self.top, TOP), self.candidates
        names = None if names is None else listed(names, self.reading.encoding, "--candidates")
        return Options(top, names, types, self.exact, **more)


@dataclass(frozen=True, kw_only=True)
class PredictRequest(ListRequest):
    head: Any = None
    relation: Any = None
    tail: Any = None
    head_text: str | None = None
    tail_text: str | None = None
    queries: Any = None
    skip_unknown: bool = False
    include_known: bool = False
    symmetric: bool = False
    explain: bool = False
    paths: int | None = None
    memory: Path | None = None
    memory_weight: float | None = None

    @property
    def texts(self) -> dict[str, str]:
        texts = {}
        for part, text in zip(PARTS[::2], (self.head_text, self.tail_text), strict=True):
            if text is not None:
                require(getattr(self, part) is None, f"give --{part} or --{part}_text, not both")
                texts[f"<{part}_text>"] = _one_text(f"{part}_text", text)
        return texts

    def predictor(
        self, contexts: Sequence[Context], mixed: Callable[..., Context] | None = None
    ) -> Predictor:
        """`mixed` gives a model its memory, which may be slow, so the question is checked first."""

        for context in contexts:
            context.model.settings.require_function()
        reading, texts = self.reading, self.texts
        has_none = self.data is None and self.graph is None
        named = (f"<{p}_text>" if f"<{p}_text>" in texts else getattr(self, p) for p in PARTS)
        parts = [None if names is None else as_names(names) for names in named]
        if has_table := self.queries is not None:
            is_alone = parts == [None] * 3
            require(is_alone, "give --queries, or --head, --relation and --tail, not both")
            form = reading if has_none else replace(reading, columns=None)
            questions = tabled(contexts[0].graph, self.queries, form, self.skip_unknown)
        elif parts[1] and parts[::2] == [None] * 2:
            questions = of_relations(contexts[0].graph, parts[1])
        else:
            questions = pooled(contexts[0].graph, parts)
        if self.skip_unknown and not has_table:
            log.warning("--skip_unknown has no effect without --queries")
        if has_none:
            used = {*OF_ENTITIES, *(*FOR_FORMATS, "header", "columns") * has_table}
            reading.note_unused({*NAMES} - used, "a command without --data")
            note_encoding(reading, has_table or self.candidates is not None)
        paths = count_of("paths", self.paths, PATHS) * bool(self.explain or self.paths)
        options = self.options(
            include_known=self.include_known, is_symmetric=self.symmetric, paths=paths
        )
        for name in _FOR_LISTS if {*questions.columns.tolist()} == {WHOLE} else ():
            if getattr(self, name) is not None and getattr(self, name) is not False:
                log.warning(f"--{name} has no effect on whole triples, which each get their row")
        if self.memory is not None and RELATION_COLUMN in questions.columns:
            log.warning("--memory has no effect on queries for relations")
        memory = self.memory, self.memory_weight
        return Predictor([(mixed or with_memory)(c, *memory) for c in contexts], questions, options)


@dataclass(frozen=True, kw_only=True)
class QueryRequest(ListRequest):
    where: Any
    without: Any = ()
    select: str | None = None
    skip_known: bool = False

    def pattern(self, context: Context) -> Pattern:
        def conditions(flag: str) -> list[list[str]]:
            rows = [*map(as_names, getattr(self, flag) or ())]
            is_valid = all(len(row) == 3 for row in rows)
            require(is_valid, f"{flag} takes a list of (head, relation, tail) triples")
            return rows

        context.model.settings.require_function()
        note_encoding(self.reading, self.candidates is not None)
        return Pattern(context.graph, conditions("where"), conditions("without"), self.select)

    def rows(self, context: Context) -> list[dict[str, Any]]:
        return answer_rows(
            context, self.pattern(context), self.options(include_known=not self.skip_known)
        )


@dataclass(frozen=True, kw_only=True)
class SimilarRequest(ListRequest):
    name: Any = None
    text: str | None = None
    vector: Any = None
    measure: str = "cosine"
    relations: bool = False

    @property
    def texts(self) -> dict[str, str]:
        given = (
            self.name is not None and bool(as_names(self.name)),
            self.text is not None,
            self.vector is not None,
        )
        require(sum(given) == 1, "give one of NAME, --text and --vector")
        if self.text is None:
            return {}
        text = _one_text("text", self.text)
        require(not self.relations, "--text describes an entity: drop --relations")
        return {_UNSEEN: text}

    def rows(self, context: Context) -> list[dict[str, Any]]:
        require(self.measure in MEASURES, f"--measure must be one of {MEASURES}")
        note_encoding(self.reading, self.candidates is not None)
        asked: Any = [_UNSEEN] if self.texts else as_names(self.name)
        asked = asked if self.vector is None else _as_vector(self.vector)
        return similar(context, asked, self.relations, self.measure, self.options())


def _as_vector(values: Any) -> Floats:
    """Or its numbers as text, with commas or spaces between them."""
    values = values.strip("[] ").replace(",", " ").split() if isinstance(values, str) else values
    with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        if (vector := np.asarray(values, np.float32)).ndim == 1 and np.isfinite(vector @ vector):
            return vector
    raise KgtrainError("--vector must be one list of finite numbers")


def _one_text(flag: str, text: str) -> str:
    require(isinstance(text, str) and bool(text.strip()), f"--{flag} must be one text")
    return text


def count_of(flag: str, count: Any, default: int) -> int:
    count = default if count is None else count
    is_valid = isinstance(count, numbers.Integral) and 0 < int(count) < 2**31
    require(is_valid, f"--{flag} must be a whole number from 1 on, not {count!r}")
    return int(count)


def contexts_of(models: Sequence[StoredModel], request: ListRequest) -> list[Context]:
    """With the facts, descriptions and unseen entities that the request brings along."""
    data, reading, texts = request.data, request.reading, request.texts
    if request.graph is not None:
        require(data is None and not texts, "--graph takes no --data, and no question in free text")
        memory = getattr(request, "memory", None)
        return [Context(on_other_graph(models, request.graph, reading, request.rerank, memory))]
    graph = None if data is None else triples_of(data, reading, "train")
    if graph and graph.descriptions:
        models = [replace(model, graph=model.graph.described_by(graph)) for model in models]
    first = replace(models[0], graph=with_descriptions(models[0].graph, reading))
    models = [with_texts(model, texts) if texts else model for model in [first, *models[1:]]]
    return [Context(model, graph, len(texts), request.rerank) for model in models]


def on_other_graph(
    models: Sequence[StoredModel], data: Any, reading: Reading, reranks: bool, memory: Path | None
) -> StoredModel:
    from kgtrain.inference.reranker.building import on_graph

    require(len(models) == 1, "--graph takes one model")
    require(reranks, "--graph is ranked by rules alone: drop --no_rerank")
    require(memory is None, "a memory knows only the model's own entities: drop it, or --graph")
    return on_graph(models[0], load_data(data, reading, Weights.IGNORED))


def with_memory(context: Context, memory: Path | None, weight: Any) -> Context:
    if memory is None:
        require(weight is None, "--memory_weight needs --memory")
        return context

    context.model.settings.require_function()
    is_valid = weight is None or (isinstance(weight, numbers.Real) and 0 <= float(weight) <= 1)
    require(is_valid, f"--memory_weight must be from 0 to 1, not {weight!r}")
    return MemoryContext(context, memory, None if weight is None else float(weight))
