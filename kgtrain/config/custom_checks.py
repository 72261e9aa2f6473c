"""What a user's score function must do."""

from collections.abc import Sequence

import numpy as np
import torch

from kgtrain.config.custom import ScoreFunction
from kgtrain.core.arrays import scrambled
from kgtrain.core.errors import KgtrainError, require

_SCALES, _SAMPLES = (0.03, 0.3, 3.0), 4  # of rows' values, and the triples at each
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


def scores_of_samples(function: ScoreFunction, entity_dim: int, relation_dim: int) -> list[float]:
    """Some for each of `_SCALES`. Stored models rely on the rows' staying the same."""
    widths, count = (entity_dim, relation_dim, entity_dim), len(_SCALES) * _SAMPLES
    hashes = scrambled(np.arange(1, 1 + count * sum(widths), dtype=np.uint64)).reshape(count, 1, -1)
    values = (hashes / 2.0**63 - 1) * np.repeat(_SCALES, _SAMPLES)[:, None, None]
    with torch.no_grad():
        scores = function(*torch.from_numpy(values).float().split(widths, -1))
    return scores.nan_to_num().flatten().tolist()


def are_alike(scores: Sequence[float], stored: Sequence[float]) -> bool:
    """But for rounding, which differs between machines and between ways to write a formula."""
    if len(scores) != len(stored):
        return False
    now, then = (np.reshape(each, (len(_SCALES), -1)) for each in (scores, stored))
    return bool((np.abs(now - then) <= 1e-4 * np.abs(then).max(axis=1, keepdims=True)).all())
