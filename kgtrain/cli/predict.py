"""`kgtrain predict`."""

import argparse
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_data_flags
from kgtrain.cli.memory_use import add_memory_flags, with_memory
from kgtrain.cli.models import (
    OF_ENTITIES,
    add_model,
    add_model_flags,
    note_encoding,
    opened,
    triples_of,
    with_descriptions,
)
from kgtrain.data.reading import FOR_TEXT, NAMES, Reading
from kgtrain.errors import log
from kgtrain.sections import require

if TYPE_CHECKING:
    from kgtrain.answers.predict import Predictor
    from kgtrain.answers.source import Source
    from kgtrain.model.folder import StoredModel

SUMMARY = "find missing links, with the grounds to trust them"
USAGE = (
    "%(prog)s MODEL [MODEL ...] --head H --relation R [flags]\n"
    "       %(prog)s MODEL [MODEL ...] --queries FILE [flags]"
)
EXAMPLES = """kgtrain predict runs/sample --head person_7 --relation lives_with --explain
kgtrain predict runs/sample --queries questions.tsv --top 3"""

TOP, _PATHS = 10, 3
_PARTS = ("head", "relation", "tail")
_ENDS = ("head", "tail")
_FOR_LISTS = ("top", "candidates", "type", "include_known")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, several=True)
    add = parser.add_argument_group(
        "Question: leave out the part that you ask for, or none to judge triples"
    ).add_argument
    for part in _PARTS:
        add(f"--{part}", metavar="NAME", nargs="+", action="extend", help="several are pooled")
    for part in _ENDS:
        add(f"--{part}_text", metavar="TEXT", help=f"describes a {part}, for a retrieval head")
    add("--queries", metavar="FILE", help="instead: rows of head, relation and tail, with one ?")
    add = (group := parser.add_argument_group("Answers")).add_argument
    add_list_flags(group)
    add("--include_known", action="store_true", help="keep known facts among the answers")
    add("--symmetric", action="store_true", help="a fact holds both ways, and none is a loop")
    add(
        "--explain",
        action="store_true",
        help="show the paths that join each to the question, and a memory's facts for it",
    )
    add("--paths", metavar="N", type=int, help=f"so many for each [{_PATHS}]")
    add("--data", metavar="DATA", help="more known facts, or the graph of a model that keeps none")
    add_memory_flags(parser)
    add_data_flags(parser)
    add_model_flags(parser)


def add_list_flags(parser: "argparse._ActionsContainer") -> None:
    add = parser.add_argument
    add("--top", metavar="N", type=int, help=f"rows to give [{TOP}]")
    add("--candidates", metavar="FILE", type=Path, help="only the names that this lists")
    add("--type", metavar="TYPE", nargs="+", action="extend", help="only entities of these types")
    add("--exact", action="store_true", help="do not use the model's index")
    add("--json", action="store_true", help="print a JSON list, and not a table or TSV")


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.cli.rows import print_rows
    from kgtrain.data.name_lists import ids_of

    reading = Reading.pick(vars(arguments))
    models = [opened(path, arguments) for path in arguments.model]
    flags, texts = with_texts_named(vars(arguments))
    sources = sources_of(models, arguments.data, reading, texts)
    mixed = partial(with_memory, memory=arguments.memory, weight=arguments.memory_weight)
    predictor, graph = predictor_for(sources, flags, reading, mixed), sources[0].graph
    answers = predictor.answers()
    if len(predictor) > 1 and sys.stderr.isatty():
        from tqdm import tqdm

        answers = iter(tqdm(answers, total=len(predictor), unit="query", leave=False, delay=1))

    def labels(names: list[str]) -> dict[str, str]:
        if graph.labels is None:
            return {}
        found = graph.labels.take(ids_of(names, graph.entities, "")).to_pylist()
        return dict(zip(names, found, strict=True))

    print_rows(chain.from_iterable(answers), predictor.columns, arguments.json, labels)


def with_texts_named(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The flags, with a name in the place of each text; and the texts by those names."""
    named, texts = dict(flags), {}
    for part in _ENDS:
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
    from kgtrain.answers.source import Source
    from kgtrain.model.newcomers import with_strangers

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
    from kgtrain.answers.predict import Predictor, Wishes
    from kgtrain.answers.questions import WHOLE, pooled, tabled
    from kgtrain.arrays import RELATION_COLUMN
    from kgtrain.data.name_lists import as_names
    from kgtrain.scoring.spec import require_function

    for source in sources:
        require_function(source.model.settings)
    parts = [None if flags[part] is None else as_names(flags[part]) for part in _PARTS]
    if has_table := flags["queries"] is not None:
        require(parts == [None] * 3, "give --queries, or --head, --relation and --tail, not both")
        form = reading if flags["data"] is None else replace(reading, columns=None)
        questions = tabled(sources[0].graph, flags["queries"], form)
    else:
        questions = pooled(sources[0].graph, parts)
    if flags["data"] is None:
        used = {*OF_ENTITIES, *(*FOR_TEXT, "header", "columns") * has_table}
        reading.note_idle({*NAMES} - used, "a command without --data")
        note_encoding(reading, has_table or flags["candidates"] is not None)
    top, names, types = list_flags(flags, reading)
    for name in _FOR_LISTS if (questions.columns == WHOLE).all() else ():
        if flags[name] is not None and flags[name] is not False:
            log.warning(f"--{name} has no effect on whole triples, which each get their row")
    paths = count_of(flags, "paths", _PATHS) * bool(flags["explain"] or flags["paths"])
    wishes = Wishes(
        top, names, types, flags["include_known"], flags["symmetric"], paths, flags["exact"]
    )
    if flags["memory"] is not None and RELATION_COLUMN in questions.columns:
        log.warning("--memory has no effect on queries for relations")
    return Predictor([*map(mixed, sources)], questions, wishes)
