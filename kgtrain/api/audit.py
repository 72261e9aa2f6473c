"""Which facts of a graph are likeliest to be wrong, by cross-validation."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from kgtrain.api import AUDITED, FOLDS
from kgtrain.api.predict import count_of
from kgtrain.config.reading import Reading, Weights
from kgtrain.core.arrays import Ids, Triples, joined
from kgtrain.core.errors import log, require
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import first_occurrences, is_seen_in_training, without
from kgtrain.data.loading import load_data
from kgtrain.data.tables import TRIPLE
from kgtrain.inference.context import Context
from kgtrain.inference.questions import as_rows, described, shortest
from kgtrain.training.inner import trained

_MOST_FOLDS = 100


def audit_rows(
    data: Any, reading: Reading, flags: dict[str, Any], top: Any, folds: Any
) -> list[dict[str, Any]]:
    top, folds = count_of("top", top, AUDITED), count_of("folds", folds, FOLDS)
    require(2 <= folds <= _MOST_FOLDS, f"--folds must be from 2 to {_MOST_FOLDS}, not {folds}")
    graph = load_data(data, reading, Weights.REFUSED)
    facts = joined(graph.splits.values())
    facts = facts[first_occurrences(graph, facts)]
    require(len(facts) >= folds, f"the data has {len(facts)} facts, which is fewer than --folds")
    flags = {"seed": 0, "rerank": False, **flags}
    deadline = time.monotonic() + flags.get("time_limit", 0)
    order = generator(flags["seed"], Stream.FOLDS).permutation(len(facts))
    judged = np.full((len(facts), 2, 3), np.nan)
    for number, fold in enumerate(np.array_split(order, folds)):
        log.info(f"Training model {number + 1} of {folds}, without {len(fold):,} of the facts.")
        if "time_limit" in flags:
            flags["time_limit"] = max((deadline - time.monotonic()) / (folds - number), 1.0)
        own = replace(graph, splits={"train": without(facts, fold)}, weights=None, parts=None)
        model = trained(own, flags)
        flags.setdefault("regularization_coef", model.trained_with["regularization_coef"])
        fold = fold[is_seen_in_training(model.graph, facts[fold])]
        judged[fold] = np.stack([_judged(Context(model), facts[fold], end) for end in (0, 2)], 1)
    return _rows(graph, facts, judged, top)


def _judged(context: Context, triples: Triples, column: int) -> np.ndarray:
    """(triples, 3): each answer's score and its rank, and the answer that is expected.

    A softmax shares 1 among all of a query's answers, so it is multiplied by their number.
    """
    found = np.empty((len(triples), 3))
    for part, scores in context.scans(column, triples, context.ranker):
        places = np.arange(len(part)), triples[part, column]
        own, highest = scores[places], scores.max(axis=1)
        total = np.exp((scores - highest[:, None]).clip(-50)).sum(axis=1)
        rows, answers, _ = context.known(column, triples[part])
        logs = own - highest + np.log((1 + np.bincount(rows, minlength=len(part))) / total)
        context.mask(column, triples[part], scores)
        scores[rows, answers], scores[places] = -np.inf, own
        ranks = 1 + (scores > own[:, None]).sum(axis=1)
        found[part] = np.stack([logs, ranks, scores.argmax(axis=1)], 1)
    return found


def _rows(graph: Graph, facts: Triples, judged: np.ndarray, top: int) -> list[dict[str, Any]]:
    scores = judged[..., 0].mean(axis=1)
    if lone := np.isnan(scores).sum():
        log.warning(
            f"{lone:,} facts are not judged, since the model that lacked them had no other fact "
            "of one of their names, as with a misspelled one. They come last, without scores"
        )
    worst: Ids = np.argsort(scores, kind="stable")[: min(top, len(facts) - lone)]
    worst = np.append(worst, np.flatnonzero(np.isnan(scores))[:top])
    found: dict[str, Any] = {"rank": [*range(1, len(worst) + 1)]}
    for column, role in enumerate(TRIPLE):
        own = described(graph, facts[worst, column], column == 1)
        found |= {role: own["name"], f"{role}_label": own["label"]}
    found["score"] = shortest(scores[worst])
    for side, (_, ranks, expected) in zip(
        TRIPLE[::2], np.nan_to_num(judged[worst]).transpose(1, 2, 0), strict=True
    ):
        own = described(graph, expected.astype(int), False)
        found |= {f"{side}_rank": ranks.astype(int).tolist(), f"expected_{side}": own["name"]}
        found[f"expected_{side}_label"] = own["label"]
    rows = as_rows({column: found[column] for column in COLUMNS})
    blank = dict.fromkeys(["rank", *COLUMNS[COLUMNS.index("score") :]])
    return [row | blank if np.isnan(row["score"]) else row for row in rows]


COLUMNS = [
    *("rank", "head", "head_label", "relation", "tail", "tail_label", "score"),
    *("head_rank", "expected_head", "expected_head_label"),
    *("tail_rank", "expected_tail", "expected_tail_label"),
]
