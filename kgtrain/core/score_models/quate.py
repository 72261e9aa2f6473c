"""QuatE: a relation turns each quaternion of its head. The four parts are a row's quarters."""

from kgtrain.core.score_models.parts import TINY, Array, ScoreModel, StartingPoint, halves, joined


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    (a, b, c, d), (p, q, u, v) = (
        [quarter for half in halves(rows) for quarter in halves(half)]
        for rows in (anchors, relations)
    )
    scale = (p * p + q * q + u * u + v * v + TINY) ** -0.5
    p, scale = p * scale, scale * sign  # the conjugate turns back
    q, u, v = q * scale, u * scale, v * scale
    return joined(
        a * p - b * q - c * u - d * v,
        a * q + b * p + c * v - d * u,
        a * u - b * v + c * p + d * q,
        a * v + b * u - c * q + d * p,
    )


MODELS = [
    ScoreModel(
        "QuatE",
        _query,
        "dot",
        StartingPoint(400, 143.0, 0.1, 2e-6),
        parts=4,
        softmax_lr=0.1,
        regularizer="DURA",
    )
]
