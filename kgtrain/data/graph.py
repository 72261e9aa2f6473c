"""A knowledge graph: two vocabularies, splits of triples as ids, and any weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgtrain.core.arrays import NO_TRIPLES, Floats, Ids, Side, Triples, blocks_of, joined, scrambled
from kgtrain.core.errors import KgtrainError, log
from kgtrain.data.strings import composed, is_ascii, shown

SPLITS = ("train", "valid", "test")
# What a graph may have for each of its entities or relations.
DESCRIPTIONS = {"types": "entities", "labels": "entities", "relation_labels": "relations"}
# An Arrow array of distinct strings. A name's position is its id.
Names: TypeAlias = pa.Array
Texts: TypeAlias = tuple[pa.Array, pa.Array]  # names, and a text for each
MOST_IDS = 2**31 - 1
# A weight counts for at most so many times this quantile of all.
_MOST, _QUANTILE = 10, 0.9


class Negatives(NamedTuple):
    """The false answers that each of some triples is ranked against, on one side."""

    bounds: Ids  # of each triple's, among the ids
    ids: np.ndarray


@dataclass(frozen=True)
class Graph:
    entities: Names
    relations: Names
    splits: dict[str, Triples]  # those of SPLITS that it has
    weights: Floats | None = None  # of the training triples
    parts: NDArray[np.int16] | None = None  # of the entities, from 0, if the graph has been cut
    types: pa.Array | None = None  # of the entities: a string each, which is empty if it has none
    labels: pa.Array | None = None  # likewise
    relation_labels: pa.Array | None = None
    # What earlier models were trained on, if this one started from them, and is not itself.
    ancestors: Triples | None = None
    has_unknown_ancestor: bool = False  # one that kept no record of what it was trained on
    held_out: Mapping[str, Triples] = field(default_factory=dict)  # see `to_rank`
    # What its source has beside the facts, which no model keeps: entity_text and relation_text,
    # and by split the false triples, each of which is the test split of a graph of its own.
    texts: Mapping[str, Texts] = field(default_factory=dict)
    false_triples: Mapping[str, "Graph"] = field(default_factory=dict)
    negatives: Mapping[str, Mapping[Side, Negatives]] = field(default_factory=dict)  # by split

    @property
    def counts(self) -> dict[str, int]:
        return {split: len(triples) for split, triples in self.splits.items()}

    @property
    def descriptions(self) -> list[str]:
        return [name for name in DESCRIPTIONS if getattr(self, name) is not None]

    @cached_property
    def degrees(self) -> Ids:
        """The ends of training triples at each entity."""
        return degrees_of(self.splits.get("train", NO_TRIPLES), len(self.entities))

    @cached_property
    def sizes(self) -> Ids:
        """The training triples of each relation."""
        return occurrences([self.splits.get("train", NO_TRIPLES)], (1,), len(self.relations))

    @property
    def trained(self) -> list[Triples]:
        """All that its model has learned from."""
        return [part for part in (self.splits.get("train"), self.ancestors) if part is not None]

    def to_rank(self, split: str) -> Triples:
        """The triples that a run judges by. That is the whole split, unless `held_out` has it."""
        return self.held_out.get(split, self.splits.get(split, NO_TRIPLES))

    def split(self, name: str, wanted_by: str, remedy: str = "") -> Triples:
        if not len(self.splits.get(name, ())):
            raise KgtrainError(
                f"{wanted_by} needs a {name} split, and the data has no such triples{remedy}"
            )
        return self.splits[name]

    def keys(self, triples: Triples) -> Ids:
        """A number for each triple. They wrap on the very largest graphs, and rarely collide."""
        entities, relations = len(self.entities), len(self.relations)
        return triples.astype(np.int64) @ np.array([relations * entities, entities, 1])

    def renumbered(self, name: str, target: "Graph", strict: bool, owner: str = "model") -> Triples:
        """A split in the ids of `target`. A name that it lacks is an error, or drops its triple."""
        entities = places_of(self.entities, target.entities).fill_null(-1).to_numpy()
        relations = places_of(self.relations, target.relations).fill_null(-1).to_numpy()
        old = self.splits[name]
        new = _looked_up(old, entities, relations)
        is_known = (new >= 0).all(axis=1)
        if strict and not is_known.all():
            row, column = np.argwhere(new < 0)[0]
            kind, part = ("relation", "relations") if column == 1 else ("entity", "entities")
            odd = getattr(self, part)[old[row, column]].as_py()
            raise KgtrainError(
                f"the {owner} has no {kind} {odd!r}; "
                f"{np.sum(~is_known):,} of the {len(old):,} triples have such names"
            )
        return new[is_known]

    def in_ids_of(self, other: "Graph") -> Triples:
        """The triples of all splits, but for those with a name that `other` lacks."""
        return joined(self.renumbered(split, other, strict=False) for split in self.splits)

    def after(self, earlier: "Graph") -> "Graph":
        """The same triples, with every name of `earlier` at its id there, and new names behind."""
        if self.entities.equals(earlier.entities) and self.relations.equals(earlier.relations):
            return self.described_by(earlier)
        entities, entity_ids = _joined(earlier.entities, self.entities)
        relations, relation_ids = _joined(earlier.relations, self.relations)
        splits = {k: _looked_up(part, entity_ids, relation_ids) for k, part in self.splits.items()}
        parts = None
        if self.parts is not None:  # a name that only `earlier` has may go anywhere
            parts = np.resize(np.arange(self.parts.max() + 1, dtype=np.int16), len(entities))
            parts[entity_ids] = self.parts
        grown = Graph(entities, relations, splits, self.weights, parts, texts=self.texts)
        return grown.described_by(self).described_by(earlier)

    def described_by(self, other: "Graph") -> "Graph":
        """With the types and labels of `other`, for the names that have none."""
        found = {}
        for name in other.descriptions:
            both = (getattr(each, DESCRIPTIONS[name]) for each in (self, other))
            theirs = getattr(other, name).take(places_of(*both))
            if (ours := getattr(self, name)) is not None:
                theirs = pc.if_else(pc.equal(ours, ""), theirs, ours)
            found[name] = theirs.fill_null("")
        return replace(self, **found)

    def fingerprints(self) -> dict[str, str]:
        """A hash of each split's ids and weights, in whatever order its triples stand."""
        sums = dict.fromkeys(self.splits, 0)
        for split, triples in self.splits.items():
            weights = self.weights if split == "train" else None
            arrays = [triples] if weights is None else [triples, weights[:, None]]
            for blocks in zip(*map(blocks_of, arrays), strict=True):
                hashes: Any = np.uint64(1)
                for column in (column for block in blocks for column in block.T):
                    hashes = scrambled(hashes + column.view(np.uint32))
                sums[split] += int(hashes.sum())
        return {split: f"{total % 2**64:016x}" for split, total in sums.items()}


class Renaming:
    """From our ids to theirs. `refusal` leads the message if their names are others."""

    def __init__(self, ours: Graph, theirs: Graph, refusal: str) -> None:
        self._ids: list[np.ndarray | None] = []
        for kind in ("entities", "relations"):
            names, others = getattr(ours, kind), getattr(theirs, kind)
            if names.equals(others):
                self._ids.append(None)
                continue
            longer, shorter = sorted((names, others), key=len, reverse=True)
            if len(odd := longer.filter(places_of(longer, shorter).is_null())):
                raise KgtrainError(
                    f"{refusal}: their {kind} differ. They have {len(names):,} and "
                    f"{len(others):,}, and only one has {shown(odd[0].as_py())}"
                )
            self._ids.append(places_of(names, others).to_numpy().astype(np.int64))

    def ids(self, column: int, ours: Any) -> Any:
        return ours if (ids := self._ids[column % 2]) is None else ids[ours]

    def triples(self, ours: Triples) -> Triples:
        if all(ids is None for ids in self._ids):
            return ours
        return np.stack([self.ids(c, ours[:, c]) for c in range(3)], axis=1, dtype=np.int32)

    def in_our_order(self, column: int, scores: np.ndarray) -> np.ndarray:
        """From scores of all their candidates."""
        return scores[..., self.ids(column, slice(None))]


def shown_entity(graph: Graph, entity: int) -> str:
    """Its label, or else its name."""
    label = graph.labels[entity].as_py() if graph.labels is not None else ""
    return label or graph.entities[entity].as_py()


def shown_relation(graph: Graph, relation: int) -> str:
    label = graph.relation_labels[relation].as_py() if graph.relation_labels is not None else ""
    return label or graph.relations[relation].as_py()


def numbered(count: int) -> Names:
    """The vocabulary of things that have ids but no names."""
    return pa.array(np.arange(count)).cast(pa.large_string())


def places_of(names: pa.Array, known: Names) -> pa.Array:
    """The id of each name, or else of the same name in another Unicode form, or null."""
    places = _exact_places(names, known)
    if not places.null_count or is_ascii(missing := names.filter(places.is_null())):
        return places
    others = _exact_places(composed(missing), composed(known)).cast(places.type)
    return pc.replace_with_mask(places, places.is_null(), others)


def _exact_places(names: pa.Array, known: Names) -> pa.Array:
    """Only the shorter list is hashed."""
    if len(names) == 1:
        place = pc.index(known, names[0].cast(known.type)).as_py()
        return pa.array([place if place >= 0 else None], pa.int64())
    if len(names) < len(known):
        ids = np.flatnonzero(np.asarray(pc.is_in(known, value_set=names)))
        return pa.array(ids).take(pc.index_in(names, value_set=known.take(ids)))
    return pc.index_in(names, value_set=known)


def appended(old: Names, names: pa.Array) -> tuple[Names, np.ndarray]:
    """`old` and then the other names, with the place of each of `names` in that."""
    coded = pa.chunked_array([old, names]).dictionary_encode()  # joining them would copy them
    places = pa.chunked_array([chunk.indices for chunk in coded.chunks], pa.int32())
    return coded.chunks[-1].dictionary if len(coded) else old, places[len(old) :].to_numpy()


def _joined(old: Names, names: Names) -> tuple[Names, np.ndarray]:
    """`appended`, where a name that `old` has in another Unicode form is that one."""
    if not is_ascii(names):
        names = pc.coalesce(old.take(places_of(names, old)), names)
    return appended(old, names)


def with_one_spelling(graph: Graph) -> Graph:
    """Names that differ only in their Unicode form become one, which is spelled as the first."""
    ids: list[Any] = []
    changes: dict[str, Any] = {}
    for kind in ("entities", "relations"):
        names = getattr(graph, kind)
        if (forms := composed(names)) is names or len(forms.unique()) == len(names):
            ids.append(range(len(names)))
            continue
        ids.append(forms.dictionary_encode().indices.to_numpy())
        firsts = np.unique(ids[-1], return_index=True)[1]
        own = [kind, *(name for name in graph.descriptions if DESCRIPTIONS[name] == kind)]
        changes |= {name: getattr(graph, name).take(firsts) for name in own}
        log.info(f"{len(names) - len(firsts):,} {kind} have two Unicode forms, and count once.")
    if not changes:
        return graph
    places = [*map(np.asarray, ids)]
    splits = {name: _looked_up(part, *places) for name, part in graph.splits.items()}
    return replace(graph, splits=splits, **changes)


def degrees_of(triples: Triples, entities: int) -> Ids:
    return occurrences([triples], (0, 2), entities)


def occurrences(parts: Iterable[Triples], columns: Sequence[int], ids: int) -> Ids:
    """How often each of so many ids stands in these columns."""
    counts = np.zeros(ids, np.int64)
    for block in chain.from_iterable(map(blocks_of, parts)):
        for column in columns:
            np.add.at(counts, block[:, column].astype(np.intp), 1)
    return counts


def _looked_up(triples: Triples, entities: np.ndarray, relations: np.ndarray) -> Triples:
    return joined(
        np.stack([entities[heads], relations[kinds], entities[tails]], axis=1, dtype=np.int32)
        for heads, kinds, tails in map(np.transpose, blocks_of(triples))
    )


def with_normalized_weights(graph: Graph) -> Graph:
    """With a mean of 1, and no outlier that would leave nothing for the rest."""
    if (weights := graph.weights) is None:
        return graph
    high = np.quantile(weights, _QUANTILE, method="lower")
    with np.errstate(over="ignore"):
        weights = weights / high  # which makes equal weights exactly 1
    if count := np.count_nonzero(weights > _MOST):
        log.warning(
            f"{count:,} of the weights would drown the rest, and count as {_MOST * float(high):g}; "
            "--no_normalize_weights takes all as they are"
        )
    np.minimum(weights, _MOST, out=weights)
    weights /= np.float32(weights.mean(dtype=float))
    return replace(graph, weights=weights)
