"""Adding a reranker to a trained model, and listing a model's rules."""

from dataclasses import replace
from typing import Any

import numpy as np

from kgtrain.api import TOP
from kgtrain.api.predict import count_of
from kgtrain.config.cost import LEAST_JUDGED, LEAST_VALID
from kgtrain.config.reading import DESCRIBING, NAMES, Reading
from kgtrain.core.arrays import NO_TRIPLES
from kgtrain.core.errors import log, require
from kgtrain.core.timers import Period
from kgtrain.data.loading import note_encoding, triples_of, with_descriptions
from kgtrain.data.name_lists import as_names
from kgtrain.heads.rules.readable import RuleReader
from kgtrain.inference.context import Context
from kgtrain.inference.model import StoredModel
from kgtrain.inference.questions import ids_named
from kgtrain.inference.reranker import building
from kgtrain.inference.reranker.stored import graph_of

RULE_COLUMNS = ["relation", "confidence", "support", "rule"]


def reranked(model: StoredModel, data: Any, reading: Reading) -> StoredModel:
    """`data` gives the splits that the model lacks, and adds to too few validation triples."""
    model.settings.require_function()
    model.verify()
    graph = model.graph
    if data is None:
        reading.note_unused({*NAMES} - {*DESCRIBING, "encoding"}, "a command without DATA")
        note_encoding(reading, has_file=False)
    else:
        given = triples_of(data, reading, "valid" if "train" in graph.splits else "train")
        names = [name for name in given.splits if not len(graph.splits.get(name, ()))]
        if len(few := graph.splits.get("valid", NO_TRIPLES)) < LEAST_VALID:
            names += {"valid"} & given.splits.keys() - {*names}
        if ignored := [name for name in given.splits if name not in names]:
            log.warning(f"the model keeps its own {' and '.join(ignored)} triples, and uses those")
        splits = {name: given.renumbered(name, graph, strict=name == "train") for name in names}
        if lost := sum(len(given.splits[name]) - len(own) for name, own in splits.items()):
            log.warning(f"{lost:,} held-out triples of DATA have a name that the model lacks")
        if "valid" in splits:
            splits["valid"] = np.concatenate([few, splits["valid"]])
        graph = replace(graph, splits=graph.splits | splits).described_by(given)
    model = replace(model, graph=with_descriptions(graph, reading), folder=None)
    require("train" in graph.splits, "the model keeps no triples: give the DATA that it learned")
    require(
        (count := len(Context(model, reranks=False).held_out)) >= LEAST_JUDGED,
        f"a reranker takes {LEAST_JUDGED} validation triples or more that the model was not "
        f"trained on, and there are {count}: give a file of such triples as DATA",
    )
    building.require_room(model, 0)
    with building.all_threads() as threads, Period() as period:
        model, found = building.with_reranker(model, threads, period)
    log.info(found.in_words())
    return model


def rule_rows(model: StoredModel, relations: Any, top: Any) -> list[dict[str, Any]]:
    graph, count = model.graph, count_of("top", top, TOP)
    ids = range(len(graph.relations))
    if relations is not None:
        ids = ids_named(graph, as_names(relations), are_relations=True).tolist()
    reader = RuleReader(
        graph_of(model, [building.training_triples(model)]), building.rules_of(model)
    )
    return [
        {"relation": graph.relations[relation].as_py(), **rule.row(graph)}
        for relation in ids
        for rule in reader.of_relation(relation, count)
    ]
