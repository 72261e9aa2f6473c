"""ComplEx: DistMult on complex numbers, whose real parts are the first half of a row."""

from kgtrain.core.score_models.parts import Array, ScoreModel, StartingPoint, halves, times


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    real, imaginary = halves(relations)
    return times(anchors, real, imaginary, sign)


MODELS = [
    ScoreModel("ComplEx", _query, "dot", StartingPoint(400, 143.0, 0.1, 2e-6), "complex", parts=2)
]
