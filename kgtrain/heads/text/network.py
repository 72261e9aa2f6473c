"""The retrieval head's scores, on PyTorch's tensors or NumPy's arrays.

*Features* are an encoder's mean token states, scaled to a root mean square of 1. A small network
makes an entity's vector of them, and another a query's. A relation modulates that one by a scale
and a bias for each unit (FiLM).
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import numpy as np

from kgtrain.config.options import ComputeSettings
from kgtrain.core.arrays import ANSWER_COLUMN, Floats, Ids, Side, Triples, blocks_of, matches
from kgtrain.core.score_models.parts import Array
from kgtrain.core.scorer import Prepared, Scorer, queries_of
from kgtrain.core.seeds import Stream, generator
from kgtrain.heads.base import Arrays
from kgtrain.kernels.scan import Scan, exactly

Dropout = Callable[[Array], Array]

HIDDEN = 512

VECTORS = "text_entities"  # as candidates, of length 1
ANCHORS = "text_anchors"  # the entities' features, as queries take them
PREDICATES = "text_phrases"  # the relations' features
FILM = "text_relations"  # the second half of its rows asks for heads
LAYERS = "text_layers"
SCALE = "text_scale"  # the logarithm of 1 / temperature
ENCODED, LEARNED = (VECTORS, ANCHORS, PREDICATES), (LAYERS, FILM, SCALE)

_FIRST_SCALE = 20.0
_TRIPLES_AT_ONCE = 1024


def shapes(entities: int, relations: int, width: int) -> dict[str, tuple[int, ...]]:
    return {
        VECTORS: (entities, width),
        ANCHORS: (entities, width),
        PREDICATES: (relations, width),
        FILM: (2 * relations, 2 * width + 2 * HIDDEN + 1),
        LAYERS: (5 * width + 1, HIDDEN),
        SCALE: (1, 1),
    }


def randomise(tables: Arrays, seed: int) -> None:
    """Of zeros. The output layers stay so, and an untrained head gives the encoder's cosine."""
    width, random = tables[VECTORS].shape[1], generator(seed, Stream.RETRIEVAL)
    inputs, biases = tables[LAYERS][: 3 * width], _modulation(tables[FILM], width)[3]
    inputs[...] = random.uniform(-1, 1, inputs.shape) / width**0.5
    _layer(tables[LAYERS], 2)[...] *= 0.3
    biases[...] = random.normal(0, 0.3, biases.shape)
    tables[SCALE][...] = np.log(_FIRST_SCALE)


def take_weights(tables: Arrays, old: Arrays) -> None:
    """Those of a model whose relations come first. The rest is then found from the texts."""
    tables[PREDICATES][: len(old[PREDICATES])] = old[PREDICATES]  # as its encoder first gave them
    tables[LAYERS][...], tables[SCALE][...] = old[LAYERS], old[SCALE]
    for film, known in zip(np.split(tables[FILM], 2), np.split(old[FILM], 2), strict=True):
        film[: len(known)] = known


def _layer(layers: Array, number: int) -> Array:
    """Inputs of entities, anchors and relations; outputs of entities and queries; biases."""
    width = len(layers) // 5
    return layers[number * width : (number + 1) * width]


def _modulation(rows: Array, width: int) -> list[Array]:
    """The gates and biases of the features, those of the hidden units, and the loop's bias."""
    sizes = [width, width, HIDDEN, HIDDEN, 1]
    if isinstance(rows, np.ndarray):
        return np.split(rows, np.cumsum(sizes[:-1]), 1)
    return rows.split(sizes, 1)


def unit(rows: Array) -> Array:
    return rows * (rows * rows).sum(-1)[:, None].clip(min=1e-24) ** -0.5


def _whole(values: Array) -> Array:
    return values


def _gelu(values: Array) -> Array:
    """In its form by tanh."""
    if isinstance(values, np.ndarray):
        inner = (2 / np.pi) ** 0.5 * (values + 0.044715 * values * values**2)
        return values / 2 * (1 + np.tanh(inner))
    return import_module("torch").nn.functional.gelu(values, approximate="tanh")


def entity_vectors(features: Array, layers: Array, dropped: Dropout = _whole) -> Array:
    hidden = _gelu(features @ _layer(layers, 0) + _layer(layers, 5))
    return unit(features + dropped(hidden) @ _layer(layers, 3).T)


def query_vectors(
    anchors: Array, relations: Array, film: Array, weights: Arrays, dropped: Dropout = _whole
) -> tuple[Array, Array]:
    """A score is the first times an entity's vector, plus the second if that is the anchor itself.

    No text is nearer to a query than its anchor's, so a product alone could not put that low.
    The features of `relations` are negated to ask for heads.
    """
    layers, factor = weights[LAYERS], np.e ** weights[SCALE]
    gate, bias, hidden_gate, hidden_bias, loop = _modulation(film, anchors.shape[1])
    hidden = (anchors @ _layer(layers, 1)) * (1 + hidden_gate) + relations @ _layer(layers, 2)
    output = dropped(_gelu(hidden + hidden_bias)) @ _layer(layers, 4).T
    return unit(anchors * (1 + gate) + bias + output) * factor, (loop * factor)[:, 0]


class TextScorer(Scorer):
    def __init__(self, tables: Arrays, compute: ComputeSettings | None) -> None:
        super().__init__(len(tables[VECTORS]), len(tables[PREDICATES]))
        self._tables, self._compute = tables, compute
        self._scan, self.search = Scan(tables[VECTORS], "dot"), (tables[VECTORS], "dot")
        self.dimension = tables[VECTORS].shape[1]
        self.has_threads = not compute or not compute.fused or bool(compute.gpus)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        vectors, loops = self._queries(side, anchors, relations, np.float32)
        multiply, order = self._product(vectors), np.argsort(anchors)

        def scores(candidates: Ids | None) -> Floats:
            if candidates is None:
                found, rows, columns = self._scan.scores(vectors, None), order, anchors[order]
            else:
                columns, places = matches(anchors[order], candidates)
                found, rows = multiply(candidates), order[places]
            found[rows, columns] += loops[rows]  # where a candidate is the query's anchor
            return found

        return Prepared(scores)

    def _queries(
        self, side: Side, anchors: Ids, relations: Ids, dtype: type
    ) -> tuple[Array, Array]:
        tables, is_turned = self._tables, side == "head"
        features = tables[PREDICATES][relations].astype(dtype) * (-1 if is_turned else 1)
        film = tables[FILM][relations + self.relations * is_turned].astype(dtype, copy=False)
        weights = {name: tables[name].astype(dtype, copy=False) for name in (LAYERS, SCALE)}
        return query_vectors(tables[ANCHORS][anchors].astype(dtype), features, film, weights)

    def _product(self, vectors: Floats) -> Callable[[Ids], Floats]:
        """With some entities'. For ranking, the order of a sum must not be able to break a tie."""
        compute, rows = self._compute, self._scan.rows
        if compute is None:
            return partial(self._scan.scores, vectors)
        if compute.gpus:
            from kgtrain.kernels.cuda.devices import device_of

            send = device_of(compute).send
            sent = send(vectors).double()
            return lambda ids: (sent @ send(rows[ids]).double().T).float().cpu().numpy()
        if not compute.fused:
            return lambda ids: (vectors.astype(float) @ rows[ids].T.astype(float)).astype("f")
        from kgtrain.kernels.cpu.products import Products

        products = Products()

        def fused(ids: Ids) -> Floats:
            products.a_bt(vectors, rows[ids], out := np.empty((len(vectors), len(ids)), np.float32))
            return out

        return fused

    def vectors(self, side: Side, anchors: Ids, relations: Ids) -> Floats:
        return self._queries(side, anchors, relations, np.float32)[0]

    def answer_scores(self, side: Side, triples: Triples) -> np.ndarray:
        parts = [np.empty(0)]
        for own in blocks_of(triples, _TRIPLES_AT_ONCE):
            vectors, loops = self._queries(side, *queries_of(own, side), float)
            answers = self._scan.rows[own[:, ANSWER_COLUMN[side]]]
            parts.append(exactly("dot", vectors, answers) + loops * (own[:, 0] == own[:, 2]))
        return np.concatenate(parts)
