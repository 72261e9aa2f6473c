"""A run's settings together: what they must agree on, and what follows from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kgtrain.config.compatibility import against_local, require_compatible
from kgtrain.config.options import (
    BatchSettings,
    CheckpointSettings,
    ComputeSettings,
    DiagnosticSettings,
    EvalSettings,
    JointSettings,
    LossSettings,
    MemorySettings,
    ModelSettings,
    PrecisionSettings,
    ShardSettings,
    TrainSettings,
    ValidationSettings,
    VarianceSettings,
)
from kgtrain.config.sections import Section
from kgtrain.core.registry import HEADS

if TYPE_CHECKING:
    from kgtrain.heads.base import Head

S = TypeVar("S", bound=Section)
_LEAST_SHARD = 10  # times a chunk's negatives. A smaller shard is a poor sample of the entities.
_HUB_STEPS = 4  # a hub is an answer at least once in so many steps


@dataclass(frozen=True)
class Settings:
    """All that decides a training run, but for its data."""

    model: ModelSettings
    loss: LossSettings
    batch: BatchSettings
    train: TrainSettings
    joint: JointSettings
    variance: VarianceSettings
    watching: DiagnosticSettings
    validation: ValidationSettings
    saving: CheckpointSettings
    eval: EvalSettings
    compute: ComputeSettings
    numerics: PrecisionSettings
    shards: ShardSettings
    memory: MemorySettings
    of_heads: tuple[Section, ...]  # of every head that is registered

    def __post_init__(self) -> None:
        for head in self.heads:
            head.check(self)
        require_compatible(self)

    def of(self, section: type[S]) -> S:
        """A head's own."""
        return next((each for each in self.of_heads if type(each) is section), None) or section()

    @property
    def heads(self) -> list["Head"]:
        return self.model.heads

    @property
    def is_fused(self) -> bool:
        return self.compute.for_score(self.model.score).fused

    @property
    def triples(self) -> int:
        """In a step."""
        return self.batch.triples if self.model.has_embeddings else self.batch.batch_size

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        general: list[Any] = [section.pick(values) for section in SECTIONS]
        general.append(tuple(section.pick(values) for section in _head_sections()))
        return cls(*general)

    def changed(self, **values: Any) -> Self:
        return self.pick({**self.flat(), "custom": self.model.custom, **values})

    def in_steps(self, triples: int) -> Self:
        """With any epochs, of so many training triples, counted out as steps."""
        steps = math.ceil(self.heads[0].passes * triples * self.train.epochs / self.triples)
        return self.changed(steps=steps, epochs=0.0) if self.train.epochs else self

    def epoch_steps(self, triples: int) -> float:
        return self.heads[0].passes * triples / self.triples

    def negatives(self, entities: int) -> int:
        """How many a chunk draws. A softmax takes no entity twice."""
        count = self.batch.neg_sample_size
        return entities if self.loss.softmax and not 0 <= count < entities else count

    def local_share(self, entities: int) -> float:
        """Of a rank's negatives, where the entities go to the ranks at random."""
        ranks, drawn = self.compute.num_proc, max(self.negatives(entities), self.batch.chunk)
        # Other losses lose accuracy once a query has met much of one shard, and little of the rest.
        is_fair = entities >= _LEAST_SHARD * (1 if self.loss.softmax else 50) * drawn * ranks
        return self.shards.local_negatives if is_fair and not against_local(self) else 0.0

    def hub_degree(self, edges: int) -> float:
        """An entity that is the answer of more edges is a hub, whose edges go to any rank."""
        return edges / (_HUB_STEPS * self.batch.triples)

    @property
    def needs_degrees(self) -> bool:
        """Whether the loss corrects for how often each entity is an in-chunk negative."""
        return self.loss.softmax and self.batch.neg_deg_sample

    @property
    def is_on_disk(self) -> bool:
        """Whether the entity table is."""
        return self.memory.buffer_rows > 0 and self.model.has_embeddings

    @property
    def has_tables_on_gpus(self) -> bool:
        compute = self.compute
        return bool(self.model.has_embeddings and compute.gpus and not compute.mix_cpu_gpu)

    @property
    def halves_rows(self) -> bool:
        """Whether ranks send each other bfloat16."""
        return self.numerics.precision != "float32" and self.is_fused and not self.compute.gpus

    @property
    def rounds(self) -> int:
        """The steps of the busiest worker."""
        return -(-self.train.steps // self.compute.num_proc)

    @property
    def sections(self) -> list[Section]:
        return _in_order([*vars(self).values()][:-1], self.of_heads)

    def flat(self) -> dict[str, Any]:
        """As files have them."""
        return {key: value for part in self.sections for key, value in part.stored().items()}


SECTIONS: tuple[Any, ...] = tuple(section.type for section in fields(Settings)[:-1])


def all_sections() -> list[type[Section]]:
    """`SECTIONS`, and the heads' own."""
    return _in_order(SECTIONS, _head_sections())


def _head_sections() -> list[type[Section]]:
    return [head.section for head in HEADS.values() if head.section]


def _in_order(general: Sequence[Any], of_heads: Sequence[Any]) -> list[Any]:
    """That of the help and of files, where the first two heads' come before those for two heads."""
    return [*general[:4], *of_heads[:2], general[4], *of_heads[2:], *general[5:]]
