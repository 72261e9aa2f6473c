"""What a graph holds, and what in it would make metrics say less than they seem to."""

from itertools import combinations
from typing import Any

import numpy as np
import pyarrow.compute as pc

from kgtrain.core.arrays import Triples, find
from kgtrain.data.graph import Graph, Names
from kgtrain.data.holdout import count_among, is_seen_in_training
from kgtrain.data.known import Inverses, distinct, find_inverses, pair_keys, reversals


def statistics(graph: Graph) -> dict[str, Any]:
    """In types that JSON has."""
    splits, train, degrees = graph.splits, graph.splits["train"], graph.degrees
    inverses = find_inverses(np.concatenate([*splits.values()]))
    trained = distinct(train)
    leaks = {
        split: _leaks(splits[split], trained, inverses) for split in splits if split != "train"
    }
    by_split: dict[str, dict[str, int]] = {}
    for split, triples in splits.items():
        by_split[split] = {
            "triples": len(triples),
            "duplicates": len(triples) - len(trained if split == "train" else distinct(triples)),
            "loops": int(np.sum(triples[:, 0] == triples[:, 2])),
        }
        if split in leaks:
            by_split[split] |= {
                "unseen_entities": int(np.sum(degrees[np.unique(triples[:, ::2])] == 0)),
                "with_unseen_names": int(np.sum(~is_seen_in_training(graph, triples))),
                "reversed_in_train": leaks[split][0],
            }
    for earlier, later in combinations(splits, 2):
        by_split[later][f"also_in_{earlier}"] = count_among(graph, splits[later], splits[earlier])
    types = pc.value_counts(graph.types).to_pylist() if graph.types is not None else []
    return {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "types": {t["values"]: t["counts"] for t in sorted(types, key=lambda t: -t["counts"])},
        "splits": by_split,
        "degrees": _spread(degrees, graph.entities),
        "relation_sizes": _spread(graph.sizes, graph.relations),
        "inverses": _listed(graph.relations, inverses, leaks.get("test", (0, {}))[1]),
    }


def _spread(counts: np.ndarray, names: Names) -> dict[str, Any]:
    """Among the names that training has."""
    seen = counts[counts > 0]
    least, median, high, most = np.percentile(seen, [0, 50, 99, 100], method="nearest").tolist()
    return {
        "min": least,
        "median": median,
        "mean": round(float(seen.mean()), 1),
        "p99": high,
        "max": most,
        "largest": names[counts.argmax()].as_py(),
    }


def _leaks(triples: Triples, trained: Triples, found: Inverses) -> tuple[int, dict[int, int]]:
    """Those that training has reversed, under their relation or an inverse; and by each pair."""
    pairs = pair_keys(found.relations, found.inverses)
    is_leaked, counts = np.zeros(len(triples), bool), np.zeros(len(pairs), np.int64)
    for positions, keys in reversals(triples, trained):
        is_listed = find(pairs, keys)[1] if len(pairs) else np.zeros(len(keys), bool)
        is_leaked[positions[is_listed | (keys >> 32 == keys & 0xFFFFFFFF)]] = True
        np.add.at(counts, np.searchsorted(pairs, keys[is_listed]), 1)
    return int(is_leaked.sum()), dict(enumerate(counts.tolist()))


def _listed(names: Names, found: Inverses, leaked: dict[int, int]) -> list[dict[str, Any]]:
    rows = [
        {
            "relation": names[relation].as_py(),
            "inverse": names[inverse].as_py(),
            "share": round(float(share), 3),
            "test_triples": leaked.get(number, 0),
        }
        for number, (relation, inverse, share) in enumerate(zip(*found, strict=True))
    ]
    return sorted(rows, key=lambda row: -row["test_triples"])
