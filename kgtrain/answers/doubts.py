"""What in a question makes its answers worth less than they seem."""

from collections.abc import Iterator

import numpy as np

from kgtrain.answers.grounds import Grounds
from kgtrain.answers.questions import Questions
from kgtrain.arrays import RELATION_COLUMN, SIDE_OF
from kgtrain.data.graph import Names


def doubts(grounds: Grounds, questions: Questions) -> Iterator[str]:
    graph, (pools, columns) = grounds.graph, questions
    for column, side in SIDE_OF.items():
        ids = np.unique(pools[columns != column, :, column])
        names = _some(graph.entities, ids[graph.degrees[ids] == 0])
        if names and not grounds.model.has_text:
            yield f"no training fact has the {side} {names}, so the model can only guess"
        if domains := grounds.types_taken:
            given = pools[(columns != column) & (columns != RELATION_COLUMN)].reshape(-1, 3)
            given = given[given[:, column] < len(graph.entities) - grounds.strangers]
            ids = given[:, column]
            is_taken = domains.sets[domains.asked(side, given[:, 1]), domains.types[ids]]
            if names := _some(graph.entities, ids[~is_taken]):
                yield f"the relation never has a {side} of the type of {names}: ends swapped?"
    ids = np.unique(pools[columns != RELATION_COLUMN, :, RELATION_COLUMN])
    if names := _some(graph.relations, ids[graph.sizes[ids] == 0]):
        yield f"no training fact has the relation {names}, so the model can only guess"
    valid = graph.splits.get("valid")
    if valid is not None and (names := _some(graph.relations, np.setdiff1d(ids, valid[:, 1]))):
        yield f"no validation triple has the relation {names}, so its probabilities are rough"


def _some(names: Names, ids: np.ndarray) -> str:
    if not len(ids := np.unique(ids)):
        return ""
    return repr(names[ids[0]].as_py()) + f" and {len(ids) - 1:,} more" * (len(ids) > 1)
