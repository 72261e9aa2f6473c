"""A user's score function. It is never stored, so whoever opens the model gives it again."""

from collections.abc import Callable, Sequence
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NoReturn

from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.score_models.parts import ScoreModel, StartingPoint

if TYPE_CHECKING:
    from torch import Tensor

CUSTOM = "Custom"  # the name of such a model
ScoreFunction = Callable[["Tensor", "Tensor", "Tensor"], "Tensor"]
_SCALES, _SAMPLES = (0.03, 0.3, 3.0), 4  # of rows' values, and the triples at each
_RULE = (
    "The function gets heads, relations and tails, whose last axis is the row and whose others "
    "broadcast, and must return a score for each combination, as (h * r * t).sum(-1) does"
)


def _no_query(*_: Any) -> NoReturn:
    raise AssertionError("a user's function makes no query")


# It has none of a model's parts, and none of its traits.
CUSTOM_MODEL = ScoreModel(CUSTOM, _no_query, "l2", StartingPoint(64, 12.0, 0.1, 2e-6))


class CustomScore:
    def __init__(self, function: ScoreFunction) -> None:
        self.function = function

    def __getstate__(self) -> bytes:
        """By value, to workers of our own: they cannot import from a notebook or a script."""
        import cloudpickle

        try:
            return cloudpickle.dumps(self.function)
        except (TypeError, PicklingError) as error:
            raise KgtrainError(
                f"score cannot be sent to the workers ({error}): let it use no such object, or "
                "give num_proc=1"
            ) from error

    def __setstate__(self, function: bytes) -> None:
        import cloudpickle

        self.function = cloudpickle.loads(function)

    def check(self, entity_dim: int, relation_dim: int) -> None:
        """Try it on a few rows, so that a mistake shows at once, and not in a worker."""
        import torch

        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            random, state = torch.Generator().manual_seed(0), torch.get_rng_state()
            for ends in [((2, 5, 1), (1, 3)), ((2, 1, 3), (2, 5, 1))]:
                shapes = (*ends[0], entity_dim), (2, 5, 1, relation_dim), (*ends[1], entity_dim)
                rows = [torch.rand(each, generator=random, requires_grad=True) for each in shapes]
                try:
                    scores = self.function(*rows)
                    if (shape := tuple(scores.shape)) != (2, 5, 3):
                        raise ValueError(f"it returns the shape {shape}, not (2, 5, 3)")
                    torch.autograd.grad(scores.sum(), rows)
                except Exception as error:
                    text = f"score fails on the shapes {shapes}: {error}. {_RULE}"
                    raise KgtrainError(text) from error
            require(
                not self.function(*(each.detach() for each in rows)).requires_grad,
                "score has parameters of its own, which would be neither trained nor saved",
            )
            require(
                torch.get_rng_state().equal(state),
                "score draws random numbers, as dropout does, so its ranks could not be repeated",
            )

    def samples(self, entity_dim: int, relation_dim: int) -> list[float]:
        """Its scores of fixed rows, to know it again by. Stored models rely on those rows."""
        import numpy as np
        import torch

        from kgtrain.core.arrays import scrambled

        widths, count = (entity_dim, relation_dim, entity_dim), len(_SCALES) * _SAMPLES
        hashes = scrambled(np.arange(1, 1 + count * sum(widths), dtype=np.uint64))
        scales = np.repeat(_SCALES, _SAMPLES)[:, None, None]
        values = (hashes.reshape(count, 1, -1) / 2.0**63 - 1) * scales
        with torch.no_grad():
            scores = self.function(*torch.from_numpy(values).float().split(widths, -1))
        return scores.nan_to_num().flatten().tolist()

    def gives(self, stored: Sequence[float], entity_dim: int, relation_dim: int) -> bool:
        """Those `samples`, but for rounding, which differs between machines and formulas."""
        import numpy as np

        if len(scores := self.samples(entity_dim, relation_dim)) != len(stored):
            return False
        now, then = (np.reshape(each, (len(_SCALES), -1)) for each in (scores, stored))
        return bool((np.abs(now - then) <= 1e-4 * np.abs(then).max(axis=1, keepdims=True)).all())
