"""The graphs of other libraries. They are only looked at, so none of those is imported."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.config.reading import Reading, Weights
from kgtrain.core.errors import log, require
from kgtrain.data.columns import ONLY_RELATION
from kgtrain.data.frames import Rows, field
from kgtrain.data.graph import SPLITS, Graph, numbered
from kgtrain.data.headers import NODE_WORDS, numbered_by_type, role_of
from kgtrain.data.strings import trimmed
from kgtrain.data.tables import TRIPLE, RowBlock, Wanted

_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
_PLAIN = "_N", "_E", "_N"  # DGL's types in a graph that has none
EdgeType = tuple[str, str, str]


class _Edges(NamedTuple):
    heads: Any  # tensors
    tails: Any
    data: Mapping[str, Any]


class _Typed(NamedTuple):
    """What DGL and PyG have in common."""

    name: str
    attribute: str  # how its library spells one of the edges'
    nodes: dict[str, int]  # by type
    edges: dict[EdgeType, _Edges]

    def spelled(self, key: str) -> str:
        return f"the {self.name}'s {self.attribute.format(key)}"


def is_numbered_graph(data: Any) -> bool:
    """Whether it has ids of its own, which `numbered_graph` keeps."""
    return any(
        hasattr(data, name) for name in ("canonical_etypes", "edge_stores", "mapped_triples")
    )


def numbered_graph(source: Any, reading: Reading, weights: Weights, split: str) -> Graph:
    """Its triples are that `split`, unless it tells its splits itself."""
    if hasattr(source, "mapped_triples"):
        require(weights is not Weights.READ, "a TriplesFactory has no weights to read")
        return _of_pykeen(source, split)
    typed = _of_dgl(source) if hasattr(source, "canonical_etypes") else _of_pyg(source)
    require(bool(typed.edges), f"the {typed.name} has no edges")
    return _of_typed(typed, reading, weights, split)


def _of_pykeen(source: Any, split: str) -> Graph:
    def names(kind: str, count: int) -> pa.Array:
        if (labels := getattr(source, f"{kind}_id_to_label", None)) is None:
            return numbered(count)
        ids = range(max(labels, default=-1) + 1)
        return pa.array([str(labels.get(each, each)) for each in ids], pa.large_string())

    triples = source.mapped_triples.cpu().numpy().astype(np.int32)
    both = names("entity", source.num_entities), names("relation", source.real_num_relations)
    return Graph(*both, {split: triples})


def _of_dgl(source: Any) -> _Typed:
    edges = {
        kind: _Edges._make([*source.edges(etype=kind, order="eid"), source.edges[kind].data])
        for kind in source.canonical_etypes
    }
    nodes = {kind: source.num_nodes(kind) for kind in source.ntypes}
    return _Typed("DGLGraph", "edata[{!r}]", nodes, edges)


def _of_pyg(source: Any) -> _Typed:
    is_plain, name = not hasattr(source, "metadata"), type(source).__name__
    stores = {_PLAIN: source} if is_plain else dict(source.edge_items())
    nodes = {} if is_plain else {kind: own.num_nodes or 0 for kind, own in source.node_items()}
    edges = {}
    for kind, store in stores.items():
        require(
            not any(key.endswith("edge_label_index") for key in store.to_dict()),
            f"the {name} has an edge_label_index, so its edge_index is not its triples: give the "
            "graph as it was before it was split",
        )
        if "edge_index" not in store:
            continue
        index, data = _split_edges(store) if "train_edge_index" in store else (store.edge_index, {})
        count, least = index.shape[1], (index.amax(1) + 1).tolist() if index.numel() else [0, 0]
        for end, size in zip(kind[::2], least, strict=True):
            nodes[end] = max(nodes.get(end, 0), size, (is_plain and store.num_nodes) or 0)
        own = {k: v for k, v in store.to_dict().items() if getattr(v, "shape", ())[:1] == (count,)}
        require(
            not (is_plain and count == nodes[kind[0]] and own.keys() & {*_MASKS.values()}),
            f"the {name} has as many nodes as edges, so its masks could be of either: drop them",
        )
        edges[kind] = _Edges(index[0], index[1], data or own)
    return _Typed(name, "{}", nodes, edges)


def _split_edges(store: Any) -> tuple[Any, dict[str, Any]]:
    """Of a graph that has an edge index for each split, as PyG's RelLinkPredDataset does."""
    import torch

    splits = [split for split in SPLITS if f"{split}_edge_index" in store]
    parts = [store[f"{split}_edge_index"] for split in splits]
    places = torch.arange(len(parts)).repeat_interleave(torch.tensor([p.shape[1] for p in parts]))
    data = {_MASKS[split]: places == number for number, split in enumerate(splits)}
    if "train_edge_type" in store:
        data["edge_type"] = torch.cat([store[f"{split}_edge_type"] for split in splits])
    return torch.cat(parts, 1), data


def _of_typed(source: _Typed, reading: Reading, weights: Weights, split: str) -> Graph:
    """Every node gets a row: by type, and then by id."""
    counts = [*source.nodes.values()]
    firsts = dict(zip(source.nodes, np.cumsum([0, *counts]), strict=False))
    entities, types = numbered_by_type(source.nodes, untyped=_PLAIN[0])

    relations: list[str] = []
    blocks = []
    for kind, edges in source.edges.items():
        heads, tails = (ends.cpu().numpy() for ends in edges[:2])
        require(min(heads.min(initial=0), tails.min(initial=0)) >= 0, "an edge has a negative id")
        names, ids = _relations(source, kind)
        columns = [heads + firsts[kind[0]], ids + len(relations), tails + firsts[kind[2]]]
        blocks.append(np.stack(columns, axis=1, dtype=np.int32))
        relations += names
    triples = np.concatenate(blocks)
    masks = _masks(source, split, len(triples))
    require(split in masks, f"the {source.name} has no {split} edges")
    edge_weights = None
    if weights is Weights.READ:
        usual = "weight" if source.name == "DGLGraph" else "edge_weight"
        name = usual if reading.weight_column is None else str(reading.weight_column)
        edge_weights = _edge_data(source, name).astype(np.float32)[masks[split]]
        require(
            bool((np.isfinite(edge_weights) & (edge_weights > 0)).all()),
            f"{source.spelled(name)} must hold a weight above 0 for each edge",
        )
    splits = {part: triples[mask] for part, mask in masks.items()}
    return Graph(entities, pa.array(relations, entities.type), splits, edge_weights, types=types)


def _masks(source: _Typed, split: str, count: int) -> dict[str, np.ndarray]:
    """The edges of each split that has some."""
    keys = {key for edges in source.edges.values() for key in edges.data}
    masks = {split: np.ones(count, bool)}
    names = _MASKS | ({"valid": "valid_mask"} if "valid_mask" in keys else {})
    if keys & {*names.values()}:
        masks = {part: _edge_data(source, key, part == "train") != 0 for part, key in names.items()}
        masks["train"] &= ~(masks["valid"] | masks["test"])
        if unused := np.sum(~np.any([*masks.values()], axis=0)):
            log.warning(
                f"{unused:,} edges of the {source.name} are in no mask, and are passed over"
            )
    return {part: mask for part, mask in masks.items() if mask.any()}


def _relations(source: _Typed, kind: EdgeType) -> tuple[list[str], np.ndarray]:
    """The names of one edge type's relations, and each edge's place among them."""
    edges = source.edges[kind]
    name, same = kind[1], np.zeros(len(edges.heads), int)
    if name != _PLAIN[1]:
        is_shared = sum(other[1] == name for other in source.edges) > 1
        return [":".join(kind) if is_shared else name], same
    keys = [key for key in edges.data if role_of(key) == "relation"]
    require(
        len(keys) < 2, f"the {source.name}'s edges have {keys}: keep the one that is the relation"
    )
    if not keys:
        log.info(
            f"The {source.name}'s edges have no types, so its one relation is {ONLY_RELATION}."
        )
        return [ONLY_RELATION], same
    ids = _edge_data(source._replace(edges={kind: edges}), keys[0])
    require(ids.dtype.kind in "iu", f"{source.spelled(keys[0])} must hold whole numbers")
    distinct, places = np.unique(ids, return_inverse=True)
    return [*map(str, distinct)], places


def _edge_data(source: _Typed, name: str, absent: bool = False) -> np.ndarray:
    """A number for each edge."""
    parts = []
    for heads, _, data in source.edges.values():
        own = data[name] if name in data else np.full(len(heads), absent)
        parts.append(own if isinstance(own, np.ndarray) else own.detach().cpu().numpy())
        require(parts[-1].size == len(heads), f"{source.spelled(name)} is not one number an edge")
    return np.concatenate(parts, axis=None)


def is_networkx(data: Any) -> bool:
    return hasattr(data, "is_multigraph") and hasattr(data, "adjacency")


class EdgeTable(Rows):
    """A networkx graph's edges: their source, their target, any key, and their attributes."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        names, words = dict.fromkeys(["source", "target"]), set()
        for _, row in self._edges():
            names |= dict.fromkeys(row)
            words |= {key for key, value in row.items() if isinstance(value, str)}
        super().__init__("the networkx graph", self._edges(), [*names], "edge")
        rest = (self.names or [])[2:]
        found = [name for name in rest if role_of(name) == "relation" or name in ("label", "key")]
        # Any other attribute in words could be the relation, so the user is asked.
        if len(found) == 1 or not (found or words - {"source", "target"}):
            self.triple = {"head": 0, "tail": 1}
            self.triple |= {"relation": 2 + rest.index(found[0])} if found else {}
        if not graph.is_directed():
            log.info(
                "The networkx graph is undirected, so each edge is a triple in each direction."
            )

    def _edges(self) -> Iterator[tuple[int, dict[Any, Any]]]:
        graph = self._graph
        keys = {"keys": True} if graph.is_multigraph() else {}
        for number, (head, tail, *key, data) in enumerate(graph.edges(data=True, **keys)):
            row = {"key": key[0]} | data if key and isinstance(key[0], str) else data
            yield number, {**row, "source": head, "target": tail}
            if not graph.is_directed() and head != tail:
                yield number, {**row, "source": tail, "target": head}

    def read(self, wanted: Wanted) -> Iterator[RowBlock]:
        """The nodes come last, as rows that describe them."""
        yield from super().read(wanted)
        words = {"type": ("type", "kind", "category")} | NODE_WORDS
        nodes = [(node, own) for node, own in self._graph.nodes(data=True) if own]
        columns = dict.fromkeys(TRIPLE, [""] * len(nodes)) | {"node": [field(n) for n, _ in nodes]}
        for kind, keys in words.items():
            found = (next((own[key] for key in keys if key in own), "") for _, own in nodes)
            firsts = (
                next(iter(np.ravel(np.array(each, object))), "") for each in found
            )  # of a list
            columns[f"node_{kind}"] = [*map(field, firsts)]
        texts = {role: trimmed(pa.array(own, pa.string())) for role, own in columns.items()}
        yield RowBlock(self.place, np.arange(len(nodes)), texts)
