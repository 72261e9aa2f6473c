"""Ranks a split in blocks, which are shared among workers and their threads, or among shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np

from kgtrain.config.options import ComputeSettings, EvalSettings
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
    runs,
)
from kgtrain.core.scorer import PartialTable, Scorer
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.known import KnownAnswers, answering, query_keys, split_keys
from kgtrain.distributed.group import Group, all_to_all, broadcast_object, broadcast_rows
from kgtrain.inference.ranks import NO_PAIRS, rank
from kgtrain.inference.scope import Scope
from kgtrain.kernels.buffers import Threads
from kgtrain.storage.sharded_tables import ShardedTables
from kgtrain.storage.shards import Placement

# A block of scores is at most 4 MB, whatever the size of the graph.
TRIPLES_PER_BLOCK = 1024
CANDIDATES_PER_BLOCK = 1024
_FEW_QUERIES = 16  # are scored sooner than their repeats are found
WHOLE = Scope()
IsCancelled = Callable[[], bool]


def chosen(triples: Triples, scope: Scope, settings: EvalSettings, seed: int, most: int) -> Triples:
    """Those of a split that are ranked."""
    triples = scope.within(triples)
    if (count := settings.ranked(len(triples), most)) == len(triples):
        return triples
    random = generator(seed, Stream.EVAL_TRIPLES)
    return triples[np.sort(random.choice(len(triples), count, replace=False))]


@dataclass(frozen=True)
class Ranking:
    """Which triples are ranked, among what, and by what means.

    It takes a random `most` of them if there are more, or all if that is 0. `known` triples do not
    compete.
    """

    entities: int
    triples: Triples
    known: Sequence[Triples]
    settings: EvalSettings
    compute: ComputeSettings
    scope: Scope = WHOLE
    most: int = 0

    def narrowed(self) -> Self:
        """With only the triples that are ranked, and those that are filtered."""
        triples = chosen(self.triples, self.scope, self.settings, self.compute.seed, self.most)
        known = self.known if self.settings.eval_filter else []
        settings = replace(self.settings, eval_percent=1.0)
        return replace(self, triples=triples, known=known, settings=settings, most=0)


@dataclass(frozen=True)
class QueryBlock:
    """Triples that meet the same candidates."""

    side: Side
    number: int
    positions: Ids
    domain: int  # which those are from, if ranking is typed


class Evaluator:
    """Every worker of the group makes one, and calls it at the same point.

    Once it `is_cancelled` it hurries to its end, and the ranks mean nothing.
    """

    def __init__(
        self, ranking: Ranking, group: Group | None = None, is_cancelled: IsCancelled = bool
    ):
        ranking, scope = ranking.narrowed(), ranking.scope
        self._settings, self._compute = ranking.settings, ranking.compute
        self.group, self.is_cancelled = group or Group(), is_cancelled
        self.triples, self._entities = ranking.triples, ranking.entities
        self._domains, self._listed = scope.domains, scope.candidates
        self._is_sampled = 0 < self._settings.neg_sample_size_eval < self._entities
        self._is_asked = scope.asks(self.triples)
        self._keys = {side: query_keys(self.triples, side) for side in SIDES}
        self._blocks: list[QueryBlock] = []
        self._known: dict[Side, KnownAnswers] = {}
        for side in SIDES:
            mine = self._mine(self._cut(side))
            positions = np.concatenate([np.empty(0, np.int64), *(b.positions for b in mine)])
            facts = answering(ranking.known, side, self._keys[side][positions])
            self._known[side] = KnownAnswers(self._filtered(facts, side), side)
            self._blocks += mine

    @property
    def work(self) -> float:
        """This worker's, in ranks. One whose query is scored for another counts as a quarter."""
        keys = (self._keys[block.side][block.positions] for block in self._blocks)
        return sum(len(each) + 3 * len(np.unique(each)) for each in keys) / 4

    def ranks(self, scorer: Scorer) -> Ids:
        """(2, n): the rank of each triple's tail, then of its head, merged over the group.

        It is 0 where the scope does not ask.
        """
        ranks = np.zeros((len(SIDES), len(self.triples)), np.int64)
        threads = Threads(1 if scorer.has_threads else self._compute.num_thread)
        self._rank_all(ranks, scorer, threads)
        self.group.sum(ranks)
        return ranks

    def _mine(self, blocks: list[QueryBlock]) -> list[QueryBlock]:
        return blocks[self.group.rank :: self.group.size]

    def _filtered(self, blocks: Iterator[Triples], side: Side) -> Iterator[Triples]:
        """Of the known triples that answer its queries, those that this worker needs."""
        return blocks

    def _rank_all(self, ranks: Ids, scorer: Scorer, threads: Threads) -> None:
        """Add this worker's part of the ranks."""

        def add(blocks: list[QueryBlock]) -> None:
            for block in blocks:
                sample, own = self._sample(block), ranks[SIDES.index(block.side)]
                for positions in self._pieces(block, scorer):
                    if self.is_cancelled():
                        own[positions] = 1
                        continue
                    candidates = self._in_blocks(sample, scorer)
                    own[positions] = self._rank(scorer, block.side, positions, candidates)

        threads.map(add, [self._blocks[thread :: threads.count] for thread in range(threads.count)])

    def _cut(self, side: Side) -> list[QueryBlock]:
        if self._is_sampled:
            order = np.arange(len(self.triples))
            size = min(self._settings.batch_size_eval, self._settings.neg_sample_size_eval)
        else:  # triples with one query come together, and it is scored once
            order, size = np.argsort(self._keys[side], kind="stable"), TRIPLES_PER_BLOCK
        order = order[self._is_asked[SIDES.index(side), order]]
        if not len(order):
            return []
        relations = self.triples[order, 1]
        asked = self._domains.asked(side, relations) if self._domains else np.zeros(len(order), int)
        order, asked = order[np.argsort(asked, kind="stable")], np.sort(asked)
        bounds = [
            (start, min(start + size, last))
            for first, last in pairwise(runs(asked))
            for start in range(first, last, size)
        ]
        return [QueryBlock(side, n, order[a:b], int(asked[a])) for n, (a, b) in enumerate(bounds)]

    def _rank(self, scorer: Scorer, side: Side, positions: Ids, candidates: Iterable[Ids]) -> Ids:
        keys, queries = self._keys[side][positions], np.arange(len(positions))
        if len(keys) > _FEW_QUERIES:
            keys, queries = np.unique(keys, return_inverse=True)
        answers = self.triples[positions, ANSWER_COLUMN[side]].astype(np.int64)
        prepared = scorer.prepare(side, *split_keys(keys))
        return rank(prepared, queries, answers, self._known[side].of(keys), candidates, scorer.ties)

    def _pieces(self, block: QueryBlock, scorer: Scorer) -> Iterator[Ids]:
        """The block in parts that the scorer can take at once."""
        positions, relations = block.positions, self.triples[block.positions, 1]
        bounds = [0, len(positions)]
        if scorer.by_relation:
            order = np.argsort(relations, kind="stable")
            positions, relations = positions[order], relations[order]
            bounds = runs(relations).tolist()
        for first, last in pairwise(bounds):
            size = min(TRIPLES_PER_BLOCK, scorer.queries_at_once(block.side, int(relations[first])))
            for start in range(first, last, size):
                yield positions[start : min(start + size, last)]

    def _sample(self, block: QueryBlock) -> Ids | None:
        """The block's candidates, sorted, or None for all entities."""
        domains, listed = self._domains, self._listed
        members: Callable[[Ids], Ids]
        if len(listed):
            listed = listed[domains.has(block.domain, listed)] if domains else listed
            count, members = len(listed), listed.__getitem__
        elif domains:
            count = int(domains.sizes[block.domain])
            members = partial(domains.members, block.domain)
        elif self._is_sampled:
            count, members = self._entities, np.asarray
        else:
            return None
        if 0 < (wanted := self._settings.neg_sample_size_eval) < count:
            key = SIDES.index(block.side), block.number
            random = generator(self._compute.seed, Stream.EVAL_CANDIDATES, *key)
            sample = random.choice(count, wanted, replace=False)
        else:
            sample = np.arange(count)
        sample = members(sample)
        if self._is_sampled and self._settings.neg_deg_sample_eval:
            return np.union1d(sample, self.triples[block.positions, ANSWER_COLUMN[block.side]])
        return np.sort(sample)

    def _in_blocks(self, sample: Ids | None, scorer: Scorer) -> Iterator[Ids]:
        count = self._entities if sample is None else len(sample)
        for start in range(0, count, size := CANDIDATES_PER_BLOCK * scorer.block_scale):
            if self.is_cancelled():
                return
            self.group.heartbeat.beat()
            stop = min(start + size, count)
            yield np.arange(start, stop) if sample is None else sample[start:stop]


class ShardedEvaluator(Evaluator):
    """Only the first rank has the triples of the `ranking`. The ranks are those of whole tables."""

    def __init__(
        self, ranking: Ranking, group: Group, is_cancelled: IsCancelled, tables: ShardedTables
    ) -> None:
        self._tables, ranking = tables, ranking.narrowed()
        shard = tables.shards.get(ENTITIES)  # without which the ranks take the entities in turn
        self._placement = shard.placement if shard else Placement(ranking.entities, group.size)
        self._pulled: tuple[Ids, Ids] = NO_PAIRS  # some entities, sorted, and their places here
        triples = broadcast_rows(group, ranking.triples)
        super().__init__(replace(ranking, triples=triples), group, is_cancelled)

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

    def _mine(self, blocks: list[QueryBlock]) -> list[QueryBlock]:
        return blocks

    def _filtered(self, blocks: Iterator[Triples], side: Side) -> Iterator[Triples]:
        """The first rank's triples whose answers are this one's."""
        while broadcast_object(self.group, (block := next(blocks, NO_TRIPLES)) is not NO_TRIPLES):
            owners = self._placement.owners(block[:, ANSWER_COLUMN[side]].astype(np.int64))
            yield all_to_all(self.group, block, owners)

    def _rank_all(self, ranks: Ids, scorer: Scorer, threads: Threads) -> None:
        ranks += self._is_asked & (self.group.rank == 0)
        numbers = range(threads.count)

        def count(side: Side, positions: Ids, sample: Ids, thread: int) -> Ids:
            mine = islice(self._in_blocks(sample, scorer), thread, None, threads.count)
            return self._rank(scorer, side, positions, mine) - 1

        bounds = pairwise([*range(0, self._entities, ROWS_AT_ONCE), self._entities])
        every = cache(lambda: np.concatenate([self._own(np.arange(*each)) for each in bounds]))
        for block in self._blocks:
            own = every() if (sample := self._sample(block)) is None else self._own(sample)
            for positions in self._pieces(block, scorer):
                if broadcast_object(self.group, self.is_cancelled()):
                    return
                if ENTITIES in self._tables.shards:
                    ends = np.unique(self.triples[positions, ::2]).astype(np.int64)
                    self._pulled = ends, self._tables.pull({ENTITIES: ends})[ENTITIES].ids
                counts = threads.map(partial(count, block.side, positions, own), numbers)
                ranks[SIDES.index(block.side), positions] += np.sum(counts, axis=0)
