"""PairRE: the halves of a relation scale its head and its tail, which have unit length."""

from kgtrain.core.score_models.parts import Array, ScoreModel, StartingPoint, halves, joined, unit


def _query(anchors: Array, relations: Array, sign: int) -> Array:
    of_anchor, of_answer = halves(relations)[::sign]
    return joined(unit(anchors) * of_anchor, of_answer)


# The rate does not follow the width, since the entities' lengths have no say.
_OTHERS = {"optimizer": "Adagrad", "lr": 0.05, "init_size": 0.02, "adversarial_temperature": 2.0}
MODELS = [ScoreModel("PairRE", _query, "scaled_l1", StartingPoint(400, 3.0, 0.05, 0.0, _OTHERS))]
