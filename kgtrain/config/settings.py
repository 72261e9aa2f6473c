"""A run's settings together: what they must agree on, and what follows from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from kgtrain.config.custom import CUSTOM
from kgtrain.config.options import (
    BRIEF_SNAPSHOT,
    MEMORY,
    RETRIEVAL,
    BatchSettings,
    CheckpointSettings,
    ComputeSettings,
    DecoderSettings,
    DiagnosticSettings,
    EvalSettings,
    JointSettings,
    LossSettings,
    ModelSettings,
    PrecisionSettings,
    ShardSettings,
    TextSettings,
    TrainSettings,
    ValidationSettings,
    VarianceSettings,
)
from kgtrain.core.errors import require
from kgtrain.core.score_models import PRODUCTS, VECTOR_PRODUCTS


@dataclass(frozen=True)
class Settings:
    """All that decides a training run, but for its data."""

    model: ModelSettings
    loss: LossSettings
    batch: BatchSettings
    train: TrainSettings
    text: TextSettings
    joint: JointSettings
    decoder: DecoderSettings
    variance: VarianceSettings
    watching: DiagnosticSettings
    validation: ValidationSettings
    saving: CheckpointSettings
    eval: EvalSettings
    compute: ComputeSettings
    numerics: PrecisionSettings
    shards: ShardSettings

    def __post_init__(self) -> None:
        # Without a link head, its flags get a note, and need not suit each other.
        name, loss = self.model.model_name, self.loss if self.links else LossSettings()
        require(
            loss.regularizer == "Lp" or name in PRODUCTS,
            f"--regularizer {loss.regularizer} suits {', '.join(PRODUCTS)}, not {name}",
        )
        require(
            not loss.relation_prediction or name in VECTOR_PRODUCTS,
            f"--relation_prediction suits {', '.join(VECTOR_PRODUCTS)}, not {name}",
        )
        require(
            not loss.gradient_samples or name in PRODUCTS,
            f"--gradient_samples suits {', '.join(PRODUCTS)}, not {name}",
        )
        if self.links:
            self._check_negatives()
        if self.distils:
            self._check_decoder()
        if self.variance.is_on:
            self._check_reduction()
        require(
            not (self.watching.diagnostics and self.shards.sharded),
            "--diagnostics needs whole tables, and these are sharded: drop it, and run "
            "`kgtrain diagnose` on the model",
        )
        require(
            not (self.links and self.retrieves and self.shards.sharded),
            "--objective link retrieval is for one host's tables: drop --sharded or torchrun, or "
            "train the heads apart",
        )
        require(
            self.links or not self.batch.typed_negatives,
            "--typed_negatives is for the link head: drop it, and rank by type with --typed_eval",
        )
        require(
            name != CUSTOM or not (self.compute.gpus or self.shards.sharded),
            "a score function of your own runs on one host's CPUs: drop --gpu and --sharded",
        )

    def _check_negatives(self) -> None:
        batch = self.batch
        require(
            batch.neg_sample_size != 0 or (batch.neg_deg_sample and batch.chunk > 1),
            "--neg_sample_size 0 leaves no negatives: add --neg_deg_sample, in chunks of 2 or more",
        )
        require(
            batch.neg_sample_size >= 0 or self.loss.softmax,
            "--neg_sample_size -1 needs --loss_genre Softmax",
        )

    def _check_decoder(self) -> None:
        require(self.loss.softmax, "a decoder learns distributions: it needs --loss_genre Softmax")
        require(
            not self.validation.refit,
            "the memory has no targets for the validation triples: drop --refit",
        )

    def _check_reduction(self) -> None:
        require(self.links, "--variance_reduction is for tables: the retrieval head has none")
        require(
            not (self.compute.gpus or self.shards.sharded),
            "--variance_reduction runs on one host's CPUs: drop it, or --gpu and --sharded",
        )
        require(
            self.variance.is_brief or not self.train.time_limit,
            f"--time_limit cannot pace snapshots of over {BRIEF_SNAPSHOT} batches or steps: drop "
            "it, or lower --megabatch_size and --recalibration_interval",
        )

    @property
    def links(self) -> bool:
        return self.model.has_tables

    @property
    def is_fused(self) -> bool:
        return self.compute.for_score(self.model.score).fused

    @property
    def distils(self) -> bool:
        return MEMORY in self.model.objective

    @property
    def retrieves(self) -> bool:
        return RETRIEVAL in self.model.objective

    @property
    def retrieval(self) -> JointSettings:
        """That head's part in the run, whether it is alone or not."""
        if self.links:
            return self.joint
        return JointSettings(
            retrieval_batch_size=self.batch.batch_size,
            retrieval_neg_sample_size=self.batch.neg_sample_size,
            retrieval_lr=self.train.lr,
        )

    @property
    def triples(self) -> int:
        """In a step."""
        return self.batch.triples if self.links else self.batch.batch_size

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        return cls(*(section.pick(values) for section in SECTIONS))

    def changed(self, **values: Any) -> Self:
        return self.pick(self.flat() | values)

    def in_steps(self, triples: int) -> Self:
        """With any epochs, of so many training triples, counted out as steps."""
        steps = math.ceil(self._passes * triples * self.train.epochs / self.triples)
        return self.changed(steps=steps, epochs=0.0) if self.train.epochs else self

    @property
    def _passes(self) -> int:
        """In an epoch. A step of the retrieval head asks for both ends."""
        return 2 if self.links else 1

    def epoch_steps(self, triples: int) -> float:
        return self._passes * triples / self.triples

    def negatives(self, entities: int) -> int:
        """How many a chunk draws. A softmax takes no entity twice."""
        count = self.batch.neg_sample_size
        return entities if self.loss.softmax and not 0 <= count < entities else count

    @property
    def halves_rows(self) -> bool:
        """Whether ranks send each other bfloat16."""
        return self.numerics.precision != "float32" and self.is_fused and not self.compute.gpus

    @property
    def rounds(self) -> int:
        """The steps of the busiest worker."""
        return -(-self.train.steps // self.compute.num_proc)

    def flat(self) -> dict[str, Any]:
        return {key: value for part in vars(self).values() for key, value in vars(part).items()}


SECTIONS: tuple[Any, ...] = tuple(section.type for section in fields(Settings))
