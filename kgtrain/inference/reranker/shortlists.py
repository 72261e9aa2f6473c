"""Each query's likeliest candidates, by scores and by rules, with the features of each.

All of it follows from the query, the model and the graph that is walked. No held-out triple has a
part in it, not even as a filter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kgtrain.core.arrays import SIDES, Floats, Ids, Side, blocks_of
from kgtrain.core.scorer import Near, Prepared, Scorer, finite
from kgtrain.data.domains import Domains
from kgtrain.heads.rules import evidence
from kgtrain.heads.rules.evidence import Evidence
from kgtrain.heads.rules.graph import RuleGraph, directed
from kgtrain.kernels.cpu import features as kernels

WIDTH, QUERIES_AT_ONCE = 96, 256  # the first is that of the usual shortlist
# A query with many known answers has many unknown ones too, which would crowd each other off its
# shortlist. So that doubles at each of these numbers of known answers.
_DOUBLES_AT = 128, 256, 512
_CANDIDATES_AT_ONCE, _SCORES_AT_ONCE = 1 << 14, 1 << 24
_PAIRED_AT_ONCE = 16  # queries, each of which is scored against the shortlists of all
_SCORE_FEATURES = 5
# Those whose distance from the shortlist's best is a feature too: the best confidence, the sums
# over short paths, and the best rules with a constant.
_COMPARED = [15, 8, 9, 12, 23, 27, 31, 35, 40, 44]
_LIKENESS_FLOOR = 0.1


class Shortlists(NamedTuple):
    ids: Ids  # (queries, width), with -1 for none
    features: Floats  # (queries, width, features)
    scores: Floats  # (queries, width), by the first scorer
    prepared: Prepared  # likewise


@dataclass(frozen=True)
class Shortlister:
    evidence: Evidence
    scorers: Sequence[Scorer]  # the first chooses candidates, and the others only score them
    directions: Sequence[np.ndarray]  # of the entities, by each table of vectors
    kept: int  # by the first scorer. The rest of each WIDTH is the rules' to fill.
    domains: Domains | None = None

    @property
    def features(self) -> int:
        of_scores = _SCORE_FEATURES * len(self.scorers)
        of_vectors = kernels.LIKENESS_FEATURES * len(self.directions)
        return evidence.FEATURES + len(_COMPARED) + of_scores + of_vectors

    def _known(self, side: Side, anchors: Ids, relations: Ids) -> list[int]:
        queries = anchors.tolist(), directed(side, relations).tolist()
        return [*map(len, map(self.evidence.graph.answers, *queries))]

    def widths(self, side: Side, anchors: Ids, relations: Ids) -> Ids:
        return WIDTH << np.searchsorted(_DOUBLES_AT, self._known(side, anchors, relations), "right")

    def blocks(self, side: Side, anchors: Ids, relations: Ids) -> list[Ids]:
        """The places of queries that `of` can take together."""
        widths = self.widths(side, anchors, relations)
        return [
            block
            for width in np.unique(widths).tolist()
            for block in blocks_of(
                np.flatnonzero(widths == width), QUERIES_AT_ONCE * WIDTH // width
            )
        ]

    def of(self, side: Side, anchors: Ids, relations: Ids, near: Near | None = None) -> Shortlists:
        """The queries' shortlists must be of one width."""
        graph, kinds, domains = self.evidence.graph, directed(side, relations), self.domains
        ids, prepared, rows = self._best(side, anchors, relations, near)
        counted = np.zeros((*ids.shape, evidence.FEATURES), np.float32)
        queries = [*zip(anchors.tolist(), kinds.tolist(), ids, counted, strict=True)]
        takes = lru_cache(1)(lambda domain: domains.has(domain, slice(None)) if domains else None)
        for anchor, kind, own, out in queries:
            allowed = takes(int(domains.asked(side, kind >> 1))) if domains else None
            self.evidence.complete(anchor, kind, own, self.kept * len(own) // WIDTH, allowed, out)
        scores = [] if rows is None else [np.take_along_axis(rows, ids.clip(0), axis=1)]
        scores += [_paired(s, side, anchors, relations, ids) for s in self.scorers[len(scores) :]]
        parts = [_of_scores(each, ids >= 0) for each in scores]
        for (anchor, kind, own, out), logs in zip(queries, parts[0][..., 2], strict=True):
            self.evidence.finish(anchor, kind, own, np.exp(_unsquashed(logs)), out)
        logs = np.log(counted + evidence.FLOORS, out=counted)
        parts += [logs, (compared := logs[..., _COMPARED]) - compared.max(axis=1, keepdims=True)]
        for directions in self.directions:
            cosines = np.zeros((*ids.shape, kernels.LIKENESS_FEATURES), np.float32)
            kernels.likeness(*graph.arrays, anchors, kinds, ids, directions, cosines)
            parts.append(np.log(cosines + np.float32(_LIKENESS_FLOOR)))
        return Shortlists(ids, np.concatenate(parts, axis=2), scores[0], prepared)

    def _best(
        self, side: Side, anchors: Ids, relations: Ids, near: Near | None
    ) -> tuple[Ids, Prepared, Floats | None]:
        """By the first scorer, in order, and without the known answers. With all scores if few."""
        graph, scorer, domains = self.evidence.graph, self.scorers[0], self.domains
        (width,) = self.widths(side, anchors[:1], relations[:1])
        values = np.full((len(anchors), width), -np.inf, np.float32)
        ids, kinds = np.full(values.shape, -1), directed(side, relations)
        count = int(width) + max(self._known(side, anchors, relations)) if near else 0
        if near and (found := near(side, anchors, relations, count)) is not None:
            blocks = iter([found])
        else:
            size = max(_CANDIDATES_AT_ONCE, _SCORES_AT_ONCE // len(anchors))
            starts = range(0, scorer.entities, size)
            blocks = (np.arange(start, min(start + size, scorer.entities)) for start in starts)
        prepared, rows = scorer.prepare(side, anchors, relations), None
        for block in blocks:
            if len(block) == scorer.entities:
                prepared = Prepared.of_rows(rows := finite(prepared.scores(None)))
            scores = finite(prepared.scores(block)) if rows is None else rows
            if domains:
                takes = domains.sets[domains.asked(side, relations)]
                scores = np.where(takes[:, domains.types[block]], scores, -np.inf)
            kernels.keep_best(*graph.arrays, anchors, kinds, block, scores, values, ids)
        return np.take_along_axis(ids, np.lexsort((ids, -values)), axis=1), prepared, rows


def _paired(scorer: Scorer, side: Side, anchors: Ids, relations: Ids, ids: Ids) -> Floats:
    """Each query's scores of its own shortlist."""
    found = np.empty(ids.shape, np.float32)
    for part in blocks_of(np.arange(len(ids)), _PAIRED_AT_ONCE):
        candidates, places = np.unique(ids[part].clip(0), return_inverse=True)
        scores = scorer.prepare(side, anchors[part], relations[part]).scores(candidates)
        found[part] = np.take_along_axis(scores, places.reshape(len(part), -1), axis=1)
    return finite(found)


def _of_scores(scores: Floats, is_listed: np.ndarray) -> Floats:
    """The score, its gaps to the best and to the whole list's, its rank, and the list's best."""
    scores = np.where(is_listed, scores, scores.min(axis=1, keepdims=True))
    gaps = scores - (best := scores.max(axis=1, keepdims=True))
    logs = gaps - np.log((np.exp(gaps) * is_listed).sum(axis=1, keepdims=True).clip(1))
    ahead = (scores[:, None] > scores[:, :, None]).sum(axis=2, dtype=np.float32)
    parts = scores, _squashed(gaps), _squashed(logs), np.log1p(ahead), best
    return np.stack(np.broadcast_arrays(*parts), axis=2)


def _squashed(gaps: Floats) -> Floats:
    """So that the few that are far behind do not set the feature's scale."""
    return -np.log1p(-gaps / 4)


def _unsquashed(values: Floats) -> Floats:
    return -4 * np.expm1(-values)


class Frequency(Scorer):
    """For a graph without vectors: by how often an entity answers the relation, and its degree."""

    def __init__(self, graph: RuleGraph) -> None:
        super().__init__(graph.entities, graph.relations)
        self._graph, self._row = graph, lru_cache(16)(self._counted)

    def _counted(self, relation: int) -> Floats:
        counts = np.bincount(np.concatenate([*self._graph.ends(relation)]), minlength=self.entities)
        degrees = np.diff(self._graph.starts).clip(1)
        return (np.log1p(counts) + 0.01 * np.log(degrees)).astype(np.float32)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        kinds, places = np.unique(2 * relations + SIDES.index(side), return_inverse=True)

        def scores(ids: Ids | None) -> Floats:
            rows = [self._row(kind)[slice(None) if ids is None else ids] for kind in kinds.tolist()]
            return np.array(rows)[places]

        return Prepared(scores)
