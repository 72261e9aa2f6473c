"""Ranks a split in blocks, which are dealt out to the workers and their threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.spec import ENTITIES, ScoreSpec
from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Side, Triples, runs
from kgtrain.core.errors import KgtrainError
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.known import KnownAnswers, answering, query_keys, split_keys
from kgtrain.distributed.group import Group
from kgtrain.heads.link.fused_scorer import FusedScorer, Scorer
from kgtrain.heads.text.fused_scorer import MixedScorer, Multiply, TextScorer, in_float64
from kgtrain.heads.text.network import VECTORS
from kgtrain.inference.ranks import HostRanker, Ranker
from kgtrain.inference.scope import Scope
from kgtrain.kernels.buffers import Threads
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.cpu.ranking import all_finite

# A block of scores is at most 4 MB, whatever the size of the graph.
TRIPLES_PER_BLOCK = 1024
CANDIDATES_PER_BLOCK = 1024
_WIDER_ON_A_GPU = 16
WHOLE = Scope()


def require_finite(tables: Mapping[str, Floats]) -> None:
    for name, table in tables.items():
        if not all_finite(table):
            raise KgtrainError(f"the model's {name} hold values that are not finite")


def chosen(triples: Triples, scope: Scope, settings: EvalSettings, seed: int, most: int) -> Triples:
    """Those of a split that are ranked."""
    triples = scope.within(triples)
    if (count := settings.ranked(len(triples), most)) == len(triples):
        return triples
    random = generator(seed, Stream.EVAL_TRIPLES)
    return triples[np.sort(random.choice(len(triples), count, replace=False))]


def _rankers(
    spec: ScoreSpec, tables: Mapping[str, Floats], compute: ComputeSettings
) -> Callable[[], Ranker]:
    link: Callable[[], Any]
    multiply: Callable[[], Multiply]
    if compute.gpus:
        from kgtrain.heads.link.device_scorer import DeviceRanker, multiplier, ranking_kernel

        link = partial(DeviceRanker, spec, tables, compute, ranking_kernel(spec, compute))
        multiply = partial(multiplier, compute)
        if not spec.has_text:
            return link
    elif compute.fused:
        link, multiply = partial(FusedScorer, spec, tables), lambda: Products(False).a_bt
    else:
        from kgtrain.heads.link.device_scorer import PlainScorer

        link, multiply = partial(PlainScorer, spec, tables), lambda: in_float64

    def scorer() -> Scorer:
        if not spec.has_text:
            return link()
        retrieval = TextScorer(tables, multiply())
        return MixedScorer(tables, link(), retrieval) if spec.has_link else retrieval

    return lambda: HostRanker(scorer())


def count_entities(tables: Mapping[str, Floats]) -> int:
    return len(tables[ENTITIES if ENTITIES in tables else VECTORS])


@dataclass(frozen=True)
class QueryBlock:
    """Triples that meet the same candidates."""

    side: Side
    number: int
    positions: Ids
    domain: int  # which those are from, if ranking is typed


class Evaluator:
    """Every worker of the group makes one, and calls it at the same point.

    It ranks a random `most` of the triples if there are more, or all if that is 0. Once
    `is_cancelled` it hurries to its end, and the ranks mean nothing.
    """

    def __init__(
        self,
        spec: ScoreSpec,
        tables: Mapping[str, Floats],
        triples: Triples,
        known: Sequence[Triples],
        settings: EvalSettings,
        compute: ComputeSettings,
        group: Group,
        most: int = 0,
        is_cancelled: Callable[[], bool] = lambda: False,
        scope: Scope = WHOLE,
    ) -> None:
        compute = compute.for_score(spec.model)
        self._spec, self._tables, self._settings = spec, tables, settings
        self._compute, self._group, self.is_cancelled = compute, group, is_cancelled
        self._entities = self._count_entities()
        self._domains, self._listed = scope.domains, scope.candidates
        self._is_sampled = 0 < settings.neg_sample_size_eval < self._entities
        self.triples = triples = chosen(triples, scope, settings, compute.seed, most)
        self._is_asked = scope.asks(triples)
        self._keys = {side: query_keys(triples, side) for side in SIDES}

        self._new_ranker = _rankers(spec, tables, compute)
        self._blocks: list[QueryBlock] = []
        self._known: dict[Side, KnownAnswers] = {}
        for side in SIDES:
            mine = self._mine(self._cut(side))
            positions = np.concatenate([np.empty(0, np.int64), *(b.positions for b in mine)])
            filters = known if settings.eval_filter else ()
            self._known[side] = self._index(filters, side, self._keys[side][positions])
            self._blocks += mine

    @property
    def share(self) -> int:
        """The ranks that this worker computes."""
        return sum(len(block.positions) for block in self._blocks)

    def ranks(self, new_ranker: Callable[[], Ranker] | None = None) -> Ids:
        """(2, n): the rank of each triple's tail, then of its head, merged over the group.

        It is 0 where the scope does not ask. Another ranker than the model's gets the same queries.
        """
        ranks = np.zeros((len(SIDES), len(self.triples)), np.int64)
        is_pytorch = self._compute.gpus or not self._compute.fused  # which has threads of its own
        threads = Threads(1 if is_pytorch else self._compute.num_thread)
        self._rank_all(ranks, threads, new_ranker or self._new_ranker)
        self._group.sum(ranks)
        return ranks

    def _count_entities(self) -> int:
        return count_entities(self._tables)

    def _mine(self, blocks: list[QueryBlock]) -> list[QueryBlock]:
        return blocks[self._group.rank :: self._group.size]

    def _index(self, known: Sequence[Triples], side: Side, asked: Ids) -> KnownAnswers:
        return KnownAnswers(answering(known, side, asked), side)

    def _rank_all(self, ranks: Ids, threads: Threads, new_ranker: Callable[[], Ranker]) -> None:
        """Add this worker's part of the ranks."""
        if self._group.rank == 0 and new_ranker is self._new_ranker:
            require_finite(self._tables)
        shares = [self._blocks[thread :: threads.count] for thread in range(threads.count)]
        threads.map(partial(self._rank, ranks, new_ranker), shares)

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

    def _rank(self, ranks: Ids, new_ranker: Callable[[], Ranker], blocks: list[QueryBlock]) -> None:
        ranker = new_ranker()
        for block in blocks:
            side, sample = block.side, self._sample(block)
            for positions in self._pieces(block):
                keys, queries = np.unique(self._keys[side][positions], return_inverse=True)
                ranker.ask(side, *split_keys(keys))
                answers = self.triples[positions, ANSWER_COLUMN[side]].astype(np.int64)
                candidates = self._candidates(sample, self._entities)
                ranks[SIDES.index(side), positions] = ranker.rank(
                    queries, answers, self._known[side].of(keys), candidates
                )

    def _pieces(self, block: QueryBlock) -> Iterator[Ids]:
        """The block in parts that a scorer can take at once."""
        positions = block.positions[np.argsort(self.triples[block.positions, 1], kind="stable")]
        relations = self.triples[positions, 1].astype(np.int64)
        for first, last in pairwise(
            runs(relations) if self._spec.projected else [0, len(positions)]
        ):
            for start in range(first, last, TRIPLES_PER_BLOCK):
                yield positions[start : min(start + TRIPLES_PER_BLOCK, last)]

    def _sample(self, block: QueryBlock) -> Ids | None:
        """The block's candidates, sorted, or None for all entities."""
        domains, listed = self._domains, self._listed
        members: Callable[[Ids], Ids]
        if len(listed):
            listed = listed[domains.has(block.domain, listed)] if domains else listed
            count, members = len(listed), listed.__getitem__
        elif domains:
            count, members = (
                int(domains.sizes[block.domain]),
                partial(domains.members, block.domain),
            )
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

    def _candidates(self, sample: Ids | None, entities: int) -> Iterator[Ids]:
        count = entities if sample is None else len(sample)
        size = CANDIDATES_PER_BLOCK * (_WIDER_ON_A_GPU if self._compute.gpus else 1)
        for start in range(0, count, size):
            if self.is_cancelled():
                return
            self._group.heartbeat.beat()
            stop = min(start + size, count)
            yield np.arange(start, stop) if sample is None else sample[start:stop]


def for_other_rankers(
    entities: int,
    triples: Triples,
    known: Sequence[Triples],
    settings: EvalSettings,
    compute: ComputeSettings,
    most: int,
    scope: Scope,
) -> Evaluator:
    """One in this process that has no model, and asks what a model's would."""
    spec, tables = ScoreSpec.of(ModelSettings()), {ENTITIES: np.empty((entities, 0), np.float32)}
    compute = replace(compute, gpu=(), fused=True)
    return Evaluator(spec, tables, triples, known, settings, compute, Group(), most, scope=scope)
