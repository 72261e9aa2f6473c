"""The reranker's ranking of all entities, as a scorer."""

import numpy as np

from kgtrain.core.arrays import RELATION_COLUMN, Floats, Ids, Mask, Side, Triples, matches
from kgtrain.core.scorer import Near, Prepared, Scorer
from kgtrain.data.known import pair_keys
from kgtrain.heads.rules.graph import directed
from kgtrain.inference.reranker.network import Network
from kgtrain.inference.reranker.shortlists import QUERIES_AT_ONCE, Shortlister

_MOST_KEPT = 1 << 22  # scores, of the last queries


class Reranked(Scorer):
    """First the facts that it walks, then the shortlist by its log odds, and then all others.

    The first and the last stand in the order of the model's own scores.
    """

    block_scale = 16

    def __init__(
        self, lister: Shortlister, network: Network, own: Scorer | None, near: Near | None = None
    ) -> None:
        """`own` is the model's scorer, if it has tables."""
        base = lister.scorers[0]
        super().__init__(base.entities, base.relations)
        self.lister, self.network, self._own, self._near = lister, network, own, near
        self.dimension, self.slowness, self.search = base.dimension, base.slowness, base.search
        self._last: tuple[tuple[Side, bytes], list[_Lists], Ids] | None = None

    def searching(self, near: Near) -> "Reranked":
        return Reranked(self.lister, self.network, self._own, near)

    def searched(
        self, side: Side, anchors: Ids, relations: Ids, count: int, near: Near
    ) -> Ids | None:
        if (found := near(side, anchors, relations, count)) is None:
            return None
        parts = self._parts(side, anchors, relations)[0]
        return np.union1d(found, np.concatenate([each.leading for each in parts]))

    def queries_at_once(self, side: Side, relation: int) -> int:
        return QUERIES_AT_ONCE

    def exact(self, triples: Triples, column: int = RELATION_COLUMN) -> Floats:
        """Whole triples and relations keep the model's own scores, if it has any."""
        if column == RELATION_COLUMN and self._own:
            return self._own.exact(triples)
        return super().exact(triples, column)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        parts, places = self._parts(side, anchors, relations)
        if len(parts) == 1 and np.array_equal(places, np.arange(len(anchors))):
            return Prepared(parts[0].scores)
        return Prepared(lambda ids: np.concatenate([each.scores(ids) for each in parts])[places])

    def _parts(self, side: Side, anchors: Ids, relations: Ids) -> tuple[list["_Lists"], Ids]:
        """Of the distinct queries, with each query's place among them all.

        Those of a few queries stay, as a question has several passes.
        """
        keys, first, places = np.unique(pair_keys(relations, anchors), True, True)
        anchors, relations, last = anchors[first], relations[first], self._last
        if last and last[0] == (side, keys.tobytes()):
            return last[1], last[2][places]
        blocks = self.lister.blocks(side, anchors, relations)
        parts = [_Lists(self, side, anchors[own], relations[own], self._near) for own in blocks]
        order = np.argsort(np.concatenate(blocks))
        if len(keys) * self.entities <= _MOST_KEPT or len(keys) == 1:
            self._last = (side, keys.tobytes()), parts, order
        return parts, order[places]


def _keep_places(logits: Floats, scores: Floats, is_listed: Mask, is_judged: Mask) -> None:
    """Candidates with no edge stay where their scores put them, as the network has met none."""
    falling = -np.sort(-logits[is_judged]) if is_judged.any() else np.full(1, -2.0)
    bounds = np.concatenate([falling[:1] + 2, falling, falling[-1:] - 2])
    order = np.flatnonzero(is_listed)[np.argsort(-scores[is_listed], kind="stable")]
    places = np.flatnonzero(~is_judged[order])
    ahead = places - np.arange(len(places))  # those that are judged
    logits[order[places]] = bounds[ahead + 1] + (bounds[ahead] - bounds[ahead + 1]) / (2 + places)


def _by_entity(rows: Ids, entities: Ids, *more: Floats) -> list[np.ndarray]:
    order = np.argsort(entities)
    return [rows[order], entities[order], *(each[order] for each in more)]


class _Lists:
    def __init__(
        self, scorer: Reranked, side: Side, anchors: Ids, relations: Ids, near: Near | None
    ) -> None:
        graph, network, kinds = (
            scorer.lister.evidence.graph,
            scorer.network,
            directed(side, relations),
        )
        ids, features, scores, self._base = scorer.lister.of(side, anchors, relations, near)
        is_listed = ids >= 0
        is_judged = is_listed & (graph.degrees(ids.clip(0)) > 0)
        logits = network.logits(features, kinds, is_judged)
        for row in np.flatnonzero((is_listed & ~is_judged).any(axis=1)):
            _keep_places(logits[row], scores[row], is_listed[row], is_judged[row])
        self._best = np.where(is_listed, scores, scores.min(1, keepdims=True)).max(1, keepdims=True)
        if not network.knows_lone_anchors:
            gaps = np.where(is_listed, scores - self._best, -np.inf)
            own = gaps - np.log(1 + np.exp(gaps).sum(axis=1, keepdims=True))
            logits = np.where((graph.degrees(anchors) == 0)[:, None], own, logits)
        self._floor = logits.min(axis=1, keepdims=True, initial=0, where=is_listed) - 1
        self._ceiling = logits.max(axis=1, initial=0, where=is_listed) + 3
        known = [*map(graph.answers, anchors.tolist(), kinds.tolist())]
        rows = np.arange(len(known)).repeat([*map(len, known)])
        self._known = _by_entity(rows, np.concatenate(known))
        self._listed = _by_entity(np.nonzero(is_listed)[0], ids[is_listed], logits[is_listed])
        self.leading = np.append(self._known[1], self._listed[1])

    def scores(self, candidates: Ids | None) -> Floats:
        gaps = self._base.scores(candidates) - self._best
        rows, columns = self._places(candidates, self._known[1])
        facts = self._known[0][rows], columns
        highest = self._ceiling[facts[0]] + np.arctan(gaps[facts] / 8)
        np.minimum(gaps, 0, out=gaps)
        gaps += self._floor
        gaps[facts] = highest
        rows, columns = self._places(candidates, self._listed[1])
        gaps[self._listed[0][rows], columns] = self._listed[2][rows]
        return gaps

    @staticmethod
    def _places(candidates: Ids | None, entities: Ids) -> tuple[Ids, Ids]:
        """Every (position among the sorted entities, column that has it) pair."""
        if candidates is None:
            return np.arange(len(entities)), entities
        # A hub has very many known answers, and a block of candidates spans few of them.
        ends = candidates.min(initial=np.iinfo(np.int32).max), candidates.max(initial=-1) + 1
        first, last = np.searchsorted(entities, np.array(ends, entities.dtype))
        order = np.argsort(candidates, kind="stable")
        rows, places = matches(candidates[order], entities[first:last])
        return first + rows, order[places]
