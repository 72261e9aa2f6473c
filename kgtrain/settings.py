"""Typed, frozen settings. A field's default and help stand here once; the flags come from them.

The defaults are DGL-KE's. `kgtrain.recipes` lays other choices over them.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self, TypeVar

from kgtrain.errors import KgtrainError

MODEL_NAMES = (
    "TransE", "TransE_l1", "TransE_l2", "TransR",
    "RESCAL", "DistMult", "ComplEx", "RotatE", "SimplE",
)  # fmt: skip
_FLOAT32_MAX = 3.4e38
_INT64_MAX = 2**63 - 1

T = TypeVar("T")


def _setting(default: T, help: str, *short: str, **limits: Any) -> T:
    """Limits: `least` and `most` (inclusive), `above`, `choices`."""
    return field(default=default, metadata={"help": help, "short": short, **limits})


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise KgtrainError(message)


def _check(setting: "Field[Any]", value: Any) -> None:
    limits, flag = setting.metadata, f"--{setting.name}"
    allowed = (int, float) if setting.type is float else (setting.type,)
    _require(type(value) in allowed, f"{flag} cannot be {value!r}")
    if "choices" in limits:
        _require(value in limits["choices"], f"{flag} must be one of {limits['choices']}")
    elif setting.type is not bool:
        largest = _FLOAT32_MAX if setting.type is float else _INT64_MAX
        least, most = limits.get("least", -largest), limits.get("most", largest)
        _require(value == value, f"{flag} must be a number, not {value}")
        _require(value >= least, f"{flag} must be at least {least}, not {value}")
        _require(value <= most, f"{flag} must be at most {most}, not {value}")
        above = limits.get("above", -math.inf)
        _require(value > above, f"{flag} must be above {above}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Section:
    def __post_init__(self) -> None:
        for setting in fields(self):
            _check(setting, getattr(self, setting.name))
        self._check_together()

    def _check_together(self) -> None:
        pass

    def _idle(self) -> Iterator[tuple[str, bool, str]]:
        """(setting, whether it has no effect beside the others, why)."""
        return iter(())

    def idle_notes(self, given: Mapping[str, Any]) -> list[str]:
        """A line for each setting in `given` that can have no effect."""
        idle = [(name, why) for name, is_idle, why in self._idle() if is_idle and name in given]
        return [f"--{name} has no effect {why}" for name, why in idle]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build the section from those of `values` that belong to it."""
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Section):
    """Model"""

    model_name: str = _setting("TransE", "score function; TransE is TransE_l2", choices=MODEL_NAMES)
    hidden_dim: int = _setting(400, "floats in a row", least=1)
    gamma: float = _setting(
        12.0, "offset of distances; rows start within (gamma + 2) / hidden_dim", "-g", above=-2
    )
    double_ent: bool = _setting(False, "make entity rows twice as wide", "-de")
    double_rel: bool = _setting(False, "make relation rows twice as wide", "-dr")

    @property
    def entity_dim(self) -> int:
        return self.hidden_dim * (1 + self.double_ent)

    @property
    def relation_dim(self) -> int:
        return self.hidden_dim * (1 + self.double_rel)

    @property
    def init_range(self) -> float:
        return (self.gamma + 2) / self.hidden_dim

    def _check_together(self) -> None:
        name = self.model_name
        if name == "RotatE":
            _require(self.double_ent, "RotatE needs --double_ent: its entities are complex")
            _require(not self.double_rel, "RotatE's relations are angles: drop --double_rel")
        elif name != "TransR":
            _require(
                self.double_ent == self.double_rel,
                f"{name} needs rows of one width: give both --double_ent and --double_rel, "
                "or neither",
            )
        if name in ("ComplEx", "SimplE"):
            _require(self.entity_dim % 2 == 0, f"{name} halves its rows: make --hidden_dim even")


@dataclass(frozen=True, kw_only=True)
class LossSettings(Section):
    """Loss"""

    loss_genre: str = _setting(
        "Logsigmoid",
        "Logsigmoid, Logistic and BCE are one loss",
        choices=("Logsigmoid", "Logistic", "BCE", "Hinge"),
    )
    pairwise: bool = _setting(False, "take the loss of score differences", "-pw")
    margin: float = _setting(1.0, "margin of the Hinge loss", "-m")
    neg_adversarial_sampling: bool = _setting(
        False, "weight negatives by a softmax of their scores", "-adv"
    )
    adversarial_temperature: float = _setting(1.0, "scale of scores in that softmax", "-a", least=0)
    regularization_coef: float = _setting(2e-6, "weight of the penalty on rows", "-rc", least=0)
    regularization_norm: int = _setting(
        3, "power of the penalty; 0 for none", "-rn", least=0, most=16
    )
    has_edge_importance: bool = _setting(False, "a fourth column weights each triple")

    @property
    def hinge(self) -> bool:
        return self.loss_genre == "Hinge"

    @property
    def penalised(self) -> bool:
        return self.regularization_coef > 0 and self.regularization_norm > 0

    def _check_together(self) -> None:
        if self.pairwise:
            _require(
                self.loss_genre in ("Hinge", "Logistic"),
                "--pairwise needs --loss_genre Hinge or --loss_genre Logistic",
            )
            _require(
                not self.neg_adversarial_sampling,
                "--pairwise cannot weight its negatives: drop --neg_adversarial_sampling",
            )

    def _idle(self) -> Iterator[tuple[str, bool, str]]:
        yield "margin", not self.hinge, "without --loss_genre Hinge"
        yield "adversarial_temperature", not self.neg_adversarial_sampling, "without -adv"
        coefficient, norm = self.regularization_coef, self.regularization_norm
        yield "regularization_coef", coefficient > 0 == norm, "with --regularization_norm 0"
        yield "regularization_norm", norm > 0 == coefficient, "with --regularization_coef 0"


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Section):
    """Batches"""

    batch_size: int = _setting(
        1024, "triples in one worker's step, rounded up to whole chunks", least=1, most=2**24
    )
    neg_sample_size: int = _setting(
        256, "negatives for each triple, shared by a chunk of as many triples", least=1
    )
    neg_deg_sample: bool = _setting(False, "add the chunk's own answers to its negatives")

    @property
    def triples(self) -> int:
        """Triples in a step."""
        return -(-self.batch_size // self.neg_sample_size) * self.neg_sample_size

    def _check_together(self) -> None:
        _require(
            self.neg_sample_size <= self.batch_size,
            f"--neg_sample_size ({self.neg_sample_size}) cannot exceed --batch_size "
            f"({self.batch_size}): lower the first or raise the second",
        )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Section):
    """Training"""

    steps: int = _setting(80000, "steps of all workers together", least=0)
    lr: float = _setting(0.01, "Adagrad's learning rate", least=0)
    log_interval: int = _setting(1000, "a worker's steps between loss lines", "-log", least=1)
    valid: bool = _setting(False, "rank the validation split while training")
    eval_interval: int = _setting(10000, "a worker's steps between validations", least=1)
    test: bool = _setting(False, "rank the test split at the end")
    rel_part: bool = _setting(False, "give each relation to one worker, where that is balanced")
    async_update: bool = _setting(False, "apply a step's update while the next one computes")
    # A worker that falls behind ends the run alone, and pulls the model toward its own edges.
    force_sync_interval: int = _setting(1000, "a worker's steps between barriers; -1 for none")

    def _idle(self) -> Iterator[tuple[str, bool, str]]:
        yield "eval_interval", not self.valid, "without --valid"


@dataclass(frozen=True, kw_only=True)
class EvalSettings(Section):
    """Evaluation"""

    eval_filter: bool = _setting(True, "leave known triples out of the candidates")
    eval_percent: float = _setting(1.0, "fraction of the split to rank", above=0, most=1)
    neg_sample_size_eval: int = _setting(-1, "candidates to sample; -1 for all entities")
    batch_size_eval: int = _setting(8, "triples that share their sampled candidates", least=1)
    neg_deg_sample_eval: bool = _setting(False, "add those triples' answers to the sample")

    def _check_together(self) -> None:
        _require(self.neg_sample_size_eval != 0, "--neg_sample_size_eval must be positive, or -1")

    def _idle(self) -> Iterator[tuple[str, bool, str]]:
        for name in ("batch_size_eval", "neg_deg_sample_eval"):
            yield name, self.neg_sample_size_eval < 0, "when all entities are ranked"


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Section):
    """Computation"""

    num_proc: int = _setting(1, "worker processes", least=1, most=1024)
    num_thread: int = _setting(1, "threads in each worker", least=1, most=1024)
    fused: bool = _setting(True, "use the fused kernels (plain PyTorch is the slow reference)")
    seed: int = _setting(0, "seed of every random choice; training draws one if not given", least=0)


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(Section):
    """Precision"""

    precision: str = _setting(
        "auto",
        "of the products in a fused step; auto is bfloat16 where that is faster",
        choices=("auto", "float32", "bfloat16"),
    )


@dataclass(frozen=True)
class Settings:
    """All that decides a training run, but for its data."""

    model: ModelSettings
    loss: LossSettings
    batch: BatchSettings
    train: TrainSettings
    eval: EvalSettings
    compute: ComputeSettings
    numerics: PrecisionSettings

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        return cls(*(section.pick(values) for section in SECTIONS))

    def flat(self) -> dict[str, Any]:
        return {key: value for part in vars(self).values() for key, value in vars(part).items()}

    def to_toml(self) -> str:
        # JSON and TOML spell these scalars alike.
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.flat().items())

    def idle_notes(self, given: Mapping[str, Any]) -> list[str]:
        """A line for each setting in `given` that can have no effect."""
        idle: dict[str, str] = {}
        if self.compute.num_proc == 1:
            idle |= dict.fromkeys(("rel_part", "force_sync_interval"), "with one worker")
        rounds = -(-self.train.steps // self.compute.num_proc)
        if self.train.valid and self.train.eval_interval > rounds:
            idle["valid"] = f"in a run shorter than --eval_interval ({self.train.eval_interval})"
        if self.model.model_name == "TransE_l1":
            idle["precision"] = "on TransE_l1, which has no products"
        if not self.compute.fused:
            idle["precision"] = "with --no_fused, which is always float32"
        if not (self.train.valid or self.train.test):
            idle |= dict.fromkeys(vars(self.eval), "without --valid or --test")
        notes = [
            f"--{'no_' * (given[name] is False)}{name} has no effect {why}"
            for name, why in idle.items()
            if name in given
        ]
        rest = {name: value for name, value in given.items() if name not in idle}
        return notes + [note for part in vars(self).values() for note in part.idle_notes(rest)]


SECTIONS: tuple[Any, ...] = tuple(section.type for section in fields(Settings))
