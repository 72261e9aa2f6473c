"""A memory's targets, from the neighbours of every training query."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from kgtrain.config.options import MOST_TARGETS
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    RELATION_COLUMN,
    SIDES,
    Ids,
    Triples,
    best,
    blocks_of,
    find,
)
from kgtrain.core.errors import log
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.targets import DTYPES, query_codes
from kgtrain.heads.base import Arrays
from kgtrain.heads.memory.datastore import (
    KEYS_AT_ONCE,
    QUERIES_AT_ONCE,
    Approximate,
    Datastore,
    KnnSettings,
    Neighbours,
    QueryGroup,
    nearest,
)

MOST_EXACT = 20_000  # keys that a query meets, or a group's search would take time as their square
_MOST_CODES = 200_000  # likewise for faiss, whose codes are far quicker to scan
_TRIPLES_COVERED = 1000


def target_arrays(
    store: Datastore,
    knn: KnnSettings,
    is_exact: bool,
    scratch: Path,
    advance: Callable[[int], object],
) -> dict[str, np.ndarray]:
    """Mapped from nameless files in `scratch`. `advance` hears of the answers that are done."""
    with ExitStack() as stack:
        spools = {name: stack.enter_context(TemporaryFile(dir=scratch)) for name in DTYPES}
        ends = {"answer_offsets": 0, "target_offsets": 0}

        def append(arrays: Mapping[str, np.ndarray]) -> None:
            for name, array in arrays.items():
                if name in ends:  # which come as the rows' sizes
                    array = ends[name] + array.cumsum()
                    ends[name] = int(array[-1])
                spools[name].write(array.astype(DTYPES[name]).data)
                spools[name].flush()

        append(dict.fromkeys(ends, np.zeros(1)))
        for group in _groups(store, store.parts[0]):
            for own, found in _searches(group, knn.neighbours, is_exact):
                append(rows := _rows(group, own, found, knn))
                advance(len(rows["answer_ids"]))
        return {
            name: np.memmap(file, DTYPES[name], "r") if file.tell() else np.empty(0, DTYPES[name])
            for name, file in spools.items()
        }


def coverage(store: Datastore, knn: KnnSettings, triples: Triples) -> tuple[float, float]:
    """For a sample of their ends: the share that gets a vote, and the mean probability.

    As in a decoder's target, the query's other known answers are left out of that.
    """
    random, probabilities = generator(0, Stream.MEMORY), []
    triples = triples[random.choice(len(triples), min(len(triples), _TRIPLES_COVERED), False)]
    for group in _groups(store, triples):
        own = triples[triples[:, RELATION_COLUMN] == group.relation].astype(np.int64)
        anchors, answers = own[:, ANCHOR_COLUMN[group.side]], own[:, ANSWER_COLUMN[group.side]]
        found = group.search(anchors, knn.neighbours, group.key_blocks())
        for anchor, answer, *row in zip(anchors, answers, *found, strict=True):
            votes = group.weights(*row)
            start, stop = group.offsets[np.searchsorted(group.anchors, [anchor, anchor + 1])]
            weights, is_answer = votes.probabilities(knn), votes.entities == answer
            total = weights[is_answer | ~np.isin(votes.entities, group.answers[start:stop])].sum()
            probabilities.append(weights[is_answer].sum() / (total or 1))
    return float(np.mean(np.array(probabilities) > 0)), float(np.mean(probabilities))


def _groups(store: Datastore, triples: Triples) -> Iterator[QueryGroup]:
    for relation in np.unique(triples[:, RELATION_COLUMN]).tolist():
        yield from (store.group(side, relation) for side in SIDES)


def _searches(group: QueryGroup, count: int, is_exact: bool) -> Iterator[tuple[Ids, Neighbours]]:
    keys, index = np.concatenate([*group.key_blocks()]), None
    among, searched = np.arange(len(keys)), keys
    if len(keys) > MOST_EXACT and not is_exact:
        if find_spec("faiss"):
            index = Approximate(keys, count, _MOST_CODES)
            log.info(f"{len(keys):,} queries are searched by faiss, at recall {index.recall:.3f}.")
        else:
            log.warning(
                f"{len(keys):,} queries find their neighbours among {MOST_EXACT:,} of them: "
                "faiss-cpu, or --exact, finds nearer ones"
            )
            drawn = generator(0, Stream.MEMORY).choice(len(keys), MOST_EXACT, replace=False)
            among = np.sort(drawn)
            searched = keys[among]
    for own in blocks_of(np.arange(len(keys)), QUERIES_AT_ONCE):
        if index:
            yield own, index.nearest(own)
            continue
        places, is_among = find(among, own)
        blocks = blocks_of(searched, KEYS_AT_ONCE)
        found = nearest(keys[own], np.where(is_among, places, -1), blocks, count)
        yield own, found._replace(places=among[found.places])


def _rows(group: QueryGroup, own: Ids, found: Neighbours, knn: KnnSettings) -> Arrays:
    bounds = group.offsets[own[0] : own[-1] + 2]
    of_answers, ids, of_targets, dropped = [], [], [], []  # probabilities, but for the ids
    for k, row in enumerate(zip(*found, strict=True)):
        answers = group.answers[bounds[k] : bounds[k + 1]]
        votes = group.weights(row[0], row[1], answers)
        others = np.append(votes.probabilities(knn), 0.0)  # for the answers that have no vote
        unlisted = 0.0 if votes.is_whole else max(0.0, 1 - others.sum())
        places = np.searchsorted(votes.entities, answers)
        places[np.append(votes.entities, -1)[places] != answers] = -1
        of_answers.append(others[places])
        others[places] = 0
        kept = best(np.where(others.astype(np.float32) > 0, others, -np.inf), MOST_TARGETS)
        ids.append(votes.entities[kept])
        of_targets.append(others[kept])
        others[kept] = 0
        dropped.append(others.sum() + unlisted)
    return {
        "queries": query_codes(group.side, group.relation, group.anchors[own]),
        "answer_offsets": np.diff(bounds),
        "answer_ids": group.answers[bounds[0] : bounds[-1]],
        "answer_chances": np.concatenate(of_answers),
        "target_offsets": np.array([*map(len, ids)]),
        "target_ids": np.concatenate(ids),
        "target_chances": np.concatenate(of_targets),
        "dropped": np.array(dropped),
    }
