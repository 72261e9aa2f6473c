"""The known answers of queries, which filtered ranking leaves out."""

from collections.abc import Sequence

import numpy as np

from kgtrain.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, Ids, Side, Triples, find

_TRIPLES_AT_ONCE = 1 << 18


def query_keys(triples: Triples, side: Side) -> Ids:
    """One number for each triple's query, which sorts by relation, then anchor."""
    return triples[:, 1].astype(np.int64) << 32 | triples[:, ANCHOR_COLUMN[side]]


def split_keys(keys: Ids) -> tuple[Ids, Ids]:
    """(anchors, relations)."""
    return keys & 0xFFFFFFFF, keys >> 32


class KnownAnswers:
    """Keeps only the answers of the queries that will be asked, not an index of the graph."""

    def __init__(self, known: Sequence[Triples], side: Side, asked: Ids) -> None:
        asked = np.unique(asked)
        keys, answers = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for triples in known if len(asked) else ():
            for start in range(0, len(triples), _TRIPLES_AT_ONCE):
                block = triples[start : start + _TRIPLES_AT_ONCE]
                block_keys = query_keys(block, side)
                _, wanted = find(asked, block_keys)
                keys.append(block_keys[wanted])
                answers.append(block[wanted, ANSWER_COLUMN[side]])
        order = np.argsort(np.concatenate(keys))
        self._keys, self._answers = np.concatenate(keys)[order], np.concatenate(answers)[order]

    def of(self, keys: Ids) -> tuple[Ids, Ids]:
        """Every (position in `keys`, known answer) pair."""
        starts = np.searchsorted(self._keys, keys)
        counts = np.searchsorted(self._keys, keys, side="right") - starts
        places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        return np.repeat(np.arange(len(keys)), counts), self._answers[places].astype(np.int64)
