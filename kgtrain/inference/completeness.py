"""Whether a question is likely to have an answer left, going by the questions that are like it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from kgtrain.core.arrays import NO_TRIPLES, Ids, Triples, blocks_of, matches
from kgtrain.data.known import TripleIndex, pair_keys

_USUAL = 0.05  # From this share of like questions on, one is as open as those of validation are.
_MOST_SAMPLED = 1 << 20  # ends of triples, among which relations that go together are counted
_LEAST_ALIKE = 5  # questions that are added to a share's denominator, of which few lack an answer


class Completeness:
    def __init__(self, facts: Sequence[TripleIndex], relations: int) -> None:
        self._facts, self._relations = facts, relations
        self._counts, self._shares = lru_cache(1024)(self._counted), lru_cache(1024)(self._together)

    def factors(self, column: int, triples: Triples) -> np.ndarray:
        """From 0 to 1, for the probability of each answer in that column.

        Of a question with n known answers: by the share of its relation's questions with n or more
        that have more. With none: by the share of the entities with one of the anchor's relations
        that have this one, where that is highest.
        """
        anchors, relations = triples[:, 2 - column], triples[:, 1]
        _, first, places = np.unique(pair_keys(anchors, relations), True, True)
        shares = np.ones(len(first))
        for k, (anchor, relation) in enumerate(triples[first][:, [2 - column, 1]].tolist()):
            asking, counts, ordered = self._counts(column, relation)
            at = asking.searchsorted(anchor)
            if at < len(asking) and asking[at] == anchor:
                alike, more = len(ordered) - ordered.searchsorted([counts[at], counts[at] + 1])
                shares[k] = (more + _USUAL * _LEAST_ALIKE) / (alike + _LEAST_ALIKE)
            elif len(asking) and len(own := self._roles(anchor)):
                shares[k] = self._shares(2 * relation + (column == 0))[own].max()
        return np.minimum(shares / _USUAL, 1)[places]

    def _counted(self, column: int, relation: int) -> tuple[np.ndarray, Ids, Ids]:
        """The anchors that have answers, how many each has, and those numbers in order."""
        blocks = (block for facts in self._facts for block in blocks_of(facts.triples))
        own = np.concatenate([NO_TRIPLES, *(block[block[:, 1] == relation] for block in blocks)])
        pairs = _distinct(pair_keys(own[:, 2 - column], own[:, column]))
        anchors, counts = np.unique(pairs >> 32, return_counts=True)
        return anchors, counts, np.sort(counts)

    def _roles(self, entity: int) -> Ids:
        """Twice each relation that it is a head of, and one more for a tail."""
        keys, stride = self._sample
        if entity % stride == 0:
            return keys[slice(*keys.searchsorted([entity << 32, entity + 1 << 32]))] & 0xFFFFFFFF
        ends = ((facts, end) for facts in self._facts for end in (0, 2))
        found = [2 * f.having(end, np.array([entity]))[:, 1] + end // 2 for f, end in ends]
        return np.concatenate(found).astype(np.int64)

    @cached_property
    def _sample(self) -> tuple[Ids, int]:
        """The sorted (entity, role) pairs of every so many entities, with that stride."""
        stride, found = 1 + 2 * sum(len(each.triples) for each in self._facts) // _MOST_SAMPLED, []
        for block in (block for facts in self._facts for block in blocks_of(facts.triples)):
            for end in (0, 2):
                own = block[block[:, end] % stride == 0] if stride > 1 else block
                found.append(pair_keys(own[:, end], 2 * own[:, 1] + end // 2))
        return _distinct(np.concatenate(found)), stride

    @cached_property
    def _columns(self) -> tuple[Ids, Ids, Ids]:
        """Of the sample: the entities, the roles, and how many have each role."""
        entities, roles = self._sample[0] >> 32, self._sample[0] & 0xFFFFFFFF
        return entities, roles, np.bincount(roles, minlength=2 * self._relations)

    def _together(self, role: int) -> np.ndarray:
        """For each role, the share of the entities with it that have this one."""
        entities, roles, totals = self._columns
        places = matches(entities, entities[roles == role])[1]
        both = np.bincount(roles[places], minlength=len(totals))
        return (both + _USUAL * _LEAST_ALIKE) / (totals + _LEAST_ALIKE)


def _distinct(keys: Ids) -> Ids:
    """Sorted. `np.unique` would hash them first, which is slower."""
    keys.sort()
    return keys[np.diff(keys, prepend=-1) > 0]
