"""Some entities on a plane, by t-SNE (van der Maaten and Hinton, 2008) of their cosines."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import Floats, Ids, blocks_of
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.graph import Graph, shown_entity, shown_relation
from kgtrain.inference.model import StoredModel

_POINTS, _HUBS, _KINDS = 1000, 200, 9
_PERPLEXITY, _STEPS = 30, 500
_NAMED, _NAME_LENGTH = 18, 22
_LETTER, _LINE = 0.017, 0.05  # of a name, as shares of the map


@dataclass(frozen=True)
class EntityMap:
    points: list[tuple[float, float, str, int]]  # x and y within 0 to 1, the name, and its kind
    named: list[tuple[float, float, str]]
    kinds: list[str]  # a point whose kind is beyond these is of another
    kinds_are: str
    entities: int


def entity_map(model: StoredModel) -> EntityMap:
    """Of the entities with the most triples, and a random sample of the rest."""
    graph, random = model.graph, generator(0, Stream.REPORT)
    order = np.argsort(-graph.degrees, kind="stable")
    rest = random.choice(order[_HUBS:], min(len(order[_HUBS:]), _POINTS - _HUBS), replace=False)
    ids = np.concatenate([order[:_HUBS], rest])
    places = tsne(model.vectors[ENTITIES][ids])
    places = (places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-9)
    kinds, kinds_are = _kinds(graph, ids)
    listed = [kind for kind, _ in Counter(filter(None, kinds)).most_common(_KINDS)]
    numbers = [listed.index(kind) if kind in listed else _KINDS for kind in kinds]
    points = [
        (float(x), float(y), shown_entity(graph, entity), number)
        for (x, y), entity, number in zip(places, ids, numbers, strict=True)
    ]
    return EntityMap(points, _named(points), listed, kinds_are, len(graph.entities))


def tsne(vectors: Floats) -> Floats:
    """(n, 2). The same vectors give the same places."""
    if len(vectors) < 3:
        return np.eye(len(vectors), 2, dtype=np.float32)
    finite = np.nan_to_num(vectors, posinf=0, neginf=0).astype(float)
    perplexity = min(_PERPLEXITY, len(vectors) / 3)
    model = TSNE(perplexity=perplexity, max_iter=_STEPS, init="random", random_state=0)
    with threadpool_limits(1, "openmp"):  # threads would sum in any order
        return model.fit_transform(normalize(finite))


def _kinds(graph: Graph, ids: Ids) -> tuple[list[str], str]:
    if graph.types is not None:
        return graph.types.take(ids).to_pylist(), "type"
    places = np.full(len(graph.entities), -1)
    places[ids] = np.arange(len(ids))
    counts = np.zeros((len(ids), 2 * len(graph.relations)), np.int32)
    for block in blocks_of(graph.splits.get("train", ())):
        for end, column in enumerate((0, 2)):
            own = block[places[block[:, column]] >= 0]
            np.add.at(counts, (places[own[:, column]], 2 * own[:, 1] + end), 1)
    roles = (divmod(int(row.argmax()), 2) if row.any() else None for row in counts)
    words = "head", "tail"
    names = [f"{words[r[1]]} of {shown_relation(graph, r[0])}" if r else "" for r in roles]
    return names, "commonest role"


def _named(points: list[tuple[float, float, str, int]]) -> list[tuple[float, float, str]]:
    """The first whose names are clear of each other, and of the edge."""
    named: list[tuple[float, float, str]] = []
    for x, y, name, _ in points:
        name = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
        x = min(max(x, _LETTER * len(name) / 2), 1 - _LETTER * len(name) / 2)
        if len(named) < _NAMED and all(
            abs(y - b) > _LINE or abs(x - a) > _LETTER * (len(name) + len(other) + 2) / 2
            for a, b, other in named
        ):
            named.append((x, y, name))
    return named
