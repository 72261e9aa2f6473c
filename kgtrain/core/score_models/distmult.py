"""DistMult: a relation scales each coordinate."""

from kgtrain.core.score_models.parts import Array, ScoreModel, StartingPoint


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    return anchors * relations


MODELS = [ScoreModel("DistMult", _query, "dot", StartingPoint(400, 143.0, 0.08, 2e-6), "scale")]
