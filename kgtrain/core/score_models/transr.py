"""TransR: TransE in a space of each relation's own."""

from kgtrain.core.score_models.parts import ScoreModel, StartingPoint, translated

MODELS = [
    ScoreModel(
        "TransR",
        translated,
        "l1",
        StartingPoint(64, 8.0, 0.05, 5e-8),
        "translate",
        is_projected=True,
    )
]
