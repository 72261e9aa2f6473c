"""`kgtrain similar`."""

import argparse

from kgtrain.api.predict import MEASURES, SimilarRequest, contexts_of
from kgtrain.cli.flags import add_data_flags, add_model, add_model_flags, opened
from kgtrain.cli.predict import add_list_flags
from kgtrain.config.reading import Reading
from kgtrain.config.sections import picked
from kgtrain.data.loading import OF_ENTITIES, note_encoding

SUMMARY = "find the entities that are most like one"
USAGE = "%(prog)s MODEL NAME [flags]"
EXAMPLES = "kgtrain similar runs/sample city_7 --top 5"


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
    from kgtrain.core.terminal import print_rows
    from kgtrain.inference.shortlists import COLUMNS

    reading = Reading.pick(vars(arguments))
    note_encoding(reading, arguments.candidates is not None)
    request = picked(SimilarRequest, vars(arguments), reading=reading)
    (context,) = contexts_of([opened(arguments.model, arguments)], None, reading, request.texts)
    print_rows(request.rows(context), COLUMNS, arguments.json)
