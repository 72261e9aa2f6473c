"""The retrieval head's batches, and its loss and gradients over the candidates of all workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kgtrain.core.arrays import SIDES, Floats, Ids, Triples, find
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.edges import EdgeOrder, EdgeSampler
from kgtrain.data.graph import degrees_of
from kgtrain.data.known import KnownAnswers, query_keys
from kgtrain.distributed.group import Group, all_gather
from kgtrain.heads.text import network as text
from kgtrain.heads.text.encoder import autocast

# Of some entities: their features as candidates, and as anchors if the flag asks for those too.
Features = Callable[[Ids, bool, np.random.Generator], tuple[Tensor, Tensor]]
KnownPairs = tuple[Ids, Ids]  # queries, and their answers in training
_MINED_RANKS = 3, 30  # the very first are often true, and only missing from the graph
_MINED_AMONG = 1 << 16


@dataclass(frozen=True)
class ContrastiveBatch:
    """Each triple asks for both its ends. Every query meets all ends and all negatives."""

    triples: Ids  # (B, 3), where B may be 0
    weights: Floats  # (B,)
    negatives: Ids
    random: np.random.Generator  # for mining and dropout


class ContrastiveSampler:
    """Only entities that training has are drawn: the others must not be learned to be no answer."""

    def __init__(
        self, edges: EdgeSampler, train: Triples, entities: int, seed: int, partition: int
    ) -> None:
        self._edges, self._seed, self._partition = edges, seed, partition
        degrees = degrees_of(train, entities)
        self.trained, self._shares = np.flatnonzero(degrees), degrees / len(train)

    def batch(
        self, step: int | None, size: int, negatives: int, stage: int = 0
    ) -> ContrastiveBatch:
        """Empty for no step. Each `stage` of a run has batches of its own."""
        if step is None:
            step = size = negatives = 0
        order = EdgeOrder(len(self._edges), self._seed, self._partition, 2 + stage)
        triples, weights = self._edges.draw(order.positions(step * size, max(size, 1)))
        random = generator(self._seed, Stream.RETRIEVAL, self._partition, stage, step)
        weights = np.ones(size, np.float32) if weights is None else weights[:size]
        drawn = self.negatives(negatives, random)
        return ContrastiveBatch(triples.T[:size], weights, drawn, random)

    def negatives(self, count: int, random: np.random.Generator) -> Ids:
        pool = self.trained
        return random.choice(pool, count, replace=False) if 0 <= count < len(pool) else pool

    def logq(self, entities: Ids, triples: int, negatives: int) -> np.ndarray:
        """Minus the log of each one's probability to be a candidate, of so many as all drew.

        Without it, a softmax would learn that a frequent entity is seldom the answer.
        """
        undrawn = max(0.0, 1 - negatives / len(self.trained))
        return -np.log1p(-undrawn * np.exp(-triples * self._shares[entities]))


class RetrievalLoss:
    """`tables` are on the device. It changes no weight, but notes the vectors that it meets."""

    def __init__(
        self,
        tables: Mapping[str, Tensor],
        train: Triples,
        sampler: ContrastiveSampler,
        group: Group,
        timers: Timers,
        bfloat16: bool,
        dropout: float = 0.0,
        domains: Domains | None = None,
    ) -> None:
        """With `domains`, a query's candidates are only of the types that its relation takes."""
        self._dropped, self._domains = round(256 * dropout), domains  # of the values of a byte
        self._tables, self._sampler, self._group, self._timers = tables, sampler, group, timers
        self._known = [KnownAnswers([train], side) for side in SIDES]
        self._place, self._bfloat16 = tables[text.VECTORS].device, bfloat16
        self._columns = np.full(len(tables[text.VECTORS]), -1, np.int32)  # of a step's candidates

    def step(self, batch: ContrastiveBatch, features: Features, hard_negatives: int) -> float:
        """Every worker calls it. Their gradients sum to those of the loss, the mean over them all.

        The gradients reach the head's weights, and the tensors that `features` gives.
        """
        counts = np.array([len(batch.triples), len(batch.negatives)])
        self._group.sum(counts)
        ends, places = np.unique(batch.triples[:, ::2].T, return_inverse=True)
        known = self._known_answers(batch.triples)
        ids, vectors, layers = ends, self._tables[text.VECTORS][:0], self._tables[text.LAYERS]
        if len(ends):
            as_entities, as_anchors = features(ends, True, batch.random)
            anchors = as_anchors.index_select(0, self._sent(places.ravel()))
            queries, loops = self._queries(anchors, batch)
            mined = self._mined(queries, known, hard_negatives, batch)
            if len(others := np.setdiff1d(np.append(batch.negatives, mined), ends)):
                as_entities = torch.cat([as_entities, features(others, False, batch.random)[0]])
            with autocast(self._place, self._bfloat16):
                vectors = text.entity_vectors(as_entities, layers, self._dropout(batch))
            ids = np.append(ends, others)

        # An entity that several workers bring competes once, by the first one's vector.
        every, mine = all_gather(self._group, ids)
        ids, firsts = np.unique(every, return_index=True)
        brought = np.flatnonzero((mine.start <= firsts) & (firsts < mine.stop))
        columns, rows = self._sent(brought), self._sent(firsts[brought] - mine.start)
        candidates = vectors.new_zeros((len(ids), vectors.shape[1]))
        candidates.index_copy_(0, columns, vectors.detach().index_select(0, rows))
        self._group.sum_on_device(candidates)
        self._tables[text.VECTORS].index_copy_(0, self._sent(ids), candidates)
        total, candidates = np.zeros(1), candidates.requires_grad_()
        if len(ends):
            logq = self._sent(self._sampler.logq(ids, *counts.tolist())).to(queries.dtype)
            logits = self._typed(torch.addmm(logq, queries, candidates.T), batch, slice(None), ids)
            self._columns[ids] = np.arange(len(ids))
            losses = self._losses(logits, loops, logq, ends[places], known)
            self._columns[ids] = -1
            loss = (losses * self._sent(np.tile(batch.weights, 2))).sum() / (2 * counts[0])
            self._timers.enter("backward")
            by_candidate, *own = torch.autograd.grad(loss, [candidates, queries, loops])
            total[0], by_candidate = loss.item(), by_candidate.contiguous()
        else:
            by_candidate = torch.zeros_like(candidates)
        self._group.sum_on_device(by_candidate)  # which comes from the queries of all workers
        self._group.sum(total)
        if len(ends):
            by_vector = torch.zeros_like(vectors)
            by_vector.index_copy_(0, rows, by_candidate.index_select(0, columns))
            torch.autograd.backward([vectors, queries, loops], [by_vector, *own])
        return float(total[0])

    def _sent(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._place)

    def _dropout(self, batch: ContrastiveBatch) -> text.Dropout:
        def dropped(values: Tensor) -> Tensor:
            noise = batch.random.integers(256, size=values.shape, dtype=np.uint8)
            kept = self._sent((noise >= self._dropped).view(np.uint8)).to(values.dtype)
            return values * kept.mul_(256 / (256 - self._dropped))

        return dropped if self._dropped else lambda values: values

    def _known_answers(self, triples: np.ndarray) -> KnownPairs:
        pairs = zip(self._known, SIDES, strict=True)
        (first, tails), (second, heads) = (own.of(query_keys(triples, side)) for own, side in pairs)
        return np.append(first, second + len(triples)), np.append(tails, heads)

    def _queries(self, anchors: Tensor, batch: ContrastiveBatch) -> tuple[Tensor, Tensor]:
        tables, relations = self._tables, self._sent(batch.triples[:, 1].copy())
        features = tables[text.PREDICATES].index_select(0, relations)
        rows = torch.cat([relations, relations + len(tables[text.PREDICATES])])
        film, features = tables[text.FILM].index_select(0, rows), torch.cat([features, -features])
        with autocast(self._place, self._bfloat16):
            return text.query_vectors(anchors, features, film, tables, self._dropout(batch))

    def _typed(self, scores: Tensor, batch: ContrastiveBatch, rows: Any, ids: Ids) -> Tensor:
        """The scores of these queries and entities, without the types that do not fit."""
        if not (domains := self._domains):
            return scores
        asked = np.append(*(domains.asked(side, batch.triples[:, 1]) for side in SIDES))[rows]
        return scores.where(self._sent(domains.sets[asked][:, domains.types[ids]]), -torch.inf)

    @torch.no_grad()
    def _mined(
        self, queries: Tensor, known: KnownPairs, count: int, batch: ContrastiveBatch
    ) -> Ids:
        """For so many of the queries, a wrong answer that scored high when it was last met."""
        pool, (first, last), random = self._sampler.trained, _MINED_RANKS, batch.random
        if not count or len(pool) <= last:
            return pool[:0]
        start = random.integers(max(1, len(pool) - _MINED_AMONG + 1))
        pool = pool[start : start + _MINED_AMONG]  # whose rows lie together, and need no copy
        asked = np.sort(random.permutation(len(queries))[:count])
        rows = self._tables[text.VECTORS][pool[0] : pool[-1] + 1]
        scores = (rows @ queries[self._sent(asked)].T).index_select(0, self._sent(pool - pool[0])).T
        (queried, is_asked), (columns, is_pooled) = find(asked, known[0]), find(pool, known[1])
        is_masked = is_asked & is_pooled
        scores[self._sent(queried[is_masked]), self._sent(columns[is_masked])] = -torch.inf
        best = self._typed(scores, batch, asked, pool).topk(last).indices.cpu().numpy()
        each = np.resize(np.arange(len(asked)), count)
        return pool[best[each, random.integers(first, last, count)]]

    def _losses(
        self, logits: Tensor, loops: Tensor, logq: Tensor, ends: Ids, known: KnownPairs
    ) -> Tensor:
        """Of each query, with its other known answers left out. `ends` are (2, B)."""
        anchors, answers = ends.ravel(), ends[::-1].ravel()  # tails are asked first
        rows, columns = known[0], self._columns[known[1]].astype(np.int64)
        is_masked = (columns >= 0) & (known[1] != answers[rows])
        own, labels = (self._sent(self._columns[e].astype(np.int64)) for e in (anchors, answers))
        rows = np.append(np.arange(len(anchors)), rows[is_masked])
        places = self._sent(rows), torch.cat([own, self._sent(columns[is_masked])])
        # An anchor is a candidate for certain, and so has no logQ correction.
        changes = torch.cat([loops - logq[own], loops.new_full([is_masked.sum()], -torch.inf)])
        logits.index_put_(places, changes, accumulate=True)
        return functional.cross_entropy(logits, labels, reduction="none")
