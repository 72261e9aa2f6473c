"""What a person looks up: a name by its label, an entity's facts, and those that it may lack."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from kgtrain.core.arrays import SIDE_OF, Triples
from kgtrain.core.scorer import as_queries
from kgtrain.data.graph import Graph
from kgtrain.data.name_lists import like
from kgtrain.inference.context import Context
from kgtrain.inference.predict import Predictor, Row
from kgtrain.inference.questions import Questions, as_rows, described, ids_named, names_and_labels
from kgtrain.inference.shortlists import Options, similar

_NEIGHBOURS, _SHARING = 10, 4  # a relation is asked about if so many of the like entities have it
_MOST_ASKED, _OF_EACH = 32, 3  # questions about an entity, and the answers that each may give


def search(graph: Graph, text: str, of_relations: bool, top: int) -> list[Row]:
    """Whole matches come first, then beginnings, then parts, each by degree. Or else like ones."""
    texts = names_and_labels(graph, of_relations)
    merits, text = np.zeros(len(texts[0]), np.int8), text.strip()
    for names in (each for each in texts if each is not None):
        are_there = (pc.match_substring(names, word, ignore_case=True) for word in text.split())
        ids = np.flatnonzero(np.all([np.ones(len(names), bool), *are_there], axis=0))
        begins = np.asarray(pc.starts_with(own := names.take(ids), text, ignore_case=True))
        is_whole = begins & (np.asarray(pc.utf8_length(own)) == len(text)) & bool(text)
        merits[ids] = np.maximum(merits[ids], 1 + begins + is_whole)
    ids = np.flatnonzero(merits)
    sizes = (graph.sizes if of_relations else graph.degrees)[ids] if graph.splits else ids * 0
    ids = ids[np.lexsort((-sizes, -merits[ids]))] if len(ids) else np.array(like(text, *texts), int)
    return as_rows(described(graph, ids[:top], of_relations))


def facts_of(context: Context, name: str, top: int) -> dict[str, Any]:
    """The entity, with `top` facts of each relation and side: those of the best-known entities."""
    graph, groups = context.graph, []
    (entity,) = as_rows(described(graph, own := ids_named(graph, [name], False), False))
    for column, side in SIDE_OF.items():
        relations, answers, splits = context.known(column, _queries(graph, own[0], column))
        for relation in np.unique(relations):
            places = np.flatnonzero(relations == relation)
            places = places[np.unique(answers[places], return_index=True)[1]]
            shown = places[np.argsort(-graph.degrees[answers[places]], kind="stable")[:top]]
            rows = as_rows(described(graph, answers[shown], False) | {"known": splits[shown]})
            group = {"relation": graph.relations[relation].as_py(), "side": side}
            groups.append(group | {"count": len(places), "rows": rows})
    return entity | {"facts": sorted(groups, key=lambda group: group["side"] == "head")}


def missing_facts(context: Context, name: str, top: int) -> list[Row]:
    """The likeliest, among the relations that it has, or that the entities most like it have."""
    graph = context.graph
    (entity,), counts = ids_named(graph, [name], False), Counter[tuple[int, int]]()
    near = similar(context, [name], False, "cosine", Options(_NEIGHBOURS))
    for each in [entity, *ids_named(graph, [row["name"] for row in near], False)]:
        for column in SIDE_OF:
            own = np.unique(context.known(column, _queries(graph, each, column)).queries).tolist()
            counts.update({(column, r): _SHARING if each == entity else 1 for r in own})
    asked = [role for role, count in counts.most_common(_MOST_ASKED) if count >= _SHARING]
    if not asked:
        return []
    pools = np.array([_queries(graph, entity, column)[[relation]] for column, relation in asked])
    questions = Questions(pools, np.array([column for column, _ in asked]))
    rows = [
        row for own in Predictor([context], questions, Options(_OF_EACH)).answers() for row in own
    ]
    rows.sort(key=lambda row: (-(row["probability"] or 0), row["rank"]))
    return [row | {"query": 1, "rank": rank} for rank, row in enumerate(rows[:top], 1)]


def _queries(graph: Graph, entity: int, column: int) -> Triples:
    """One for each relation."""
    relations = np.arange(len(graph.relations))
    return as_queries(SIDE_OF[column], np.full(len(relations), entity), relations)
