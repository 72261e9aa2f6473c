"""Texts through an encoder, in chunks of about one length."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.arrays import Ids
from kgtrain.text.corpus import NO_TOKEN, Tokens
from kgtrain.text.encoder import Encoder

# A GPU needs many to be busy. On a CPU, more would leave the cache and add padding.
_TOKENS_AT_ONCE = {"cpu": 768, "cuda": 1 << 14}


def halved(place: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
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
def encoded(
    encoder: Encoder, tokens: Tokens, bfloat16: bool, beat: Callable[[], None] = lambda: None
) -> Tensor:
    """The features of one text or more, with no dropout."""
    model, was_training = encoder.model, encoder.model.training
    chunks, parts = [*by_length(tokens, 0, model.device)], []
    model.eval()
    with halved(model.device, bfloat16):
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

    def __init__(
        self, encoder: Encoder, size: int, bfloat16: bool, beat: Callable[[], None]
    ) -> None:
        self.encoder, self._size, self._bfloat16, self._beat = encoder, size, bfloat16, beat
        self._place, self._chunks = encoder.model.device, list[_Chunk]()

    def features(self, tokens: Tokens, random: np.random.Generator) -> Tensor:
        """Of one text or more."""
        chunks, first = [*by_length(tokens, self._size, self._place)], len(self._chunks)
        with torch.set_grad_enabled(not self._size), halved(self._place, self._bfloat16):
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
            with halved(self._place, self._bfloat16):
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
