"""`kgtrain add`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_data_flags
from kgtrain.cli.models import OF_ENTITIES, with_descriptions
from kgtrain.data.reading import Reading
from kgtrain.errors import log
from kgtrain.sections import require

if TYPE_CHECKING:
    from kgtrain.model.folder import StoredModel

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
    from kgtrain.model.folder import copy_model, require_place
    from kgtrain.model.opening import open_model

    model, reading = open_model(arguments.model, {}), Reading.pick(vars(arguments))
    require_place(arguments.output, arguments.overwrite)
    grown = added(model, arguments.file, reading)
    copy_model(grown, arguments.output, arguments.overwrite)
    count = len(grown.graph.entities) - len(model.graph.entities)
    log.info(f"Saved the model, with {count:,} more entities, in {arguments.output}")


def added(model: "StoredModel", source: Any, reading: Reading) -> "StoredModel":
    import numpy as np

    from kgtrain.data.graph import Graph, places_of
    from kgtrain.data.lines import shown
    from kgtrain.data.texts import or_else, read_texts
    from kgtrain.model.newcomers import require_text, with_newcomers

    require_text(model, "adding entities")
    names, texts = read_texts(source, reading.encoding)
    require("" not in names.to_pylist(), "a text has no name")
    is_new = np.asarray(
        places_of(names.cast(model.graph.entities.type), model.graph.entities).is_null()
    )
    require(bool(is_new.any()), "there is nothing to add: the texts name no entity that is new")
    if len(known := names.filter(~is_new)):
        log.warning(
            f"the model has {len(known):,} of the names, such as {shown(known[0].as_py())}, and "
            "they keep their vectors"
        )
    new = with_descriptions(Graph(names.filter(is_new), model.graph.relations, {}), reading)
    require(
        not model.trained_with.get("typed_eval") or new.types is not None,
        "the model ranks by type, so an entity without one would be no answer: give "
        "--entity_types or --type_separator",
    )
    return with_newcomers(
        model, new, or_else(texts.filter(is_new), or_else(new.labels, new.entities))
    )
