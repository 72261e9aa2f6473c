"""RotatE: a relation turns each complex coordinate by an angle."""

from kgtrain.core.score_models.parts import Array, ScoreModel, StartingPoint, library, times


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    return times(anchors, library(anchors).cos(relations), library(anchors).sin(relations), sign)


MODELS = [
    ScoreModel(
        "RotatE", _query, "modulus", StartingPoint(200, 12.0, 0.02, 1e-7), "rotate", has_angles=True
    )
]
