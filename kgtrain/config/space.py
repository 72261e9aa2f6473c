"""The settings that `kgtrain tune` searches, and the values that each may take."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.config.file import check_setting, read_toml
from kgtrain.config.options import BatchSettings, LossSettings, ModelSettings
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError, require

_OF_STEPS = "steps", "epochs", "optimizer", "lr", "module_lr", "dropout", "lr_decay", "init_size"
_OF_DATA = "objective", "has_edge_importance", "normalize_weights", "typed_negatives"
_OF_TRIALS = *ModelSettings().stored(), *vars(LossSettings()), *vars(BatchSettings()), *_OF_STEPS
SEARCHED = tuple(name for name in _OF_TRIALS if name not in _OF_DATA)
_MOST_LISTED = 10_000
# What a user may hold fixed.
TUNE_FLAGS = (
    *SEARCHED, *_OF_DATA[1:], "seed", "num_proc", "rerank", "valid_size",
    "eval_relations", "eval_side", "eval_candidates", "typed_eval",
)  # fmt: skip


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False


Space = dict[str, Range | list[Any]]  # a list has the choices


def default_space(settings: Settings) -> Space:
    """Around the automatic recipe, whose own values it includes."""
    score, loss, values = settings.model.score, settings.loss, settings.flat()

    def around(name: str, below: float, above: float) -> Space:
        own = values[name]
        return {name: Range(own / below, own * above, log=True)} if own > 0 else {}

    def among(name: str, *choices: Any) -> Space:
        return {name: [*dict.fromkeys([values[name], *choices])]}

    space = around("lr", 10, 3) | around("init_size", 10, 10)
    if settings.model.has_weights:
        space |= around("module_lr", 10, 5)
    if score.module:
        space |= around("regularization_coef", 5, 5)
        return space | {"dropout": Range(0.0, max(0.6, values["dropout"]))}
    if score.is_custom:
        return space
    if score.is_product and loss.softmax:
        space |= around("regularization_coef", 5, 5) | among("regularizer", "N3", "DURA")
        return space | (among("relation_prediction", 0.1, 0.5, 2.0) if score.is_linear else {})
    space |= around("gamma", 10, 2) | among("optimizer", "Adagrad", "RowAdagrad")
    space |= among("inverse_relations", False, True) | among("neg_deg_sample", False, True)
    if not (loss.pairwise or loss.hinge or score.is_product):
        space |= among("loss_genre", "Logsigmoid", "Softmax")
    return space | around("regularization_coef", 10, 10_000)


def nearest_in(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """The point of the space that is most like these settings."""
    found: dict[str, Any] = {}
    for name, own in space.items():
        value = values[name]
        if isinstance(own, Range):
            found[name] = type(own.low)(min(max(value, own.low), own.high))
        elif isinstance(value, str):
            found[name] = value if value in own else own[0]
        else:
            found[name] = min((abs(choice - value), choice) for choice in own)[1]
    return found


def combinations(space: Space) -> Iterator[dict[str, Any]]:
    """All of them, but that a range of floats gives only its ends."""

    def listed(own: Any) -> Any:
        if not isinstance(own, Range):
            return own
        low, high = ends = own[:2]
        return range(int(low), int(high) + 1)[:_MOST_LISTED] if type(low) is int else ends

    return (dict(zip(space, each, strict=True)) for each in product(*map(listed, space.values())))


def read_space(path: Path) -> Space:
    return read_toml(path, space_of)


def space_of(values: Mapping[str, Any]) -> Space:
    require(bool(values), "the space is empty: give a line such as lr = [0.1, 0.3]")
    require(not {"steps", "epochs"} <= {*values}, "steps and epochs both give the length: keep one")
    return {name: _values_of(name, own) for name, own in values.items()}


def _values_of(name: str, own: Any) -> Range | list[Any]:
    is_range = isinstance(own, Mapping) and {"low", "high"} <= own.keys() <= {*Range._fields}
    if not (is_range or (isinstance(own, list) and own)):
        raise KgtrainError(
            f"{name} takes a list of choices, such as [0.1, 0.3], or a range, such as "
            "{low = 0.01, high = 1, log = true}; a flag holds a setting at one value"
        )
    for value in (own["low"], own["high"]) if is_range else own:
        kind = check_setting(name, value)
    require(name in SEARCHED, f"{name} cannot be searched: only how a model is trained can")
    if not is_range:
        return [*dict.fromkeys(map(kind, own))]
    require(kind in (int, float), f"{name} is no number, so it takes a list of choices")
    found = Range(kind(own["low"]), kind(own["high"]), own.get("log", False))
    require(found.low < found.high, f"the low of {name} must be below its high")
    require(type(found.log) is bool, f"the log of {name} must be true or false")
    require(found.low > 0 or not found.log, f"with log = true, the low of {name} must be above 0")
    return found
