"""The retrieval head's settings, its cost, and its recipe: frozen on a CPU, tuned on a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgtrain.config import cost
from kgtrain.config.cost import LEAST_VALID, RunFacts
from kgtrain.config.options import ComputeSettings, JointSettings, ValidationSettings
from kgtrain.config.sections import Section, option
from kgtrain.config.settings import Settings
from kgtrain.core.launcher import ranks_on_host
from kgtrain.heads.base import Inputs, Values


class _Size(NamedTuple):
    batch: int  # triples of all workers together
    negatives: int
    epochs: float  # the most
    steps: int  # likewise, on two cores or one GPU
    validations: int


_USUAL = JointSettings()
_FROZEN = _Size(_USUAL.retrieval_batch_size, _USUAL.retrieval_neg_sample_size, 6, 800, 4)
# A validation encodes every text again, which takes a CPU as long as dozens of steps.
_TUNED = _Size(128, 0, 3, 1000, 1)
_TUNED_ON_GPUS = _Size(1024, 256, 10, 20_000, 4)
_LEAST_STEPS, _WARMUP_STEPS, _WARMUP_EPOCHS = 100, 600, 3
_WARMUP_STEPS_A_SECOND = 1  # of a time limit, which leaves them about a tenth of it
_VALID_SIZE, _VALID_CANDIDATES, _LINES = 2000, 2**17, 12
_UNIT_BYTES, _ATTENTION_BYTES = 64, 0.25  # held for a token, by a float of an encoder layer's width
_TEXT_STEP_SECONDS = 1e-2  # autograd's share, and Adam's
_TEXT_LAYER_FLOPS = 3000  # for one float of a text's features, through one layer and back
ENCODERS = "encoder", "query_encoder"  # folders. Without the second, the first does both jobs.
_CHUNKS = {False: 64, True: 256}  # by whether it is on a GPU


@dataclass(frozen=True, kw_only=True)
class TextSettings(Section):
    """The retrieval head"""

    encoder: str = option(
        "sentence-transformers/all-MiniLM-L6-v2", "a Hugging Face encoder, by name or folder"
    )
    max_tokens: int = option(64, "tokens to read from each text", least=4, most=8192)
    hard_negatives: int = option(0, "hard negatives to mine for each step", least=0, most=2**16)
    head_dropout: float = option(0.15, "dropout in the head's own layers", least=0, most=0.9)
    fine_tune: bool = option(False, "train the encoder too")
    warmup_steps: int = option(0, "steps that the head first takes on the frozen encoder", least=0)
    encoder_lr: float = option(2e-4, "the encoder's learning rate", least=0)
    encoder_dropout: bool = option(False, "train the encoder with its dropout")
    separate_encoders: bool = option(False, "train one copy for queries, and one for entities")
    encode_chunk_size: int = option(0, "texts to encode at a time; 0 for all", least=0)

    @property
    def tuned(self) -> int:
        """The number of encoders that are."""
        return self.fine_tune * (1 + self.separate_encoders)

    def _unused(self) -> Iterator[tuple[str, bool, str]]:
        names = [*vars(self)]
        for name in names[names.index("fine_tune") + 1 :]:
            yield name, not self.fine_tune, "without --fine_tune"


class TextFacts(NamedTuple):
    tokens: float = 32  # of a mean text
    width: int = 384
    weights: int = 0  # of an encoder, that fine-tuning changes


def _facts(inputs: Inputs) -> TextFacts:
    if not inputs:  # the texts are yet to be read
        return TextFacts()
    from kgtrain.heads.text.encoder import Corpus

    return Corpus(inputs).facts


def own_part(settings: Settings) -> JointSettings:
    """This head's in the run, whether it is alone or not."""
    if len(settings.heads) > 1:
        return settings.joint
    return JointSettings(
        retrieval_batch_size=settings.batch.batch_size,
        retrieval_neg_sample_size=settings.batch.neg_sample_size,
        retrieval_lr=settings.train.lr,
    )


def _step_sizes(settings: Settings, entities: int, mined: int = 0) -> tuple[int, int]:
    """The queries of a worker's step, and the most texts that it meets."""
    own = own_part(settings)
    queries, negatives = 2 * own.retrieval_batch_size, own.retrieval_neg_sample_size
    return queries, entities if negatives < 0 else min(entities, queries + negatives + mined)


def step_seconds(settings: Settings, facts: RunFacts) -> float:
    """For a step on a frozen encoder."""
    queries, texts = _step_sizes(settings, facts.entities)
    flops = _TEXT_LAYER_FLOPS * (2 * texts + 3 * queries) + 6 * queries * texts
    return _TEXT_STEP_SECONDS + flops * _facts(facts.inputs).width / facts.flops


def step_bytes(settings: Settings, entities: int, inputs: Inputs) -> int:
    """Of the host, for a worker's step."""
    on_host = 0 if settings.compute.gpus else _tensor_bytes(settings, entities, inputs)
    return cost.PROCESS_BYTES + on_host


def _tensor_bytes(settings: Settings, entities: int, inputs: Inputs) -> int:
    text, facts = settings.of(TextSettings), _facts(inputs)
    queries, texts = _step_sizes(settings, entities, text.hard_negatives)
    logits = 16 * queries * min(entities, texts * settings.compute.num_proc)
    held = min(text.encode_chunk_size or texts, texts) * text.tuned
    # A layer has 12 weights for each float of its width squared. Attention grows with the text.
    units = facts.weights / (12 * facts.width)
    token = units * (_UNIT_BYTES + _ATTENTION_BYTES * facts.tokens)
    copies = 16 * facts.weights * text.tuned  # with their gradients and two moments
    return int(logits + copies + held * facts.tokens * token)


def _sized(given: Values, facts: RunFacts) -> tuple[_Size, dict[str, Any]]:
    gpus = ComputeSettings.pick(given).gpus
    if not given.get("fine_tune", bool(gpus)):
        return _FROZEN, {"fine_tune": False}
    warmup = min(_WARMUP_STEPS, math.ceil(_WARMUP_EPOCHS * facts.train / _FROZEN.batch))
    if limit := given.get("time_limit"):
        warmup = min(warmup, int(limit * _WARMUP_STEPS_A_SECOND))
    size = _TUNED_ON_GPUS if gpus else _TUNED
    return size, {"fine_tune": True, "warmup_steps": warmup, "hard_negatives": size.batch // 8}


def _rounds(size: _Size, batch: int, given: Values, facts: RunFacts) -> int:
    """For `batch` triples in a round."""
    most = size.steps * size.batch / batch
    if given.get("time_limit"):  # which will cut the run short, if it must
        most = math.inf
    return math.ceil(max(min(size.epochs * facts.train / batch, most), _LEAST_STEPS))


def _chunked(settings: Settings, given: Values, facts: RunFacts) -> Settings:
    """Chunks take a third more time, so they are only for a run whose memory is short."""
    compute, sizes = settings.compute, (facts.entities, facts.relations, facts.train)
    if on_gpu := bool(compute.gpus):
        has_tables = settings.has_tables_on_gpus
        needed = cost.device_bytes(settings, *sizes) if has_tables else cost.DEVICE_BYTES
        needed += 8 * facts.entities * _facts(facts.inputs).width  # as anchors and as candidates
        needed += 2 * _tensor_bytes(settings, facts.entities, facts.inputs)  # texts vary in length
        sharing = 1 if settings.shards.sharded else compute.num_proc / len({*compute.gpus})
        is_short = sharing * needed > facts.gpu_memory
    else:
        needed = compute.num_proc * step_bytes(settings, facts.entities, facts.inputs)
        is_short = 3 * needed > facts.memory
    if settings.of(TextSettings).fine_tune and is_short:
        return settings.changed(encode_chunk_size=given.get("encode_chunk_size", _CHUNKS[on_gpu]))
    return settings


def alone(given: Values, facts: RunFacts) -> Settings:
    size, values = _sized(given, facts)
    compute = ComputeSettings.pick(given)
    workers = compute.num_proc
    batch = given.get("batch_size", min(size.batch, facts.train // 4 + 1) // workers or 1)
    is_asked = any(given.get(name) for name in vars(ValidationSettings()))
    values |= {
        "batch_size": batch,
        "neg_sample_size": size.negatives // workers,
        "lr": _USUAL.retrieval_lr,
        "lr_decay": 1.0,
        "steps": workers * _rounds(size, workers * batch, given, facts),
        "num_thread": 1 if compute.gpus else max(1, facts.cores // (ranks_on_host() or workers)),
        "test": facts.has_test,
        "valid": facts.valid >= (1 if is_asked else LEAST_VALID),
    }
    settings = Settings.pick(values | dict(given)).in_steps(facts.train)
    later: dict[str, Any] = {"log_interval": max(1, settings.rounds // _LINES)}
    if settings.validation.valid:
        later |= {
            "eval_interval": max(1, math.ceil(settings.rounds / size.validations)),
            "valid_size": _VALID_SIZE * (facts.valid > _VALID_SIZE),
            "neg_sample_size_valid": _VALID_CANDIDATES * (facts.entities > _VALID_CANDIDATES),
            "keep_best": facts.valid >= LEAST_VALID,
        }
    settings = settings.changed(**{key: value for key, value in later.items() if key not in given})
    return _chunked(settings, given, facts)


def beside(link: Settings, given: Values, facts: RunFacts) -> Settings:
    """The link head keeps its own recipe, and the other's steps are spread over that run."""
    (size, values), workers = _sized(given, facts), link.compute.num_proc
    batch = given.get("retrieval_batch_size", min(size.batch, facts.train // 4 + 1) // workers or 1)
    rounds = _rounds(size, workers * batch, {}, facts)
    values |= {
        "retrieval_batch_size": batch,
        "retrieval_neg_sample_size": size.negatives // workers,
        "retrieval_interval": max(1, round(link.rounds / rounds)),
    }
    if link.validation.valid:  # each fits the mix, too
        values["eval_interval"] = max(1, math.ceil(link.rounds / size.validations))
    values = {key: value for key, value in values.items() if key not in given}
    return _chunked(link.changed(objective=given["objective"], **values), given, facts)


# The settings whose default depends on this recipe, beside those of the link head's.
CHOSEN = frozenset(
    {"fine_tune", "warmup_steps", "encode_chunk_size", "retrieval_interval"}
    | {"retrieval_batch_size", "retrieval_neg_sample_size", "hard_negatives"}
)
