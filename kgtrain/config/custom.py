"""A user's score function or module. Its code is never stored, so its user gives it again."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from pickle import PicklingError
from typing import TYPE_CHECKING, Any

from kgtrain.config.weights import WEIGHTS, Layout, layout_of, tensors_of
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.score_models import BY_NAME
from kgtrain.core.score_models.parts import Comparator, ScoreModel, StartingPoint, by_module

if TYPE_CHECKING:
    from torch import Tensor

CUSTOM = "Custom"  # the name of such a model, unless it makes query vectors
ScoreFunction = Callable[..., "Tensor"]
_SCALES, _SAMPLES = (0.03, 0.3, 3.0), 4  # of rows' values, and the triples at each
_RULE = (
    "The function gets heads, relations and tails, whose last axis is the row and whose others "
    "broadcast, and must return a score for each combination, as (h * r * t).sum(-1) does"
)
_QUERY_RULE = (
    "The query method gets n rows of entities and n rows of relations, and must return n vectors "
    "that are as wide as the entities' rows"
)
_COMPARATORS: tuple[Comparator, ...] = "dot", "l1", "l2"

# The first has none of a model's parts, and none of its traits.
CUSTOM_MODELS = {
    CUSTOM: ScoreModel(CUSTOM, None, "l2", StartingPoint(64, 12.0, 0.1, 2e-6), is_custom=True)
} | {
    name: ScoreModel(
        name, by_module, each, StartingPoint(128, 12.0, 0.1, 0.0), regularizer="Lp", is_custom=True
    )
    for name, each in ((f"{CUSTOM}_{each}", each) for each in _COMPARATORS)
}


def model_named(name: str) -> ScoreModel:
    return BY_NAME.get(name) or CUSTOM_MODELS[name]


class CustomScore:
    def __init__(self, function: ScoreFunction) -> None:
        import torch

        self.function: Any = function
        if isinstance(function, torch.nn.Module):  # a copy, so that the user's stays as it is
            require(
                not any(map(torch.nn.parameter.is_lazy, tensors_of(function).values())),
                "score has lazy layers, whose sizes are not yet known: call it once first",
            )
            with torch.inference_mode(False):
                self.function = deepcopy(function).cpu().eval()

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

    @property
    def is_module(self) -> bool:
        import torch

        return isinstance(self.function, torch.nn.Module)

    @property
    def _is_function(self) -> bool:
        """A module that scores triples and learns nothing is one too, and keeps its constants."""
        import torch

        return not self.is_module or (
            type(self.function).forward is not torch.nn.Module.forward
            and not any(each.requires_grad for each in self.function.parameters())
            and not any(getattr(m, "track_running_stats", False) for m in self.function.modules())
        )

    @property
    def makes_queries(self) -> bool:
        """An attention layer may have a part of that name, which is no method."""
        return not self._is_function and callable(getattr(type(self.function), "query", None))

    @property
    def model_name(self) -> str:
        if not self.makes_queries:
            return CUSTOM
        comparator = getattr(self.function, "comparator", _COMPARATORS[0])
        require(comparator in _COMPARATORS, f"score's comparator must be one of {_COMPARATORS}")
        return f"{CUSTOM}_{comparator}"

    @cached_property
    def layout(self) -> Layout:
        return () if self._is_function else layout_of(self.function)

    def check(self, entity_dim: int, relation_dim: int) -> None:
        """Try it on a few rows, so that a mistake shows at once, and not in a worker."""
        import torch

        cases: list[Any] = [([(6,), (6,)], (6, entity_dim))]
        if not self.makes_queries:
            cases = [([(2, 5, 1), (2, 5, 1), (1, 3)], (2, 5, 3))]
            cases += [([(2, 1, 3), (2, 5, 1), (2, 5, 1)], (2, 5, 3))]
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            random, state, call = (
                torch.Generator().manual_seed(0),
                torch.get_rng_state(),
                self._copy(),
            )
            for leading, wanted in cases:
                widths = zip(leading, (entity_dim, relation_dim, entity_dim), strict=False)
                shapes = tuple((*axes, width) for axes, width in widths)
                rows = [torch.rand(each, generator=random, requires_grad=True) for each in shapes]
                try:
                    found = call(*rows)
                    if (shape := tuple(found.shape)) != wanted:
                        raise ValueError(f"it returns the shape {shape}, not {wanted}")
                    torch.autograd.grad(found.sum(), rows)
                except Exception as error:
                    rule = _QUERY_RULE if self.makes_queries else _RULE
                    text = f"score fails on the shapes {shapes}: {error}. {rule}"
                    raise KgtrainError(text + ". hidden_dim sets the rows' width") from error
            require(
                not self._copy(is_frozen=True)(*(each.detach() for each in rows)).requires_grad,
                "score has parameters of its own, which would be neither trained nor saved: give "
                "a torch.nn.Module that has them all among its parameters",
            )
            require(
                torch.get_rng_state().equal(state),
                "score draws random numbers, so its ranks could not be repeated: a module may use "
                "dropout only while it is training, as torch.nn.Dropout does",
            )

    def _copy(self, is_frozen: bool = False) -> Any:
        """What to call. A module's gets fixed values, which hang on nothing but their places."""
        import torch

        if not self.is_module:
            return self.function
        tensors = tensors_of(module := deepcopy(self.function))
        for name, shape, dtype, table in self.layout:
            values = torch.from_numpy(_fixed(tensors[name].numel())).view(shape)
            if table == WEIGHTS:
                values = values / (shape[-1] if shape[1:] else 1) ** 0.5
            else:  # which may be variances, or indices
                values = 1 + values / 2 if dtype == "float32" else 0 * values
            tensors[name].data.copy_(values)
        if is_frozen:
            module.requires_grad_(False)
        return module.query if self.makes_queries else module

    def samples(self, entity_dim: int, relation_dim: int) -> list[float]:
        """Its scores of fixed rows, to know it again by. Stored models rely on those rows."""
        import numpy as np
        import torch

        widths, count = (entity_dim, relation_dim, entity_dim), len(_SCALES) * _SAMPLES
        scales = np.repeat(_SCALES, _SAMPLES)[:, None, None]
        values = _fixed(count * sum(widths)).reshape(count, 1, -1) * scales
        with torch.no_grad():
            rows = torch.from_numpy(values).float().split(widths, -1)
            if self.makes_queries:
                heads, relations, tails = (each[:, 0].contiguous() for each in rows)
                scores = (self._copy()(heads, relations) * tails).sum(-1)
            else:
                scores = self._copy()(*rows)
        return scores.nan_to_num().flatten().tolist()

    def gives(self, stored: Sequence[float], entity_dim: int, relation_dim: int) -> bool:
        """Those `samples`, but for rounding, which differs between machines and formulas."""
        import numpy as np

        if len(scores := self.samples(entity_dim, relation_dim)) != len(stored):
            return False
        now, then = (np.reshape(each, (len(_SCALES), -1)) for each in (scores, stored))
        return bool((np.abs(now - then) <= 1e-4 * np.abs(then).max(axis=1, keepdims=True)).all())


def _fixed(count: int) -> Any:
    """Numbers within ±1 that look random, and are the same on every machine."""
    import numpy as np

    from kgtrain.core.arrays import scrambled

    return scrambled(np.arange(1, 1 + count, dtype=np.uint64)) / 2.0**63 - 1
