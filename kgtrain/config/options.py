"""The settings that are no single head's. A default and its help stand here once, for the flag.

The defaults are DGL-KE's. A recipe lays other choices over them.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from kgtrain.config.custom import CUSTOM_MODELS, CustomScore, model_named
from kgtrain.config.sections import Numbers, Section, Strings, option
from kgtrain.config.weights import Layout
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.registry import HEADS
from kgtrain.core.score_models import MODEL_NAMES
from kgtrain.core.score_models.parts import ScoreModel

if TYPE_CHECKING:
    from kgtrain.heads.base import Head

MOST_TARGETS = 32  # that a memory keeps for a query, beside its known answers
SUPPORT_WIDTH = MOST_TARGETS + 2  # a decoder scores those, and the triple's answer and anchor
BRIEF_SNAPSHOT = 100  # steps


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Section):
    """Model"""

    objective: Strings = option(
        ("link",),
        "what to train: embeddings, a text head, both, or a decoder of --memory",
        choices=HEADS,
    )
    model_name: str = option(
        "TransE", "score function; TransE is TransE_l2", choices=MODEL_NAMES, unlisted=CUSTOM_MODELS
    )
    hidden_dim: int = option(400, "the dimension of the embeddings", least=1)
    gamma: float = option(
        12.0,
        "offset of distance scores; embeddings start within (gamma + 2) / hidden_dim",
        "-g",
        above=-2,
    )
    double_ent: bool = option(False, "double the entities' dimension", "-de")
    double_rel: bool = option(False, "double the relations' dimension", "-dr")
    inverse_relations: bool = option(
        False, "give each relation a second embedding, to predict heads"
    )
    custom: CustomScore | None = field(default=None, compare=False)  # if the score is_custom
    stored_layout: Layout = field(default=(), compare=False)  # of a module, as its file gives it

    def __getstate__(self) -> tuple[dict[str, Any], list["Head"]]:
        return vars(self), self.heads

    def __setstate__(self, state: tuple[dict[str, Any], list["Head"]]) -> None:
        """A worker knows only the built-in heads, until it is sent others."""
        vars(self).update(state[0])
        for head in state[1]:
            HEADS[head.name] = head

    @property
    def heads(self) -> list["Head"]:
        return [HEADS[name] for name in HEADS if name in self.objective]

    @property
    def title(self) -> str:
        return " and ".join(head.title(self) for head in self.heads)

    @property
    def score(self) -> ScoreModel:
        return model_named(self.model_name)

    @property
    def has_embeddings(self) -> bool:
        """Whether a head has the tables that the rest of these settings describe."""
        return any(head.has_embeddings for head in self.heads)

    @property
    def is_whole_in_checkpoints(self) -> bool:
        """The weights of two heads are not, since they are fitted only to rank or to save."""
        return len(self.heads) == 1 and self.heads[0].is_whole_in_checkpoints

    @property
    def has_weights(self) -> bool:
        """Of a module, beside the rows."""
        return bool(self.score.module or (self.custom and self.custom.layout))

    @property
    def is_inductive(self) -> bool:
        return self.heads[-1].is_inductive

    @property
    def entity_dim(self) -> int:
        return self.hidden_dim * (1 + self.double_ent) + self.score.has_bias

    @property
    def relation_dim(self) -> int:
        return self.hidden_dim * (1 + self.double_rel)

    @property
    def init_range(self) -> float:
        return (self.gamma + 2) / self.hidden_dim

    def sample_scores(self) -> list[float]:
        return self.custom.samples(self.entity_dim, self.relation_dim) if self.custom else []

    def require_function(self) -> None:
        require(
            not self.score.is_custom or self.custom is not None,
            "the model scores by a function of its user's, which no folder holds: in Python, give "
            "it as score= to kgtrain.load or kgtrain.train",
        )

    def check_function(self, stored: Sequence[float] = (), owner: object = "") -> None:
        """That any function of the user's works, and gives the `sample_scores` that were stored."""
        if self.custom:
            require(
                self.stored_layout in ((), self.custom.layout),
                f"score is not the module that {owner} was trained with: it has other tensors",
            )
            self.custom.check(self.entity_dim, self.relation_dim)
            require(
                not stored or self.custom.gives(stored, self.entity_dim, self.relation_dim),
                f"score is not the function that {owner} was trained with: it gives other scores",
            )

    def _check_together(self) -> None:
        require(bool(self.objective), f"--objective must name some of {(*HEADS,)}")
        object.__setattr__(self, "objective", tuple(sorted({*self.objective})))
        name = self.model_name
        for head in self.heads:
            head.check_model(self)
        require(len(self.objective) <= 2, "--objective takes two heads at most")
        if self.score.has_angles:
            require(self.double_ent, f"{name} needs --double_ent: its entities are complex")
            require(not self.double_rel, f"{name}'s relations are angles: drop --double_rel")
        elif self.score.is_scaled:
            require(self.double_rel, f"{name} needs --double_rel: its relations are two vectors")
            require(not self.double_ent, f"{name}'s entities are one vector: drop --double_ent")
        elif not (self.score.is_projected or self.score.is_custom or self.score.module):
            require(
                self.double_ent == self.double_rel,
                f"{name} needs rows of one width: give both --double_ent and --double_rel, "
                "or neither",
            )
        if self.entity_dim % (parts := self.score.parts):
            wanted = "even" if parts == 2 else f"a multiple of {parts}"
            raise KgtrainError(f"{name}'s rows have {parts} parts: make --hidden_dim {wanted}")
        require(
            self.inverse_relations or not self.score.is_one_way,
            f"{name} needs --inverse_relations: its queries ask only for tails",
        )


@dataclass(frozen=True, kw_only=True)
class LossSettings(Section):
    """Loss"""

    loss_genre: str = option(
        "Logsigmoid",
        "the loss; Logsigmoid, Logistic and BCE are the same",
        choices=("Logsigmoid", "Logistic", "BCE", "Hinge", "Softmax"),
    )
    pairwise: bool = option(False, "take the loss of score differences", "-pw")
    margin: float = option(1.0, "margin of the Hinge loss", "-m")
    neg_adversarial_sampling: bool = option(
        False, "weight negatives by a softmax of their scores", "-adv"
    )
    adversarial_temperature: float = option(1.0, "scale of scores in that softmax", "-a", least=0)
    gradient_samples: int = option(
        0, "negatives of a triple that get a softmax's gradient; 0 for all", least=0, most=2**20
    )
    regularizer: str = option("Lp", "the penalty on large embeddings", choices=("Lp", "N3", "DURA"))
    regularization_coef: float = option(2e-6, "the weight of the regulariser", "-rc", least=0)
    regularization_norm: int = option(
        3, "power of the Lp penalty; 0 for none", "-rn", least=0, most=16
    )
    relation_prediction: float = option(
        0.0, "weight of a second loss, for predicting a triple's relation", least=0
    )
    has_edge_importance: bool = option(False, "a fourth column weights each triple")
    normalize_weights: bool = option(False, "scale the weights to a mean of 1, and clip outliers")

    @property
    def hinge(self) -> bool:
        return self.loss_genre == "Hinge"

    @property
    def softmax(self) -> bool:
        return self.loss_genre == "Softmax"

    @property
    def penalised(self) -> bool:
        has_power = self.regularization_norm > 0 or self.regularizer != "Lp"
        return self.regularization_coef > 0 and has_power

    def _check_together(self) -> None:
        require(
            not (self.softmax and self.neg_adversarial_sampling),
            "--loss_genre Softmax weights its negatives itself: drop --neg_adversarial_sampling",
        )
        if self.pairwise:
            require(
                self.loss_genre in ("Hinge", "Logistic"),
                "--pairwise needs --loss_genre Hinge or --loss_genre Logistic",
            )
            require(
                not self.neg_adversarial_sampling,
                "--pairwise cannot weight its negatives: drop --neg_adversarial_sampling",
            )

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        yield "margin", not self.hinge, "without --loss_genre Hinge"
        yield "adversarial_temperature", not self.neg_adversarial_sampling, "without -adv"
        yield "normalize_weights", not self.has_edge_importance, "without --has_edge_importance"
        yield "gradient_samples", not self.softmax, "without --loss_genre Softmax"
        coefficient, norm = self.regularization_coef, self.regularization_norm
        if self.regularizer == "Lp":
            yield "regularization_coef", coefficient > 0 == norm, "with --regularization_norm 0"
            yield "regularization_norm", norm > 0 == coefficient, "with --regularization_coef 0"
        else:
            yield "regularization_norm", True, f"with --regularizer {self.regularizer}"
            yield "regularizer", coefficient == 0, "with --regularization_coef 0"


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Section):
    """Batches"""

    batch_size: int = option(
        1024, "triples in one worker's step, rounded up to whole chunks", least=1, most=2**24
    )
    neg_sample_size: int = option(
        256, "negatives that a chunk of triples shares; -1 for all entities", least=-1, most=2**31
    )
    chunk_size: int = option(
        0, "triples in a chunk; 0 for as many as it has negatives", least=0, most=2**24
    )
    neg_deg_sample: bool = option(False, "add the chunk's own answers to its negatives")
    typed_negatives: bool = option(False, "use only negatives of the relation's types")

    @property
    def chunk(self) -> int:
        wanted = self.chunk_size or self.neg_sample_size
        return wanted if 0 < wanted < self.batch_size else self.batch_size

    @property
    def triples(self) -> int:
        """Triples in a step."""
        return -(-self.batch_size // self.chunk) * self.chunk

    def _check_together(self) -> None:
        require(
            self.chunk_size <= self.batch_size,
            f"--chunk_size ({self.chunk_size}) cannot exceed --batch_size ({self.batch_size})",
        )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Section):
    """Training"""

    steps: int = option(80000, "steps of all workers together", least=0)
    epochs: float = option(
        0.0,
        "passes over the training triples, instead of --steps",
        least=0,
        most=1e6,
    )
    time_limit: float = option(0.0, "seconds for the whole run; 0 for no limit", least=0)
    optimizer: str = option(
        "RowAdagrad",
        "Adagrad with a state for each row, or for each value",
        choices=("RowAdagrad", "Adagrad"),
    )
    lr: float = option(0.01, "the learning rate", least=0)
    module_lr: float = option(
        0.01, "the learning rate of the weights of TuckER, ConvE or a module", least=0
    )
    dropout: float = option(0.0, "the rate of TuckER's and ConvE's dropout", least=0, most=0.99)
    lr_decay: float = option(
        0.0, "fraction of --lr that linear decay removes by the end", least=0, most=1
    )
    init_size: float = option(0.0, "range of the initial embeddings; 0 to use --gamma", least=0)
    freeze_known: bool = option(False, "with --init_from, train only the embeddings of new names")
    log_interval: int = option(1000, "a worker's steps between loss lines", "-log", least=1)
    test: bool = option(False, "rank the test split at the end")
    rel_part: bool = option(False, "give each relation to one worker, where that is balanced")
    async_update: bool = option(False, "apply a step's update while the next one computes")
    # A worker that falls behind ends the run alone, and pulls the model toward its own edges.
    force_sync_interval: int = option(1000, "a worker's steps between barriers; -1 for none")

    @property
    def row_wise(self) -> bool:
        return self.optimizer == "RowAdagrad"


@dataclass(frozen=True, kw_only=True)
class JointSettings(Section):
    """Training both heads, where the other groups' flags apply to the link head"""

    link_weight: float = option(1.0, "the weight of the link head's loss", above=0)
    retrieval_weight: float = option(1.0, "the weight of the retrieval head's loss", above=0)
    retrieval_interval: int = option(1, "link steps for each step of the retrieval head", least=1)
    retrieval_batch_size: int = option(
        512, "the retrieval head's --batch_size", least=1, most=2**24
    )
    retrieval_neg_sample_size: int = option(
        1024, "the retrieval head's --neg_sample_size", least=-1, most=2**31
    )
    retrieval_lr: float = option(0.003, "the retrieval head's --lr", least=0)


@dataclass(frozen=True, kw_only=True)
class VarianceSettings(Section):
    """Variance reduction"""

    variance_reduction: str = option(
        "none", "correct each gradient by a snapshot's", choices=("none", "scsg")
    )
    megabatch_size: int = option(
        10, "batches in a snapshot's mean; -1 for an epoch, which is SVRG", least=-1, most=2**24
    )
    recalibration_interval: int = option(
        0, "a worker's steps for each snapshot; 0 for --megabatch_size", least=0, most=2**24
    )
    vr_from_epoch: int = option(1, "the first epoch that is corrected", least=1, most=10**6)

    @property
    def is_on(self) -> bool:
        return self.variance_reduction != "none"

    @property
    def is_svrg(self) -> bool:
        return self.megabatch_size < 0

    def sizes(self, epoch: int) -> tuple[int, int]:
        """The batches and the steps of a snapshot, where an epoch has so many."""
        batches = epoch if self.is_svrg else self.megabatch_size
        return batches, self.recalibration_interval or batches

    @property
    def is_brief(self) -> bool:
        """Whether a stop can wait for the next snapshot."""
        return not self.is_svrg and max(self.sizes(0)) <= BRIEF_SNAPSHOT

    @property
    def stride(self) -> int:
        """A run pauses, and looks at the clock, only after multiples of so many rounds."""
        return self.sizes(0)[1] if self.is_on and self.is_brief else 1

    def _check_together(self) -> None:
        require(self.megabatch_size != 0, "--megabatch_size must be positive, or -1")


@dataclass(frozen=True, kw_only=True)
class DiagnosticSettings(Section):
    """Diagnostics"""

    diagnostics: bool = option(False, "measure the gradients' variance while training, and advise")
    diagnostics_interval: int = option(10, "epochs between measurements, after the first", least=1)
    diagnostics_repeats: int = option(
        4, "megabatches that a measurement averages", least=2, most=10_000
    )
    exact_gradient: bool = option(False, "take the full gradient over all triples, which is slow")
    tensorboard: bool = option(False, "log the run's measurements in its folder, for TensorBoard")

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        for name in ("diagnostics_interval", "diagnostics_repeats", "exact_gradient"):
            yield name, not self.diagnostics, "without --diagnostics"


@dataclass(frozen=True, kw_only=True)
class ValidationSettings(Section):
    """Validation"""

    valid: bool = option(False, "rank the validation split while training")
    eval_interval: int = option(10000, "a worker's steps between validations", least=1)
    valid_size: int = option(0, "the most triples that a validation ranks; 0 for all", least=0)
    neg_sample_size_valid: int = option(
        0, "entities that a validation samples; 0 to follow --neg_sample_size_eval", least=0
    )
    keep_best: bool = option(
        False, "save the best validation's model, if the last is clearly worse"
    )
    patience: int = option(
        0, "validations without a gain that end the run; 0 never to stop early", least=0
    )
    refit: bool = option(False, "then train again, on the validation triples too")

    @property
    def decides(self) -> bool:
        """Whether the scores bear on the model, or are only shown."""
        return self.valid and (self.keep_best or self.patience > 0)

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        for name in vars(self).keys() - {"valid"}:
            yield name, not self.valid, "without --valid"


@dataclass(frozen=True, kw_only=True)
class RerankSettings(Section):
    """Reranking"""

    rerank: bool = option(False, "mine rules, and fit a reranker on the validation split")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Section):
    """Checkpoints"""

    checkpoints: bool = option(True, "keep checkpoints, to resume or extend the run from")
    checkpoint_seconds: float = option(
        0.0, "seconds between checkpoints; 0 for 120, or more if they are slow to write", least=0
    )
    checkpoint_interval: int = option(
        0, "also write one every N steps of a worker; 0 for none", least=0
    )

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        for name in ("checkpoint_seconds", "checkpoint_interval"):
            yield name, not self.checkpoints, "with --no_checkpoints"


@dataclass(frozen=True, kw_only=True)
class EvalSettings(Section):
    """Evaluation"""

    eval_filter: bool = option(True, "leave known triples out of the candidates")
    eval_percent: float = option(1.0, "fraction of the split to rank", above=0, most=1)
    neg_sample_size_eval: int = option(-1, "candidates to sample; -1 for all entities")
    batch_size_eval: int = option(8, "triples that share their sampled candidates", least=1)
    neg_deg_sample_eval: bool = option(False, "add those triples' answers to the sample")
    typed_eval: bool = option(
        False,
        "rank only among entities of the relation's types [as --typed_negatives]",
        both_ways=True,
    )
    eval_relations: Strings = option((), "rank only the triples of these relations")
    eval_side: str = option("both", "the side to predict", choices=("both", "tail", "head"))
    eval_candidates: Strings = option((), "rank among the entities that this lists", is_file=True)

    def ranked(self, triples: int, most: int = 0) -> int:
        """How many are ranked of a split of so many triples, if at most `most` or, for 0, all."""
        return min(max(1, int(triples * self.eval_percent)), most or triples, triples)

    def _check_together(self) -> None:
        require(self.neg_sample_size_eval != 0, "--neg_sample_size_eval must be positive, or -1")

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        for name in ("batch_size_eval", "neg_deg_sample_eval"):
            yield name, self.neg_sample_size_eval < 0, "when all entities are ranked"


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Section):
    """Computation"""

    num_proc: int = option(1, "worker processes", least=1, most=1024)
    num_thread: int = option(1, "threads in each worker", least=1, most=1024)
    fused: bool = option(True, "use the fused kernels (plain PyTorch is the slow reference)")
    seed: int = option(0, "seed of every random choice; training draws one if not given", least=0)
    hang_timeout: float = option(
        600.0, "seconds without progress after which a worker counts as hung", least=1
    )

    gpu: Numbers = option((), "the GPUs to compute on, from 0; -1 for the CPU", least=-1, most=1023)
    mix_cpu_gpu: bool = option(False, "keep the tables in host memory, and compute on the GPUs")

    @property
    def gpus(self) -> Numbers:
        return tuple(number for number in self.gpu if number >= 0)

    def for_score(self, score: ScoreModel) -> Self:
        """On the CPU, one that makes no query takes the plain formulas."""
        return self if self.gpus or score.query else replace(self, fused=False)

    def _check_together(self) -> None:
        require(self.gpus in ((), self.gpu), "--gpu -1 is the CPU, which cannot join the GPUs")

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        yield "hang_timeout", self.num_proc == 1, "with one worker"
        yield "mix_cpu_gpu", self.mix_cpu_gpu and not self.gpus, "on the CPU"
        yield "num_thread", bool(self.gpus) and not self.mix_cpu_gpu, "on a GPU's own tables"

    def unused_in_ranking(self, given: Mapping[str, Any]) -> list[str]:
        lines = self.unused_flags(given)
        if self.gpus and self.mix_cpu_gpu and "num_thread" in given:
            lines.append("--num_thread has no effect on a GPU's ranking")
        return lines


@dataclass(frozen=True, kw_only=True)
class ShardSettings(Section):
    """Sharding"""

    sharded: bool = option(False, "give each worker a part of the tables, as torchrun does")
    local_negatives: float = option(
        0.95, "the share of a rank's negatives that are drawn from its own rows", least=0, most=1
    )
    peer_timeout: float = option(
        60.0, "seconds of silence after which a rank under a launcher counts as lost", least=2
    )


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Section):
    """Graphs larger than memory"""

    ram_limit: str = option(
        "auto",
        "the most memory that the run takes, such as 4GB; auto is all that is free",
        takes="SIZE",
    )
    buffer_rows: int = option(
        0, "keep the entity table on disk, and N rows in memory; 0 for no disk", least=0
    )

    @property
    def limit(self) -> float:
        """In bytes."""
        if self.ram_limit == "auto":
            return math.inf
        found = re.fullmatch(r"(\d+\.?\d*) ?([KMGT])(I?)B?", self.ram_limit.upper())
        if not found:
            raise KgtrainError(
                f"--ram_limit takes a size with its unit, such as 4GB, not {self.ram_limit!r}"
            )
        return float(found[1]) * (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2]))

    def _check_together(self) -> None:
        require(self.limit > 0, "--ram_limit must be above 0")


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(Section):
    """Precision"""

    precision: str = option(
        "auto",
        "of a fused step's products, and of rows between ranks; auto goes by the CPU or GPU",
        choices=("auto", "float32", "bfloat16", "int16", "int8"),
    )
