"""The types that each end of each relation takes: those that it has in the training triples."""

from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Ids, Side, Triples, blocks_of
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.graph import Graph

MOST_TYPES = 1024


class Domains:
    """A *domain* is a set of types, or the entities of those. Relations' ends may share one."""

    def __init__(
        self, types: NDArray[np.int16], sets: NDArray[np.bool_], numbers: NDArray[np.int64]
    ) -> None:
        """types: of each entity. sets: (domains, types). numbers: (sides, relations) domains."""
        self.types, self.sets, self.numbers = types, sets, numbers
        self._counts = np.bincount(types, minlength=sets.shape[1])
        # All the domains' entities stand in one imagined row, by domain and then by type.
        domains, self._run_types = np.nonzero(sets)
        self._run_ends = self._counts[self._run_types].cumsum()
        self.sizes = np.bincount(domains, self._counts[self._run_types]).astype(np.int64)
        self._starts = self.sizes.cumsum() - self.sizes

    @classmethod
    def of(cls, graph: Graph, train: Triples, flag: str) -> Self:
        """A relation with no training triples takes every type."""
        if graph.types is None:
            has_prefixes = pc.match_substring(graph.entities[:100], "::").true_count
            raise KgtrainError(
                f"{flag} needs the entities' types: give --type_columns, --entity_types or "
                f"--type_separator{' ::' if has_prefixes else ''}"
            )
        coded = graph.types.dictionary_encode()
        count = len(coded.dictionary)
        require(count <= MOST_TYPES, f"{flag} takes {MOST_TYPES:,} types at most, not {count:,}")
        types = coded.indices.cast(pa.int16()).to_numpy()
        takes = np.zeros((len(SIDES), len(graph.relations), count), bool)
        for block in blocks_of(train):
            for own, side in zip(takes, SIDES, strict=True):
                own[block[:, 1], types[block[:, ANSWER_COLUMN[side]]]] = True
        takes[~takes.any(axis=2)] = True
        sets, numbers = np.unique(takes.reshape(-1, count), axis=0, return_inverse=True)
        return cls(types, sets, numbers.reshape(takes.shape[:2]))

    @classmethod
    def for_run(cls, graph: Graph, settings: Settings) -> Self | None:
        if not (settings.batch.typed_negatives or settings.eval.typed_eval):
            return None
        flag = "--typed_negatives" if settings.batch.typed_negatives else "--typed_eval"
        return cls.of(graph, graph.splits["train"], flag)

    def asked(self, side: Side, relations: np.ndarray) -> Ids:
        """The domain of each relation's answers."""
        return self.numbers[SIDES.index(side)][relations]

    def mask(self, side: Side, relations: np.ndarray, scores: np.ndarray) -> None:
        """In each query's scores of all entities, put last the types that it does not take."""
        numbers = self.asked(side, relations)
        for number in np.unique(numbers).tolist():
            scores[np.ix_(numbers == number, ~self.has(number, slice(None)))] = -np.inf

    def has(self, domain: int, entities: Ids | slice) -> NDArray[np.bool_]:
        return self.sets[domain][self.types[entities]]

    def members(self, domains: Ids | int, places: Ids) -> Ids:
        """The entity at each place, from 0 to the size of its domain."""
        places = self._starts[domains] + places
        runs = np.searchsorted(self._run_ends, places, "right")
        type_ends = self._counts.cumsum()[self._run_types[runs]]
        return self._by_type[type_ends - (self._run_ends[runs] - places)].astype(np.int64)

    @cached_property
    def _by_type(self) -> NDArray[np.int32]:
        return np.argsort(self.types, kind="stable").astype(np.int32)
