"""Adding entities to a model by their texts."""

from typing import Any

import numpy as np

from kgtrain.config.reading import Reading
from kgtrain.core.errors import log, require
from kgtrain.data.descriptions import or_else, read_texts
from kgtrain.data.graph import Graph, places_of
from kgtrain.data.loading import with_descriptions
from kgtrain.data.tables import shown
from kgtrain.inference.model import StoredModel, require_inductive, with_entities


def added(model: StoredModel, source: Any, reading: Reading) -> StoredModel:

    require_inductive(model, "adding entities")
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
    return with_entities(
        model, new, or_else(texts.filter(is_new), or_else(new.labels, new.entities))
    )
