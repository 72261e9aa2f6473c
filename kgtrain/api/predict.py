"""Asking for missing links, and for like entities. Imports are late, since --help reads this."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.core.errors import log, require
from kgtrain.data.loading import OF_ENTITIES, note_encoding, triples_of, with_descriptions
from kgtrain.data.reading import FOR_TEXT, NAMES, Reading

if TYPE_CHECKING:
    from kgtrain.inference.model import StoredModel
    from kgtrain.inference.predict import Predictor
    from kgtrain.inference.source import Source

TOP, PATHS = 10, 3
PARTS = ("head", "relation", "tail")
ENDS = ("head", "tail")
_FOR_LISTS = ("top", "candidates", "type", "include_known")
MEASURES = ("cosine", "dot", "l1", "l2", "ext_jaccard")
_STRANGER = "<text>"


def with_texts_named(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The flags, with a name in the place of each text; and the texts by those names."""
    named, texts = dict(flags), {}
    for part in ENDS:
        if (text := flags[f"{part}_text"]) is not None:
            require(flags[part] is None, f"give --{part} or --{part}_text, not both")
            require(isinstance(text, str) and bool(text.strip()), f"--{part}_text must be one text")
            named[part] = f"<{part}_text>"
            texts[named[part]] = text
    return named, texts


def sources_of(
    models: Sequence["StoredModel"],
    data: Any,
    reading: Reading,
    texts: Mapping[str, str] | None = None,
) -> list["Source"]:
    """`texts` are of entities that a question brings along."""
    from kgtrain.inference.source import Source
    from kgtrain.inference.unseen import with_strangers

    graph = None if data is None else triples_of(data, reading, "train")
    if graph and graph.descriptions:
        models = [replace(model, graph=model.graph.described_by(graph)) for model in models]
    first = replace(models[0], graph=with_descriptions(models[0].graph, reading))
    models = [with_strangers(model, texts) if texts else model for model in [first, *models[1:]]]
    return [Source(model, graph, len(texts or ())) for model in models]


def count_of(flags: Mapping[str, Any], name: str, default: int) -> int:
    count = default if flags[name] is None else flags[name]
    is_valid = isinstance(count, numbers.Integral) and 0 < int(count) < 2**31
    require(is_valid, f"--{name} must be a whole number from 1 on, not {count!r}")
    return int(count)


def list_flags(flags: Mapping[str, Any], reading: Reading) -> tuple[int, Any, Any]:
    """The top, and the names and types of the candidates."""
    from kgtrain.data.name_lists import as_names, listed

    names, types = flags["candidates"], flags["type"]
    require(types is None or bool(as_names(types)), "--type has no names")
    return (
        count_of(flags, "top", TOP),
        None if names is None else listed(names, reading.encoding, "--candidates"),
        None if types is None else as_names(types),
    )


def predictor_for(
    sources: Sequence["Source"],
    flags: Mapping[str, Any],
    reading: Reading,
    mixed: Callable[["Source"], "Source"],
) -> "Predictor":
    """`mixed` gives a model its memory, which may be slow, so the question is checked first."""
    from kgtrain.config.spec import require_function
    from kgtrain.core.arrays import RELATION_COLUMN
    from kgtrain.data.name_lists import as_names
    from kgtrain.inference.predict import Predictor, Wishes
    from kgtrain.inference.questions import WHOLE, pooled, tabled

    for source in sources:
        require_function(source.model.settings)
    parts = [None if flags[part] is None else as_names(flags[part]) for part in PARTS]
    if has_table := flags["queries"] is not None:
        require(parts == [None] * 3, "give --queries, or --head, --relation and --tail, not both")
        form = reading if flags["data"] is None else replace(reading, columns=None)
        questions = tabled(sources[0].graph, flags["queries"], form)
    else:
        questions = pooled(sources[0].graph, parts)
    if flags["data"] is None:
        used = {*OF_ENTITIES, *(*FOR_TEXT, "header", "columns") * has_table}
        reading.note_unused({*NAMES} - used, "a command without --data")
        note_encoding(reading, has_table or flags["candidates"] is not None)
    top, names, types = list_flags(flags, reading)
    for name in _FOR_LISTS if (questions.columns == WHOLE).all() else ():
        if flags[name] is not None and flags[name] is not False:
            log.warning(f"--{name} has no effect on whole triples, which each get their row")
    paths = count_of(flags, "paths", PATHS) * bool(flags["explain"] or flags["paths"])
    wishes = Wishes(
        top, names, types, flags["include_known"], flags["symmetric"], paths, flags["exact"]
    )
    if flags["memory"] is not None and RELATION_COLUMN in questions.columns:
        log.warning("--memory has no effect on queries for relations")
    return Predictor([*map(mixed, sources)], questions, wishes)


def with_memory(source: "Source", memory: Path | None, weight: Any) -> "Source":
    if memory is None:
        require(weight is None, "--memory_weight needs --memory")
        return source
    from kgtrain.config.spec import require_function
    from kgtrain.inference.interpolation import Remembering

    require_function(source.model.settings)
    is_valid = weight is None or (isinstance(weight, numbers.Real) and 0 <= float(weight) <= 1)
    require(is_valid, f"--memory_weight must be from 0 to 1, not {weight!r}")
    return Remembering(source, memory, None if weight is None else float(weight))


def texts_of(flags: Mapping[str, Any]) -> dict[str, str]:
    require((flags["name"] is None) != (flags["text"] is None), "give NAME or --text, and not both")
    if (text := flags["text"]) is None:
        return {}
    require(isinstance(text, str) and bool(text.strip()), "--text must be one text")
    require(not flags["relations"], "--text describes an entity: drop --relations")
    return {_STRANGER: text}


def rows_for(source: "Source", flags: Mapping[str, Any], reading: Reading) -> list[dict[str, Any]]:
    from kgtrain.inference.similar import similar

    require(flags["measure"] in MEASURES, f"--measure must be one of {MEASURES}")
    top, names, types = list_flags(flags, reading)
    return similar(
        source,
        _STRANGER if flags["name"] is None else str(flags["name"]),
        top=top,
        measure=flags["measure"],
        of_relations=flags["relations"],
        names=names,
        types=types,
        is_exact=flags["exact"],
    )
