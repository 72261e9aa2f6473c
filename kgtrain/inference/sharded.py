"""Ranking on sharded tables. Each rank counts the candidates among its own entities."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import (
    ANSWER_COLUMN,
    NO_TRIPLES,
    ROWS_AT_ONCE,
    SIDES,
    Ids,
    Side,
    Triples,
    blocks_of,
)
from kgtrain.core.scorer import PartialTable, Scorer
from kgtrain.data.known import KnownAnswers, answering
from kgtrain.distributed.group import Group, all_to_all, broadcast_object, broadcast_rows
from kgtrain.inference.evaluator import TRIPLES_PER_BLOCK, Evaluator, QueryBlock, Ranking, chosen
from kgtrain.inference.ranks import NO_PAIRS
from kgtrain.kernels.buffers import Threads
from kgtrain.storage.sharded import ShardedTables
from kgtrain.storage.shards import Placement


class ShardedEvaluator(Evaluator):
    """Only the first rank has the triples of the `ranking`. The ranks are those of whole tables."""

    def __init__(self, ranking: Ranking, tables: ShardedTables, placement: Placement, group: Group):
        self._tables, self._placement = tables, placement
        self._pulled: tuple[Ids, Ids] = NO_PAIRS  # some entities, sorted, and their places here
        settings, seed = ranking.settings, ranking.compute.seed
        triples = chosen(ranking.triples, ranking.scope, settings, seed, ranking.most)
        whole = replace(settings, eval_percent=1.0)
        triples = broadcast_rows(group, triples)
        super().__init__(replace(ranking, triples=triples, settings=whole, most=0), group)

    def arrays(self) -> dict[str, Any]:
        """The tables, for the scorer of the next `ranks`. Every rank calls it."""
        found: dict[str, Any] = {}
        for name, shard in self._tables.shards.items():
            if name == ENTITIES:
                found[name] = PartialTable(shard.values, shard.spec.rows, self._places)
                continue
            for ids in blocks_of(np.arange(shard.spec.rows), TRIPLES_PER_BLOCK):
                self._tables.pull({name: ids})
            found[name] = shard.values
        return found

    def _places(self, ids: Ids) -> Ids:
        places = self._placement.places(ids)
        if (is_foreign := self._placement.owners(ids) != self.group.rank).any():
            places[is_foreign] = self._pulled[1][np.searchsorted(self._pulled[0], ids[is_foreign])]
        return places

    def _own(self, ids: Ids) -> Ids:
        return ids[self._placement.owners(ids) == self.group.rank]

    @cached_property
    def _every(self) -> Ids:
        bounds = pairwise([*range(0, self._entities, ROWS_AT_ONCE), self._entities])
        return np.concatenate([self._own(np.arange(*each)) for each in bounds])

    def _mine(self, blocks: list[QueryBlock]) -> list[QueryBlock]:
        return blocks

    def _index(self, known: Sequence[Triples], side: Side, asked: Ids) -> KnownAnswers:
        return KnownAnswers(self._own_answers(answering(known, side, asked), side), side)

    def _own_answers(self, blocks: Iterator[Triples], side: Side) -> Iterator[Triples]:
        """The first rank's triples whose answers are this one's."""
        while broadcast_object(self.group, (block := next(blocks, NO_TRIPLES)) is not NO_TRIPLES):
            owners = self._placement.owners(block[:, ANSWER_COLUMN[side]].astype(np.int64))
            yield all_to_all(self.group, block, owners)

    def _rank_all(self, ranks: Ids, scorer: Scorer, threads: Threads) -> None:
        ranks += self._is_asked & (self.group.rank == 0)

        def count(side: Side, positions: Ids, sample: Ids, thread: int) -> Ids:
            mine = islice(self._in_blocks(sample, scorer), thread, None, threads.count)
            return self._rank(scorer, side, positions, mine) - 1

        for block in self._blocks:
            own = self._every if (sample := self._sample(block)) is None else self._own(sample)
            for positions in self._pieces(block, scorer):
                if broadcast_object(self.group, self.is_cancelled()):
                    return
                if ENTITIES in self._tables.shards:
                    ends = np.unique(self.triples[positions, ::2]).astype(np.int64)
                    self._pulled = ends, self._tables.pull({ENTITIES: ends})[ENTITIES].ids
                counts = threads.map(
                    partial(count, block.side, positions, own), range(threads.count)
                )
                ranks[SIDES.index(block.side), positions] += np.sum(counts, axis=0)
