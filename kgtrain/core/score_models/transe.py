"""TransE: a relation moves its head to its tail."""

from kgtrain.core.score_models.parts import ScoreModel, StartingPoint, translated

MODELS = [
    ScoreModel("TransE_l1", translated, "l1", StartingPoint(400, 16.0, 0.01, 1e-7), "translate"),
    ScoreModel(
        "TransE_l2",
        translated,
        "l2",
        StartingPoint(400, 19.9, 0.25, 1e-9),
        "translate",
        aliases=("TransE",),
    ),
]
