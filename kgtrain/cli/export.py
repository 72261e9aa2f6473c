"""`kgtrain export`."""

import argparse
from pathlib import Path

from kgtrain.cli.flags import add_data_flags, add_model, add_model_flags, opened
from kgtrain.config.reading import Reading
from kgtrain.data.loading import OF_ENTITIES, note_encoding, with_descriptions

SUMMARY = "write a model's vectors, with their names, for other programs"
USAGE = "%(prog)s MODEL --output DIR [--format FORMAT] [flags]"
EXAMPLES = "kgtrain export runs/sample --output vectors --format word2vec"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--output", metavar="DIR", type=Path, required=True, help="the folder for the files")
    formats = "parquet", "tsv", "numpy", "word2vec", "projector"
    add("--format", choices=formats, default="parquet", help="[parquet]")
    add("--overwrite", action="store_true", help="replace files of those names")
    add_data_flags(parser, only=OF_ENTITIES)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.inference.export import export

    model, reading = opened(arguments.model, arguments), Reading.pick(vars(arguments))
    note_encoding(reading, has_file=False)
    if arguments.format in ("numpy", "word2vec"):
        reading.note_unused(OF_ENTITIES, "a format that holds only names")
    model.verify()
    graph = with_descriptions(model.graph, reading)
    paths = export(graph, model.vectors, arguments.output, arguments.format, arguments.overwrite)
    print(*paths, sep="\n")
