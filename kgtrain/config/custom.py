"""A user's score function. It is never stored, so whoever opens the model gives it again."""

from collections.abc import Callable
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NoReturn, Self

from kgtrain.core.errors import KgtrainError
from kgtrain.core.score_models.parts import ScoreModel, StartingPoint

if TYPE_CHECKING:
    from torch import Tensor

CUSTOM = "Custom"  # the name of such a model

ScoreFunction = Callable[["Tensor", "Tensor", "Tensor"], "Tensor"]


def _no_query(*_: Any) -> NoReturn:
    raise AssertionError("a user's function makes no query")


# It has none of a model's parts, and none of its traits.
OWN_MODEL = ScoreModel(CUSTOM, _no_query, "l2", StartingPoint(64, 12.0, 0.1, 2e-6))


class OwnScore(str):
    """The model's name, which takes the function along wherever settings go, but for files."""

    function: ScoreFunction

    def __new__(cls, function: ScoreFunction) -> Self:
        name = super().__new__(cls, CUSTOM)
        name.function = function
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, to workers of our own: they cannot import from a notebook or a script."""
        import cloudpickle

        try:
            return _arrived, (cloudpickle.dumps(self.function),)
        except (TypeError, PicklingError) as error:
            raise KgtrainError(
                f"score cannot be sent to the workers ({error}): let it use no such object, or "
                "give num_proc=1"
            ) from error


def _arrived(function: bytes) -> OwnScore:
    import cloudpickle

    return OwnScore(cloudpickle.loads(function))
