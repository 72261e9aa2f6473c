"""A model after some changes to its graph, for a small part of the training."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import Ids, SharedArray
from kgtrain.core.errors import log, require
from kgtrain.core.machine import allowed_cores
from kgtrain.data.changes import Changes, only_entities
from kgtrain.data.descriptions import or_else
from kgtrain.data.graph import Graph, places_of
from kgtrain.inference import sidecars
from kgtrain.inference.context import Context
from kgtrain.inference.mixtures import HAS_ROW
from kgtrain.inference.model import StoredModel, with_entities
from kgtrain.training.inner import trained

# All facts are visited alike. If new ones were repeated, their entities would outrank the rest.
_VISITS, _VISITS_IF_ALL_NEW, _LEAST_STEPS = 3, 20, 100
# Learning rates, in units of the root mean square of the entities' values. A model has no optimiser
# state, so Adagrad's first step moves every float by the whole rate, which takes steps to settle.
_NEW_RATE, _LEAST_RATE, _MOST_RATE, _SETTLING_STEPS = 0.3, 0.03, 0.5, 600


def updated(model: StoredModel, changes: Changes, forget: Ids, seed: int) -> StoredModel:
    model.verify()
    new = changes.graph
    grown = replace(_with_texts(model, new), graph=new, folder=None, calibration={}, unverified={})
    if "link" in model.settings.objective:
        grown = replace(grown, tables={**grown.tables, **_learned(model, changes, seed).tables})
    if HAS_ROW in grown.tables:
        has_row = SharedArray.copy_of((new.degrees > 0)[:, None].astype(np.float32))
        grown = replace(grown, tables={**grown.tables, HAS_ROW: has_row})
    return _brought_up_to_date(_without(grown, forget) if len(forget) else grown, model)


def _with_texts(model: StoredModel, graph: Graph) -> StoredModel:
    """With a retrieval head's rows for the new entities. Other heads must learn theirs."""
    old, objective = model.graph, model.settings.objective
    remedy = "train on the whole graph, with --init_from"
    has_new = len(graph.entities) > len(old.entities)
    if len(graph.relations) > len(old.relations):
        require(objective == ("link",), f"only a link head alone can take new relations: {remedy}")
    if not (has_new and model.settings.is_inductive):
        require(not has_new or "link" in objective, f"a decoder takes no new entities: {remedy}")
        return model
    start = len(old.entities)
    names, texts = graph.entities[start:], or_else(graph.labels, graph.entities)[start:]
    if own := graph.texts.get("entity_text"):
        texts = or_else(own[1].take(places_of(names, own[0].cast(names.type))), texts)
    else:
        log.warning(
            "there is no --entity_text, so the new entities' labels or names are their texts"
        )
    return with_entities(model, Graph(names, old.relations, {}), texts)


def _passes(known: Graph, changes: Changes) -> Iterator[tuple[bool, float, float]]:
    """For each: whether the known rows stay, its rate, and how often it visits a fact."""
    (graph, added, removed), count = changes, len(changes.graph.splits["train"])
    sizes = len(known.entities), len(known.relations)
    of_new = int(np.sum((added[:, ::2].max(axis=1) >= sizes[0]) | (added[:, 1] >= sizes[1])))
    share = min((len(added) + len(removed)) / count, 1)
    rate = min(max(_LEAST_RATE + share, 2 * math.sqrt(of_new / count)), _MOST_RATE)
    # A rate that is high enough for a few new rows would cost the known ones more than they gain.
    if sizes != (len(graph.entities), len(graph.relations)) and rate < _NEW_RATE / 2:
        yield True, _NEW_RATE, _VISITS / 2
        yield False, _LEAST_RATE + share, _VISITS / 2
    elif share:
        yield False, rate, max(_VISITS, _VISITS_IF_ALL_NEW * share)


def _learned(model: StoredModel, changes: Changes, seed: int) -> StoredModel:
    """The link head, trained a little further."""
    link, train = model.only("link"), changes.graph.splits["train"]
    settings = Settings.pick({**model.trained_with, **link.settings.stored()})
    passes, rows = [*_passes(link.graph, changes)], link.arrays[ENTITIES]
    if passes and settings.loss.has_edge_importance:
        log.warning("a model does not keep its triples' weights, so all count alike in an update")
    size = float(np.sqrt(np.mean(np.square(rows[:: 1 + len(rows) // 1000]))))
    data = replace(changes.graph, splits={"train": train}, ancestors=None)
    settling = min(_SETTLING_STEPS, model.trained_with.get("steps", 0) // 4)
    for is_frozen, rate, visits in passes:
        log.info("Training the new vectors." if is_frozen else "Training all vectors.")
        steps = math.ceil(visits * len(train) / settings.batch.triples)
        flags: dict[str, Any] = {"seed": seed, "valid": False, "rerank": False, "lr": size * rate}
        flags["steps"] = max(steps, _LEAST_STEPS, 0 if is_frozen else settling)
        flags |= {"freeze_known": is_frozen, "num_proc": 1, "num_thread": allowed_cores()}
        flags |= {"custom": custom} if (custom := model.settings.custom) else {}
        names = replace(link.graph, splits={}, ancestors=None)
        link = replace(
            trained(data, flags, replace(link, graph=names, reranker=None)), settings=link.settings
        )
    return link


def _without(model: StoredModel, forget: Ids) -> StoredModel:
    count = len(model.graph.entities)
    is_kept = ~np.isin(np.arange(count), forget)
    graph, tables = only_entities(model.graph, is_kept), dict(model.tables)
    for name, shape in model.shapes(model.settings, len(graph.entities)).items():
        if shape != (rows := tables[name].array).shape:
            tables[name] = SharedArray.zeros(shape, np.float32)
            np.compress(is_kept, rows, 0, tables[name].array)
    trained_with = dict(model.trained_with)
    if listed := trained_with.get("eval_candidates"):
        names = pa.array(listed, graph.entities.type)
        is_left = places_of(names, model.graph.entities.take(forget)).is_null()
        trained_with["eval_candidates"] = names.filter(is_left).to_pylist()
    return replace(model, graph=graph, tables=tables, trained_with=trained_with)


def _brought_up_to_date(model: StoredModel, earlier: StoredModel) -> StoredModel:
    """Its rules are mined again, for the reranker's network, and its probabilities are fitted."""
    model = replace(model, graph=replace(model.graph, texts={}, held_out={}), inductive={})
    if earlier.reranker is not None:
        from kgtrain.inference.reranker import building

        log.info("Mining rules.")
        model = building.with_new_rules(model, earlier)
    Context(model, reranks=False).calibration.prepare()
    if not model.calibration and sidecars.is_of(earlier.calibration, earlier.arrays):
        # With no validation triples, as after --refit, the earlier one is all that there is.
        model.calibration.update(sidecars.with_fingerprint(earlier.calibration, model.arrays))
    return model
