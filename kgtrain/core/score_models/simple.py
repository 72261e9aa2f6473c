"""SimplE: an entity has a half as a head and one as a tail, and a relation one for each way."""

from kgtrain.core.score_models.parts import Array, ScoreModel, StartingPoint, halves, joined


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    as_head, as_tail = halves(anchors)
    forward, inverse = halves(relations)
    first, second = (inverse, forward) if sign > 0 else (forward, inverse)
    return joined(as_tail * first, as_head * second) / 2


MODELS = [
    ScoreModel(
        "SimplE",
        _query,
        "dot",
        StartingPoint(400, 143.0, 0.1, 2e-6),
        "simple",
        parts=2,
        limit=20.0,
    )
]
