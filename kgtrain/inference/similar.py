"""The entities or relations whose vectors are most like one's."""

from typing import Any

import numpy as np

from kgtrain.core.arrays import Floats, Ids
from kgtrain.core.errors import log
from kgtrain.core.scorer import finite
from kgtrain.inference.context import Context
from kgtrain.inference.questions import as_rows, candidates_of, described, ids_named, shortest
from kgtrain.inference.ranks import top_k
from kgtrain.inference.shortlists import Options
from kgtrain.kernels.scan import exactly

COLUMNS = ["rank", "name", "label", "type", "score", "degree", "untrained"]


def similar(
    context: Context, name: str, of_relations: bool, measure: str, options: Options
) -> list[dict[str, Any]]:
    """It is itself left out."""
    graph, scan = context.graph, context.vectors(of_relations, measure)
    own = ids_named(graph, [name], of_relations)
    has_text = context.model.settings.is_inductive and not of_relations
    if described(graph, own, of_relations)["degree"] == [0] and not has_text:
        log.warning(f"no training fact has {name!r}, so its vector says nothing")
    vector = scan.rows[own]
    listed = candidates_of(graph, options.candidates, options.types, of_relations)
    is_open = listed is None and measure == "cosine" and not (of_relations or options.is_exact)
    if is_open and (index := context.indexes["similar"]):
        listed = index.near(vector, options.top + 1)
    scores = finite(scan.scores(vector, listed))
    ids = np.arange(len(scan.rows)) if listed is None else listed
    scores[:, ids == own] = -np.inf

    def exact(_: Ids, places: Ids) -> Floats:
        return exactly(measure, vector, scan.rows[ids[places]]).astype(np.float32)

    for best in top_k((1, len(ids)), 1, options.top, lambda _: scores, exact):
        found = described(graph, ids[best.candidates], of_relations)
        found |= {"rank": [*range(1, len(best.scores) + 1)], "score": shortest(best.scores)}
        found["untrained"] = [None if degree is None else not degree for degree in found["degree"]]
        return as_rows({column: found[column] for column in COLUMNS})
    return []
