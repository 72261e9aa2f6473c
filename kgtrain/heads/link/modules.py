"""A score module at work: on the weights of a trained model, or on those that a step pulls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kgtrain.config.custom import CustomScore
from kgtrain.config.spec import ScoreSpec
from kgtrain.config.weights import BUFFERS, WEIGHTS, layout_of, packed, tensors_of, views
from kgtrain.core.arrays import Floats, Rows
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.score_models.parts import Array
from kgtrain.storage.tables import Gradients


def first_values(spec: ScoreSpec, seed: int) -> dict[str, Floats]:
    """A built-in module's follow from the seed. A user's are those that it came with."""
    tensors = tensors_of(spec.new_module(seed=seed))
    return packed(spec.layout, {name: each.detach().numpy() for name, each in tensors.items()})


def for_scoring(spec: ScoreSpec, tables: Mapping[str, Floats]) -> ScoreSpec:
    """On a copy of the weights. A user's module was trained in float32, and stays in it."""
    with torch.inference_mode(False):
        module = spec.new_module().eval()
        require(
            not spec.layout or layout_of(module) == spec.layout,
            f"the model's weights are not {spec.model.name}'s",
        )
        _attach(spec, module, {name: np.array(tables[name]) for name in spec.module_shapes})
        dtype = torch.float32 if spec.model.is_custom else torch.float64
        module = module if spec.model.is_custom else module.double()
        return _with_module(spec, module.requires_grad_(False), dtype)


def _attach(spec: ScoreSpec, module: Any, tables: Mapping[str, Floats]) -> None:
    """Its float32 tensors become views of the tables, and the others copies."""
    tensors = tensors_of(module)
    for entry, view in views(spec.layout, tables):
        tensors[entry.name].data = torch.from_numpy(view.astype(entry.dtype, copy=False))


def _with_module(spec: ScoreSpec, module: Any, dtype: torch.dtype) -> ScoreSpec:
    def query(anchors: Array, relations: Array, sign: int) -> Array:
        assert sign > 0, "inverse relations ask for heads"
        if isinstance(anchors, np.ndarray):
            return query(torch.tensor(anchors), torch.tensor(relations), sign).numpy()
        rows = (each.to(dtype).flatten(end_dim=-2) for each in (anchors, relations))
        return module.query(*rows).to(anchors.dtype).reshape(anchors.shape)

    if spec.own:
        return replace(spec, own=CustomScore(module.__call__))
    return replace(spec, model=replace(spec.model, query=query))


class TrainedModule:
    """One worker's. `spec` scores by it."""

    def __init__(self, spec: ScoreSpec, dropout: float) -> None:
        self._module = spec.new_module(dropout).train()
        self.spec = _with_module(spec, self._module, torch.float32)
        self._weights, self._gradient = np.zeros((2, *spec.module_shapes.get(WEIGHTS, (0,))), "f")
        self._buffers: dict[str, Floats] = {}
        _attach(spec, self._module, {WEIGHTS: self._weights})
        tensors = tensors_of(self._module)
        for entry, view in views(spec.layout, {WEIGHTS: self._gradient}):
            tensors[entry.name].grad = torch.from_numpy(view)

    def use_buffers(self, buffers: Floats) -> None:
        """Workers that share them update a batch normalisation's statistics without locks."""
        self._buffers = {BUFFERS: buffers}
        _attach(self.spec, self._module, self._buffers)

    def _keep_buffers(self) -> None:
        """A user's module may have put a new tensor in the place of a view."""
        tensors = tensors_of(self._module)
        for entry, view in views(self.spec.layout, self._buffers):
            if (own := tensors[entry.name]).data_ptr() != view.ctypes.data:
                require(own.shape == view.shape, f"score's {entry.name} changes its shape")
                view[...] = own.detach_().numpy()
        _attach(self.spec, self._module, self._buffers)

    @contextmanager
    def stepping(self, weights: Rows | None, dither: Floats, out: Gradients) -> Iterator[None]:
        """Adds the gradients that reach the weights in here. Dropout follows the batch."""
        if weights:
            weights.table.take(weights.ids, 0, self._weights, "clip")
            self._gradient.fill(0)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(dither.view(np.uint32).sum()))
            try:
                yield
            except (RuntimeError, ValueError) as error:
                if not self.spec.model.is_custom:
                    raise
                raise KgtrainError(f"score fails in training: {error}") from error
        if self._buffers and self.spec.model.is_custom:
            self._keep_buffers()
        if weights:
            out[WEIGHTS].add(weights, self._gradient)
