"""What a user's score function must do."""

import torch

from kgtrain.errors import KgtrainError
from kgtrain.own_score import ScoreFunction
from kgtrain.sections import require

_RULE = (
    "The function gets heads, relations and tails, whose last axis is the row and whose others "
    "broadcast, and must return a score for each combination, as (h * r * t).sum(-1) does"
)


@torch.inference_mode(False)
@torch.enable_grad()
@torch.random.fork_rng(devices=[])
def check_function(function: ScoreFunction, entity_dim: int, relation_dim: int) -> None:
    """Try it on a few rows, so that a mistake shows at once, and not in a worker."""
    random, state = torch.Generator().manual_seed(0), torch.get_rng_state()
    for ends in [((2, 5, 1), (1, 3)), ((2, 1, 3), (2, 5, 1))]:
        shapes = (*ends[0], entity_dim), (2, 5, 1, relation_dim), (*ends[1], entity_dim)
        rows = [torch.rand(shape, generator=random, requires_grad=True) for shape in shapes]
        try:
            scores = function(*rows)
            if (shape := tuple(scores.shape)) != (2, 5, 3):
                raise ValueError(f"it returns the shape {shape}, not (2, 5, 3)")
            torch.autograd.grad(scores.sum(), rows)
        except Exception as error:
            raise KgtrainError(f"score fails on the shapes {shapes}: {error}. {_RULE}") from error
    require(
        not function(*(each.detach() for each in rows)).requires_grad,
        "score has parameters of its own, which would be neither trained nor saved",
    )
    require(
        torch.get_rng_state().equal(state),
        "score draws random numbers, as dropout does, so its ranks could not be repeated",
    )
