"""How the scores of two heads are mixed, as fitted on validation triples."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from kgtrain.config.cost import LEAST_VALID
from kgtrain.core.arrays import ANSWER_COLUMN, SIDES, Floats, Ids, Mask, Triples, blocks_of, find
from kgtrain.core.errors import log
from kgtrain.core.scorer import Scorer
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.known import KnownAnswers, answering, query_keys
from kgtrain.inference.scope import Scope

_SHARES = np.arange(21) / 20
_UNFITTED = 10  # the place of an even share
_TRIPLES, _CANDIDATES, _QUERIES_AT_ONCE = 1500, 2**16, 128
_SHORTLIST = (
    200  # of each head. One that neither has so high could change a rank's inverse by little.
)


def fit_mix(
    scorers: Callable[[Ids], Sequence[Scorer]],
    has_row: Mask,
    splits: Mapping[str, Triples],
    scope: Scope,
    beat: Callable[[], None],
) -> tuple[float, float]:
    """The first head's share, and the offset. `scorers` gives the heads', for some entities.

    The share gives the best MRR among the entities that have rows. The offset makes the mixed
    scores of a median query as great, in a softmax, as the second head's, by which the others go.
    """
    random = generator(0, Stream.MIXING)
    train, valid = splits["train"], splits.get("valid", splits["train"][:0])
    usable = scope.within(valid[has_row[valid[:, ::2]].all(axis=1)])
    is_fitted = len(usable) >= LEAST_VALID
    source, scope = (usable, scope) if is_fitted else (train, Scope(domains=scope.domains))
    if not is_fitted:
        log.warning(
            f"the heads are mixed evenly: to fit their weights takes {LEAST_VALID} validation "
            "triples whose ends training has"
        )
    triples = source[random.choice(len(source), min(len(source), _TRIPLES), replace=False)]
    candidates = np.flatnonzero(has_row)
    if len(candidates) > _CANDIDATES:
        candidates = np.union1d(random.choice(candidates, _CANDIDATES), triples[:, ::2])
    inverses, offsets = np.zeros(len(_SHARES)), []
    found = _shortlists(scorers(candidates), triples, [train, valid], candidates, scope)
    for first, second, is_out in found:
        beat()
        scores = second + _SHARES[:, None, None] * (first - second)
        inverses += (1 / ((scores >= scores[..., :1]) & ~is_out).sum(axis=2)).sum(axis=1)
        masses = np.logaddexp.reduce(np.where(is_out, -np.inf, scores), axis=2)
        offsets.append(masses - masses[0])
    best = int(inverses.argmax()) if is_fitted else _UNFITTED
    return _SHARES[best], np.median(np.hstack(offsets)[best])


def _shortlists(
    heads: Sequence[Scorer], triples: Triples, known: list[Triples], candidates: Ids, scope: Scope
) -> Iterator[tuple[Floats, Floats, np.ndarray]]:
    """By query, the two heads' scores of its answer and then of a shortlist; and what is masked."""
    for side, is_asked in zip(SIDES, scope.asks(triples), strict=True):
        column = ANSWER_COLUMN[side]
        facts = KnownAnswers(answering(known, side, query_keys(triples, side)), side)
        for block in blocks_of(triples[is_asked], _QUERIES_AT_ONCE):
            both = [head.scores(column, block, candidates) for head in heads]
            rows, answers = facts.of(query_keys(block, side))
            places, found = find(candidates, answers)
            is_masked = np.zeros(both[0].shape, bool)
            is_masked[rows[found], places[found]] = True
            if len(scope.candidates):
                is_masked |= ~np.isin(candidates, scope.candidates)
            if domains := scope.domains:
                is_masked |= ~domains.sets[domains.asked(side, block[:, 1])][
                    :, domains.types[candidates]
                ]
            count = min(_SHORTLIST, len(candidates))
            tops = [np.argpartition(np.where(is_masked, -np.inf, s), -count) for s in both]
            others = np.sort(np.hstack([top[:, -count:] for top in tops]))
            own = np.hstack([np.searchsorted(candidates, block[:, column, None]), others])
            is_out = np.take_along_axis(is_masked, own, 1)
            is_out[:, 0] = False
            is_out[:, 2:] |= others[:, 1:] == others[:, :-1]
            first, second = (np.take_along_axis(scores, own, 1) for scores in both)
            yield first, second, is_out
