"""`kgtrain add`."""

import argparse
from pathlib import Path

from kgtrain.cli.flags import add_data_flags
from kgtrain.config.reading import Reading
from kgtrain.core.errors import log
from kgtrain.data.loading import OF_ENTITIES

SUMMARY = "add entities to a model by their texts, with no training"
USAGE = "%(prog)s MODEL FILE --output DIR [flags]"
EXAMPLES = "kgtrain add runs/drugs new_drugs.tsv --output models/drugs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a run or model folder with a retrieval head")
    add("file", metavar="FILE", type=Path, help="names and their texts")
    add("--output", metavar="DIR", type=Path, required=True, help="the new model folder")
    add("--overwrite", action="store_true", help="replace a model that is there")
    add_data_flags(parser, only=OF_ENTITIES)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.api.add import added
    from kgtrain.inference.loaders import open_model
    from kgtrain.inference.model_folder import copy_model, require_place

    model, reading = open_model(arguments.model, {}), Reading.pick(vars(arguments))
    require_place(arguments.output, arguments.overwrite)
    grown = added(model, arguments.file, reading)
    copy_model(grown, arguments.output, arguments.overwrite)
    count = len(grown.graph.entities) - len(model.graph.entities)
    log.info(f"Saved the model, with {count:,} more entities, in {arguments.output}")
