"""What a live memory or a decoder says of queries, in the ids of the model that it serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    RELATION_COLUMN,
    SIDE_OF,
    Floats,
    Ids,
    Triples,
    blocks_of,
)
from kgtrain.core.errors import require
from kgtrain.core.files import CONFIG
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph, Renaming
from kgtrain.heads.memory.datastore import (
    QUERIES_AT_ONCE,
    KnnSettings,
    NeighbourWeights,
    QueryGroup,
)
from kgtrain.heads.memory.folder import INDEX, MemoryFolder, is_memory, locked, require_overlap
from kgtrain.inference import sidecars
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import find_model, load_model

# Of one query: the log probability of every entity, or None if it has nothing to say.
LogProbabilities = Callable[[KnnSettings], Floats | None]

_MOST_KEPT = 1 << 26  # values of one group's keys, for the next queries


def log_softmax(scores: Floats, temperature: float, known: Ids) -> Floats:
    """The `known` have no part in the sum, but get a value too."""
    logits = scores / np.float32(temperature)
    rest = logits.copy()
    rest[known] = -np.inf
    if (peak := rest.max()) == -np.inf:
        peak, rest = logits.max(), logits
    return logits - (peak + np.log(np.exp(rest - peak).sum()))


class Retriever(ABC):
    """`facts` are the triples that it was made from. `trained` adds those that shaped its keys."""

    kind: str
    identity: str
    additions: list[int]  # a checksum for each time that facts were added
    knn_grid: Sequence[KnnSettings]  # that are worth trying. The first serves if none can be tried.

    def __init__(self, path: Path, own: Graph, parts: Sequence[Triples], base: Graph) -> None:
        whose = f"the model and the {self.kind} {path}"
        self._there = Renaming(base, own, f"{whose} are not of one graph")
        self._back = Renaming(own, base, "")
        self.facts, self._entities = [*map(self._back.triples, parts)], len(base.entities)
        self.trained = [*self.facts, *map(self._back.triples, own.trained[1:])]
        require_overlap(base, self.facts[0], whose)

    @abstractmethod
    def retrieve(
        self, column: int, queries: Triples, known: Sequence[Ids]
    ) -> Iterator[LogProbabilities]:
        """Each query's `known` answers are left out of the sum of its probabilities."""


class LiveMemory(Retriever):
    kind = "memory"
    knn_grid = tuple(KnnSettings(k, each) for k in (64, 16) for each in (0.1, 0.05, 0.15, 0.3))

    def __init__(self, folder: MemoryFolder, base: Graph) -> None:
        self._store = folder.datastore()
        self.identity, self.additions = folder.identity, folder.additions
        super().__init__(folder.path, folder.graph, self._store.parts, base)
        self._kept: tuple[QueryGroup, list[Floats]] | None = None

    def retrieve(
        self, column: int, queries: Triples, known: Sequence[Ids]
    ) -> Iterator[LogProbabilities]:
        for (weights, _), own in zip(self._neighbours(column, queries), known, strict=True):
            entities = self._back.ids(column, weights.entities)
            yield partial(self._log_probabilities, weights, entities, ~np.isin(entities, own))

    def _log_probabilities(
        self, weights: NeighbourWeights, entities: Ids, is_open: np.ndarray, knn: KnnSettings
    ) -> Floats | None:
        found = weights.probabilities(knn)
        if not (total := found[is_open].sum()):
            return None
        row, is_voted = np.full(self._entities, -np.inf, np.float32), found > 0
        row[entities[is_voted]] = np.log(found[is_voted]) - np.log(total)
        return row

    def support(self, knn: KnnSettings, column: int, triples: Triples, most: int) -> list[Triples]:
        """For each, the facts of similar queries that have its answer, the weightiest first."""
        found = []
        pairs = zip(self._there.triples(triples), self._neighbours(column, triples), strict=True)
        for triple, (weights, anchors) in pairs:
            votes = weights.votes(knn) * (weights.entities[weights.choices] == triple[column])
            order = np.argsort(-votes, kind="stable")[: min(most, np.count_nonzero(votes))]
            facts = np.tile(triple, (len(order), 1))
            facts[:, 2 - column] = anchors[weights.voters[order]]
            found.append(self._back.triples(facts))
        return found

    def _neighbours(self, column: int, queries: Triples) -> Iterator[tuple[NeighbourWeights, Ids]]:
        """With their anchors. A hub has many answers, so they come one query at a time."""
        queries, side = self._there.triples(queries), SIDE_OF[column]
        count, found = max(knn.neighbours for knn in self.knn_grid), {}
        for relation in np.unique(queries[:, RELATION_COLUMN]).tolist():
            for part in blocks_of(np.flatnonzero(queries[:, 1] == relation), QUERIES_AT_ONCE):
                group, keys = self._group(column, relation)
                anchors = queries[part, ANCHOR_COLUMN[side]].astype(np.int64)
                for place, *row in zip(part, *group.search(anchors, count, keys), strict=True):
                    found[place] = group, row
        for group, (distances, places) in map(found.pop, range(len(queries))):
            yield group.weights(distances, places), group.anchors[places]

    def _group(self, column: int, relation: int) -> tuple[QueryGroup, Iterable[Floats]]:
        side, kept = SIDE_OF[column], self._kept
        if not (kept and (kept[0].side, kept[0].relation) == (side, relation)):
            group = self._store.group(side, relation)
            if len(group.anchors) * self._store.keys.tables[ENTITIES].shape[1] > _MOST_KEPT:
                return group, group.key_blocks()
            self._kept = kept = group, [*group.key_blocks()]
        return kept


class Decoder(Retriever):
    kind = "decoder"
    knn_grid = tuple(KnnSettings(0, temperature) for temperature in (1.0, 0.7, 1.4, 2.0))

    def __init__(self, path: Path, model: StoredModel, base: Graph) -> None:
        super().__init__(path, model.graph, [model.graph.split("train", "a decoder")], base)
        self.identity, self.additions = sidecars.fingerprint(model.arrays), []
        self._scorer, self._domains = model.scorer(), None
        if model.trained_with.get("typed_eval"):  # so it may not have learned to put others low
            self._domains = Domains.of(model.graph, model.graph.splits["train"], "the decoder")

    def retrieve(
        self, column: int, queries: Triples, known: Sequence[Ids]
    ) -> Iterator[LogProbabilities]:
        scores = self._scorer.scores(column, queries := self._there.triples(queries), None)
        if self._domains:
            self._domains.mask(SIDE_OF[column], queries[:, RELATION_COLUMN], scores)
        for row, own in zip(scores, known, strict=True):
            yield partial(self._log_probabilities, self._there.in_our_order(column, row), own)

    @staticmethod
    def _log_probabilities(scores: Floats, known: Ids, knn: KnnSettings) -> Floats | None:
        return log_softmax(scores, knn.temperature, known) if scores.max() > -np.inf else None


def version_of(path: Path) -> object:
    """It changes when the folder is replaced, or facts are added."""
    model = None if is_memory(path) else find_model(path)
    index = model / CONFIG if model else path / INDEX
    return index.is_file() and (path.resolve(), index.stat().st_mtime_ns, index.read_bytes())


def open_retriever(path: Path, base: Graph) -> Retriever:
    """`base` has the triples that are known to the model."""
    if is_memory(path):
        with locked(path) as folder:
            return LiveMemory(folder, base)
    require(
        bool(find_model(path)),
        f"{path} is neither a memory, with its {INDEX}, nor the finished run of a decoder",
    )
    model = load_model(path)
    require(
        any(head.targets for head in model.settings.heads),
        f"{path} is a model, not a memory: make one with `kgtrain memory build`",
    )
    model.verify()
    return Decoder(path, model, base)
