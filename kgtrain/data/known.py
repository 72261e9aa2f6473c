"""The known answers of queries, which filtered ranking leaves out."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kgtrain.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, Ids, Side, Triples, find, matches
from kgtrain.blocks import blocks_of


def query_keys(triples: Triples, side: Side) -> Ids:
    """One number for each triple's query, which sorts by relation, then anchor."""
    return triples[:, 1].astype(np.int64) << 32 | triples[:, ANCHOR_COLUMN[side]]


def split_keys(keys: Ids) -> tuple[Ids, Ids]:
    """(anchors, relations)."""
    return keys & 0xFFFFFFFF, keys >> 32


def answering(known: Sequence[Triples], side: Side, asked: Ids) -> Iterator[Triples]:
    """Blocks of the triples that answer the queries with these keys."""
    asked = np.unique(asked)
    for triples in known if len(asked) else ():
        for block in blocks_of(triples):
            yield block[find(asked, query_keys(block, side))[1]]


class KnownAnswers:
    """Keeps only the answers of the queries that will be asked, not an index of the graph."""

    def __init__(self, blocks: Iterable[Triples], side: Side) -> None:
        keys, answers = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for block in blocks:
            keys.append(query_keys(block, side))
            answers.append(block[:, ANSWER_COLUMN[side]].copy())
        order = np.argsort(np.concatenate(keys))
        self._keys, self._answers = np.concatenate(keys)[order], np.concatenate(answers)[order]

    def of(self, keys: Ids) -> tuple[Ids, Ids]:
        """Every (position in `keys`, known answer) pair."""
        rows, places = matches(self._keys, keys)
        return rows, self._answers[places].astype(np.int64)
