"""A Hugging Face encoder, and a graph's texts as its tokens.

Only built-in architectures and safetensors load.
"""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from kgtrain.config.reading import TEXTS
from kgtrain.core.arrays import Floats, Ids, SharedArray, blocks_of
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.system import environment
from kgtrain.data.descriptions import or_else, texts_of
from kgtrain.data.folders import named_files
from kgtrain.data.graph import Graph, places_of
from kgtrain.heads.base import Sources
from kgtrain.heads.text.network import ANCHORS, LAYERS, VECTORS, entity_vectors, unit
from kgtrain.heads.text.recipe import ENCODERS, TextFacts, TextSettings

# By these, a config could have transformers fetch a kernel, import a module or read a pickle.
_UNSAFE_KEYS = re.compile("implementation|transformers_weights|auto_map|quantization_config")
_CHARACTERS_A_TOKEN = 32  # far more than any takes, so that a long text is not read to its end
_TEXTS_AT_ONCE = 1 << 12
_LOADING = threading.Lock()  # transformers patches PyTorch while it loads a model
# A GPU needs many to be busy. On a CPU, more would leave the cache and add padding.
_TOKENS_AT_ONCE = {"cpu": 768, "cuda": 1 << 14}


# Each length of text has kernels of its own. oneDNN and PyTorch would each keep 1,024, in hundreds
# of megabytes. They read these at their first use.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "64")
Tokens = NDArray[np.int32]  # (texts, the most tokens), padded at the end
Files = Mapping[str, np.ndarray]  # the bytes of an encoder's folder, by name

Beat = Callable[[], object]  # a heartbeat
NO_TOKEN, _TEXTS_MEASURED = -1, 10_000
TUNED = "text_tuned"  # the table in which a run holds its encoders' weights
_SIZES, _ENTITIES, _RELATIONS = "sizes", "entity_tokens", "relation_tokens"


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise KgtrainError(
            "text needs the transformers library: pip install transformers, which is kgtrain's "
            "text extra"
        ) from None
    return transformers


@contextmanager
def _quietly() -> Iterator[Any]:
    logging = (transformers := library()).utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        # It would otherwise ask a service to convert a model that has only pickles.
        with environment(DISABLE_SAFETENSORS_CONVERSION="1"):
            yield transformers
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


class Encoder:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self._tokenizer = model.eval().requires_grad_(False), tokenizer

    @classmethod
    def named(cls, name: str, is_own: bool = False, for_gpu: bool = False) -> Self:
        """From a folder, the hub's cache, or the hub. `is_own` if a model or a run holds it."""
        with _quietly() as transformers:
            try:
                return cls._loaded(transformers, name, for_gpu)
            except Exception as error:  # of the hub, of HTTP, of safetensors or of tokenizers
                cause = (str(error).strip() or repr(error)).splitlines()[0]
                require(not is_own, f"the model's encoder is damaged: {cause.replace(name, 'it')}")
                raise KgtrainError(
                    f"cannot load the encoder {name}: {cause.rstrip('.')}. Give --encoder the name "
                    "of a Hugging Face model that can be reached, or a folder with its "
                    "config.json, model.safetensors and tokenizer"
                ) from error

    @classmethod
    def _loaded(cls, transformers: Any, name: str, for_gpu: bool) -> Self:
        require(os.path.isdir(name) or not name.startswith((".", "/")), "there is no such folder")
        values = transformers.PreTrainedConfig.get_config_dict(name)[0]
        require(bool(values), "it has no config.json")
        require(
            values.get("model_type") in transformers.CONFIG_MAPPING,
            "transformers lacks its architecture, and a model's own code is never run",
        )
        safe = {key: value for key, value in values.items() if not _UNSAFE_KEYS.search(key)}
        config = transformers.AutoConfig.for_model(**safe)
        is_listed = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if is_listed else transformers.AutoModel
        safely = {"config": config, "trust_remote_code": False}
        with torch.random.fork_rng(()):  # a pooler that the files lack is drawn anew
            torch.default_generator.manual_seed(0)
            model, found = kind.from_pretrained(
                name,
                use_safetensors=True,
                dtype=torch.float32,
                # None is the fused kind, if the model has it. On a CPU its backward pass is slow.
                attn_implementation=None if for_gpu else "eager",
                output_loading_info=True,
                **safely,
            )
        missing = sorted(key for key in found["missing_keys"] if "pooler" not in key)
        require(not missing, f"its files lack weights such as {missing[:1]}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safely)
        require(len(tokenizer) > len(tokenizer.all_special_ids), "it has no tokenizer")
        return cls(model, tokenizer)

    @classmethod
    def of(cls, files: Files, for_gpu: bool = False) -> Self:
        with tempfile.TemporaryDirectory(prefix="kgtrain-") as folder:
            for name, content in files.items():
                content.tofile(Path(folder, name))
            return cls.named(folder, is_own=True, for_gpu=for_gpu)

    def files(self) -> dict[str, np.ndarray]:
        with tempfile.TemporaryDirectory(prefix="kgtrain-") as folder, _quietly():
            self.model.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
            return {path.name: np.fromfile(path, np.uint8) for path in paths}

    @property
    def most_tokens(self) -> int:
        """Some models begin to count positions at 2."""
        positions = getattr(self.model.config, "max_position_embeddings", None) or np.inf
        return int(min(self._tokenizer.model_max_length, positions - 2))

    def tunable(self) -> list[Tensor]:
        """Not the words' embeddings: most are in no batch, and a new text has other words."""
        require(
            not any(isinstance(each, _BatchNorm) for each in self.model.modules()),
            "the encoder has batch normalisation, which chunks would change: drop --fine_tune",
        )
        words = self.model.get_input_embeddings().weight
        return [weight for weight in self.model.parameters() if weight is not words]

    def with_weights(self, flat: np.ndarray) -> Self:
        """`flat` begins with the tunable ones."""
        weights = self.tunable()
        values = torch.tensor(flat.ravel()[: sum(weight.numel() for weight in weights)])
        torch.nn.utils.vector_to_parameters(values, weights)
        return self

    def tokens(self, texts: pa.Array, most: int) -> Tokens:
        tokens = np.full((len(texts), most), NO_TOKEN, np.int32)
        tokens[:, 0] = self._tokenizer.unk_token_id or 0  # for a text that gives none
        for number, block in enumerate(blocks_of(texts, _TEXTS_AT_ONCE)):
            cut = [text[: most * _CHARACTERS_A_TOKEN] for text in block.to_pylist()]
            found = self._tokenizer(cut, truncation=True, max_length=most)["input_ids"]
            for row, ids in enumerate(found, number * _TEXTS_AT_ONCE):
                tokens[row, : len(ids)] = ids[:most]
        return tokens

    def features(self, tokens: Tokens) -> Tensor:
        """Of texts of about one length, since the others are padded."""
        is_token = tokens != NO_TOKEN
        length = is_token.sum(axis=1).max()
        padded = np.where(is_token, tokens, self._tokenizer.pad_token_id or 0)
        ids, mask = (
            torch.from_numpy(each[:, :length]).to(self.model.device, torch.int64)
            for each in (padded, is_token)
        )
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        return unit((states * mask[..., None]).sum(1)) * states.shape[-1] ** 0.5


def embedded(
    folders: Sequence[Files], tables: Mapping[str, Floats], texts: pa.Array, most: int
) -> Iterator[dict[str, Floats]]:
    """Blocks of the rows that a model with these encoders and tables gives to new entities."""
    with _LOADING:
        encoders = [*map(Encoder.of, folders)]
    for block in blocks_of(texts, _TEXTS_AT_ONCE):
        tokens = encoders[0].tokens(block, most)
        features = [encoded(encoder, tokens, bfloat16=False).numpy() for encoder in encoders]
        yield {ANCHORS: features[-1], VECTORS: entity_vectors(features[0], tables[LAYERS])}


def autocast(place: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    return torch.autocast(place.type, torch.bfloat16, enabled=bfloat16)


def by_length(tokens: Tokens, texts: int, place: torch.device) -> Iterator[Ids]:
    """Positions, in chunks of so many texts or, for 0, of a good number of tokens."""
    lengths = (tokens != NO_TOKEN).sum(axis=1)
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        size = texts or max(1, _TOKENS_AT_ONCE[place.type] // lengths[order[start]])
        yield order[start : start + size]
        start += size


@torch.no_grad()
def encoded(encoder: Encoder, tokens: Tokens, bfloat16: bool, beat: Beat = bool) -> Tensor:
    """The features of one text or more, with no dropout."""
    model, was_training = encoder.model, encoder.model.training
    chunks, parts = [*by_length(tokens, 0, model.device)], []
    model.eval()
    with autocast(model.device, bfloat16):
        for chunk in chunks:
            parts.append(encoder.features(tokens[chunk]))
            beat()
    model.train(was_training)
    return torch.cat(parts)[np.argsort(np.concatenate(chunks))]


class _Chunk(NamedTuple):
    tokens: Tokens
    seed: int  # of its dropout
    kept: Tensor | None  # its features with their graph, if that is kept
    leaf: Tensor  # the same values, which gather the loss's gradient


class Tuner:
    """An encoder in training. With a `size`, only one chunk's activations are ever held.

    Features are then found without a graph. Once the loss has given them their gradients, each
    chunk is encoded again with the same dropout, and passes its gradients on.
    """

    def __init__(self, encoder: Encoder, size: int, bfloat16: bool, beat: Beat) -> None:
        self.encoder, self._size, self._bfloat16, self._beat = encoder, size, bfloat16, beat
        self._place, self._chunks = encoder.model.device, list[_Chunk]()

    def features(self, tokens: Tokens, random: np.random.Generator) -> Tensor:
        """Of one text or more."""
        chunks, first = [*by_length(tokens, self._size, self._place)], len(self._chunks)
        with torch.set_grad_enabled(not self._size), autocast(self._place, self._bfloat16):
            for positions in chunks:
                found = self._encoded(tokens[positions], seed := int(random.integers(2**63)))
                kept, leaf = None if self._size else found, found.detach().requires_grad_()
                self._chunks.append(_Chunk(tokens[positions], seed, kept, leaf))
        leaves = [chunk.leaf for chunk in self._chunks[first:]]
        order = torch.from_numpy(np.argsort(np.concatenate(chunks))).to(self._place)
        return torch.cat(leaves).index_select(0, order)

    def backward(self) -> None:
        """Add to the weights' gradients, for all features since the last call."""
        chunks, self._chunks = self._chunks, []
        if not self._size:
            kept = [chunk.kept for chunk in chunks if chunk.kept is not None]
            torch.autograd.backward(kept, [chunk.leaf.grad for chunk in chunks])
            return
        for chunk in chunks:
            with autocast(self._place, self._bfloat16):
                found = self._encoded(chunk.tokens, chunk.seed)
            found.backward(chunk.leaf.grad)

    def _encoded(self, tokens: Tokens, seed: int) -> Tensor:
        self._beat()
        with _seeded(self._place, seed):
            return self.encoder.features(tokens)


@contextmanager
def _seeded(place: torch.device, seed: int) -> Iterator[None]:
    """The caller's random state is left as it was."""
    is_cuda = place.type == "cuda"
    generator = torch.cuda.default_generators[place.index] if is_cuda else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


@dataclass(frozen=True)
class Corpus:
    """It is all arrays, so that workers share it, ranks are sent it, and a checkpoint keeps it."""

    arrays: Mapping[str, SharedArray]

    @property
    def width(self) -> int:
        return int(self.arrays[_SIZES].array[0])

    @property
    def weights(self) -> int:
        """Of one encoder, that fine-tuning changes."""
        return int(self.arrays[_SIZES].array[1])

    @property
    def facts(self) -> TextFacts:
        tokens = self.entities[:: max(1, len(self.entities) // _TEXTS_MEASURED)]
        return TextFacts(np.sum(tokens != NO_TOKEN) / len(tokens), self.width, self.weights)

    @property
    def entities(self) -> Tokens:
        return self.arrays[_ENTITIES].array

    @property
    def relations(self) -> Tokens:
        return self.arrays[_RELATIONS].array

    def trained_files(self, values: Mapping[str, Floats], tuned: int) -> list[Files]:
        """Of the encoders at the end of a run, in which so many were tuned."""
        if not tuned:
            return self.encoders[:1]
        encoder = Encoder.of(self.encoders[0])
        return [encoder.with_weights(part).files() for part in np.split(values[TUNED], tuned)]

    @property
    def encoders(self) -> list[Files]:
        """There are two only if the run starts from a model that has two."""
        found: dict[str, dict[str, np.ndarray]] = {folder: {} for folder in ENCODERS}
        for name, each in self.arrays.items():
            folder, _, file = name.partition(".")
            if file and folder in found:
                found[folder][file] = each.array
        return [files for files in found.values() if files]


def read_corpus(graph: Graph, settings: TextSettings, sources: Sources) -> dict[str, SharedArray]:

    texts = dict(zip((_ENTITIES, _RELATIONS), _texts(graph, sources), strict=True))
    earlier = [*sources.earlier.folders.values()] if sources.earlier else []
    encoder = Encoder.of(earlier[0]) if earlier else Encoder.named(settings.encoder)
    require(
        (most := settings.max_tokens) <= encoder.most_tokens,
        f"the encoder reads {encoder.most_tokens} tokens at most: lower --max_tokens",
    )
    tokens = {name: encoder.tokens(each, most) for name, each in texts.items()}
    if full := np.sum(tokens[_ENTITIES][:, -1] != NO_TOKEN):
        log.info(f"{full:,} entities' texts fill --max_tokens ({most}), and end there.")
    try:
        width = encoder.features(tokens[_ENTITIES][:1]).shape[1]
    except (ValueError, TypeError, AttributeError) as error:
        raise KgtrainError(f"{settings.encoder} is no encoder of text: {error}") from error
    weights = sum(weight.numel() for weight in encoder.tunable()) if settings.fine_tune else 0
    arrays: dict[str, np.ndarray] = {_SIZES: np.array([width, weights]), **tokens}
    for folder, files in zip(ENCODERS, [encoder.files(), *earlier[1:]], strict=False):
        arrays |= {f"{folder}.{name}": content for name, content in files.items()}
    return {name: SharedArray.copy_of(array) for name, array in arrays.items()}


def _texts(graph: Graph, sources: Sources) -> list[pa.Array]:
    """Of the entities, and of the relations."""
    is_folder = isinstance(sources.data, str | os.PathLike) and Path(sources.data).is_dir()
    given = {**(named_files(Path(sources.data), TEXTS) if is_folder else {}), **sources.given}
    if TEXTS[0] not in {*given, *graph.texts}:
        own = "names" if graph.labels is None else "labels"
        log.warning(f"there is no --{TEXTS[0]}, so the entities' {own} are their texts")
    kinds = {"entities": or_else(graph.labels, graph.entities)}
    kinds["relations"] = or_else(graph.relation_labels, graph.relations)
    for flag, kind in zip(TEXTS, kinds, strict=True):
        if flag in given:
            found = texts_of(getattr(graph, kind), given[flag], sources.encoding, kind)
            kinds[kind] = or_else(found, kinds[kind])
        elif flag in graph.texts:
            names, texts = graph.texts[flag]
            kinds[kind] = or_else(texts.take(places_of(getattr(graph, kind), names)), kinds[kind])
    return [*kinds.values()]
