"""RESCAL: a relation is a matrix between its head and its tail."""

from kgtrain.core.score_models.parts import Array, ScoreModel, StartingPoint, matrices


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    square = matrices(relations, anchors.shape[-1])
    return (anchors[..., None, :] @ (square if sign > 0 else square.mT))[..., 0, :]


MODELS = [
    ScoreModel(
        "RESCAL",
        _query,
        "dot",
        StartingPoint(100, 24.0, 0.1, 2e-6),
        "bilinear",
        has_matrices=True,
        regularizer="DURA",
    )
]
