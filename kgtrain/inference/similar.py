"""The entities or relations whose vectors are most like one's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kgtrain.core.errors import log
from kgtrain.inference.questions import as_rows, candidates_of, described, ids_named, shortest
from kgtrain.inference.source import Source
from kgtrain.kernels.scan import exactly
from kgtrain.kernels.top import SPARE, best, finite

COLUMNS = ["rank", "name", "label", "type", "score", "degree", "untrained"]


def similar(
    source: Source,
    name: str,
    *,
    top: int,
    measure: str,
    of_relations: bool,
    names: Sequence[str] | None,
    types: Sequence[str] | None,
    is_exact: bool,
) -> list[dict[str, Any]]:
    """It is itself left out."""
    graph, scan = source.graph, source.likeness(of_relations, measure)
    own = ids_named(graph, [name], of_relations)
    if described(graph, own, of_relations)["degree"] == [0] and (
        of_relations or not source.model.has_text
    ):
        log.warning(f"no training fact has {name!r}, so its vector says nothing")
    vector, candidates = scan.rows[own], candidates_of(graph, names, types, of_relations)
    is_open = candidates is None and measure == "cosine" and not (of_relations or is_exact)
    if is_open and (index := source.indexes["similar"]):
        candidates = index.near(vector, top + 1)
    places = best(finite(scan.scores(vector, candidates))[0], top + 1 + SPARE)
    ids = np.setdiff1d(places if candidates is None else candidates[places], own)
    scores = exactly(measure, vector, scan.rows[ids]).astype(np.float32)
    order = best(scores, top)
    found = described(graph, ids[order], of_relations)
    found |= {"rank": [*range(1, len(order) + 1)], "score": shortest(scores[order])}
    found["untrained"] = [None if degree is None else not degree for degree in found["degree"]]
    return as_rows({column: found[column] for column in COLUMNS})
