"""`kgtrain similar`."""

import argparse

from kgtrain.actions.data import OF_ENTITIES, note_encoding
from kgtrain.actions.predict import sources_of
from kgtrain.actions.similar import MEASURES, rows_for, texts_of
from kgtrain.cli.data import add_data_flags
from kgtrain.cli.models import add_model, add_model_flags, opened
from kgtrain.cli.predict import add_list_flags
from kgtrain.data.reading import Reading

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
    from kgtrain.answers.similar import COLUMNS
    from kgtrain.terminal.rows import print_rows

    reading = Reading.pick(vars(arguments))
    note_encoding(reading, arguments.candidates is not None)
    model = opened(arguments.model, arguments)
    (source,) = sources_of([model], None, reading, texts_of(vars(arguments)))
    print_rows(rows_for(source, vars(arguments), reading), COLUMNS, arguments.json)
