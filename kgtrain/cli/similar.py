"""`kgtrain similar`."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_data_flags
from kgtrain.cli.models import OF_ENTITIES, add_model, add_model_flags, note_encoding, opened
from kgtrain.cli.predict import add_list_flags, list_flags, sources_of
from kgtrain.data.reading import Reading
from kgtrain.sections import require

if TYPE_CHECKING:
    from kgtrain.answers.source import Source

SUMMARY = "find the entities that are most like one"
USAGE = "%(prog)s MODEL NAME [flags]"
EXAMPLES = "kgtrain similar runs/sample city_7 --top 5"
MEASURES = ("cosine", "dot", "l1", "l2", "ext_jaccard")
_STRANGER = "<text>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("name", metavar="NAME", nargs="?", help="an entity")
    add("--text", help="instead: describes one, for a retrieval head")
    add("--relations", action="store_true", help="NAME is a relation: find like relations")
    add("--measure", choices=MEASURES, default="cosine", help="distances are negated [cosine]")
    add_list_flags(parser)
    add_data_flags(parser, only=OF_ENTITIES)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.answers.similar import COLUMNS
    from kgtrain.cli.rows import print_rows

    reading = Reading.pick(vars(arguments))
    note_encoding(reading, arguments.candidates is not None)
    model = opened(arguments.model, arguments)
    (source,) = sources_of([model], None, reading, texts_of(vars(arguments)))
    print_rows(rows_for(source, vars(arguments), reading), COLUMNS, arguments.json)


def texts_of(flags: Mapping[str, Any]) -> dict[str, str]:
    require((flags["name"] is None) != (flags["text"] is None), "give NAME or --text, and not both")
    if (text := flags["text"]) is None:
        return {}
    require(isinstance(text, str) and bool(text.strip()), "--text must be one text")
    require(not flags["relations"], "--text describes an entity: drop --relations")
    return {_STRANGER: text}


def rows_for(source: "Source", flags: Mapping[str, Any], reading: Reading) -> list[dict[str, Any]]:
    from kgtrain.answers.similar import similar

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
