"""Ranking on sharded tables. Each rank counts the rivals among its own entities."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.spec import ENTITIES, RELATIONS, ScoreSpec
from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Ids, Side, Triples
from kgtrain.data.known import KnownAnswers, answering, split_keys
from kgtrain.distributed.group import Group, all_to_all, broadcast_object, broadcast_rows
from kgtrain.inference.evaluator import WHOLE, Evaluator, QueryBlock, chosen, require_finite
from kgtrain.inference.ranks import Ranker
from kgtrain.inference.scope import Scope
from kgtrain.kernels.buffers import Threads
from kgtrain.storage.sharded import Courier
from kgtrain.storage.shards import RANKING_ROOM, Shard

NO_TRIPLES = np.empty((0, 3), np.int32)


class ShardedEvaluator(Evaluator):
    """Only the first rank has `triples` and `known`. The ranks are those of the whole tables."""

    def __init__(
        self,
        spec: ScoreSpec,
        shards: Mapping[str, Shard],
        triples: Triples,
        known: Sequence[Triples],
        settings: EvalSettings,
        compute: ComputeSettings,
        group: Group,
        most: int = 0,
        is_cancelled: Callable[[], bool] = lambda: False,
        scope: Scope = WHOLE,
    ) -> None:
        self._shard = shards[ENTITIES]
        self._courier = Courier(shards, {}, group, halved=False)
        tables = {name: shard.values for name, shard in shards.items()}
        triples = broadcast_rows(group, chosen(triples, scope, settings, compute.seed, most))
        settings = replace(settings, eval_percent=1.0)
        super().__init__(
            spec, tables, triples, known, settings, compute, group, 0, is_cancelled, scope
        )

    def _count_entities(self) -> int:
        return self._shard.spec.rows

    def _mine(self, blocks: list[QueryBlock]) -> list[QueryBlock]:
        return blocks

    def _index(self, known: Sequence[Triples], side: Side, asked: Ids) -> KnownAnswers:
        return KnownAnswers(self._own_answers(answering(known, side, asked), side), side)

    def _own_answers(self, blocks: Iterator[Triples], side: Side) -> Iterator[Triples]:
        """The first rank's triples whose answers are this one's, with their places for ids."""
        column = ANSWER_COLUMN[side]
        while broadcast_object(self._group, (block := next(blocks, NO_TRIPLES)) is not NO_TRIPLES):
            owners = self._shard.placement.owners(block[:, column].astype(np.int64))
            block = all_to_all(self._group, block, owners)
            block[:, column] = self._shard.places(block[:, column].astype(np.int64))
            yield block

    def _rank_all(self, ranks: Ids, threads: Threads, new_ranker: Callable[[], Ranker]) -> None:
        require_finite(self._tables)
        ranks += self._is_asked & (self._group.rank == 0)
        rankers = [new_ranker() for _ in range(threads.count)]
        for block in self._blocks:
            sample = self._sample(block)
            own = None if sample is None else self._shard.places(self._shard.own_among(sample))
            for positions in self._pieces(block):
                if broadcast_object(self._group, self.is_cancelled()):
                    return
                rivals = self._rivals(block.side, positions, own, rankers, threads)
                ranks[SIDES.index(block.side), positions] += rivals

    def _rivals(
        self,
        side: Side,
        positions: Ids,
        sample: Ids | None,
        rankers: list[Ranker],
        threads: Threads,
    ) -> Ids:
        keys, queries = np.unique(self._keys[side][positions], return_inverse=True)
        anchors, relations = split_keys(keys)
        _, rows = self._spec.directed(side, relations, len(self._tables[RELATIONS]))
        ends = np.concatenate([anchors, self.triples[positions, ANSWER_COLUMN[side]]])
        needs = dict.fromkeys(self._tables, rows) | {ENTITIES: ends}
        places = self._courier.trade(needs, RANKING_ROOM)[ENTITIES].ids
        excluded = self._known[side].of(keys)

        def count(thread: int) -> Ids:
            rankers[thread].ask(side, places[: len(keys)], relations)
            blocks = self._candidates(sample, len(self._shard.trained))
            mine = islice(blocks, thread, None, threads.count)
            return rankers[thread].rank(queries, places[len(keys) :], excluded, mine) - 1

        return np.sum(threads.map(count, range(threads.count)), axis=0)
