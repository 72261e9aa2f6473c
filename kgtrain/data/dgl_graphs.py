"""A DGLGraph as a graph of ours. It is only looked at, so DGL need not be imported."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.errors import log, require
from kgtrain.data.columns import ONLY_RELATION
from kgtrain.data.graph import Graph, numbered
from kgtrain.data.headers import SCOPE, role_of
from kgtrain.data.reading import Reading, Weights

_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
_PLAIN_NODE, _PLAIN_EDGE = "_N", "_E"  # DGL's types in a graph that has none


def is_dgl_graph(data: Any) -> bool:
    return hasattr(data, "canonical_etypes")


def from_dgl(source: Any, reading: Reading, weights: Weights, split: str) -> Graph:
    """Every node gets a row, in DGL's order: by type, and then by id."""
    reading.note_formless("a DGLGraph")
    counts = [source.num_nodes(kind) for kind in source.ntypes]
    firsts = dict(zip(source.ntypes, np.cumsum([0, *counts]), strict=False))
    entities, types = pa.concat_arrays([*map(numbered, counts)]), None
    if source.ntypes != [_PLAIN_NODE]:
        kinds = pa.array(source.ntypes, entities.type)
        types = kinds.take(np.repeat(np.arange(len(counts)), counts))
        entities = pc.binary_join_element_wise(types, entities, pa.scalar(SCOPE, types.type))

    relations: list[str] = []
    blocks = []
    for kind in source.canonical_etypes:
        heads, tails = (ends.cpu().numpy() for ends in source.edges(etype=kind, order="eid"))
        names, ids = _relations(source, kind)
        columns = [heads + firsts[kind[0]], ids + len(relations), tails + firsts[kind[2]]]
        blocks.append(np.stack(columns, axis=1, dtype=np.int32))
        relations += names
    triples, masks = np.concatenate(blocks), _masks(source, split)
    require(split in masks, f"the DGLGraph has no {split} edges")
    edge_weights = None
    if weights is Weights.READ:
        name = "weight" if reading.weight_column is None else str(reading.weight_column)
        edge_weights = _edge_data(source, name).astype(np.float32)[masks[split]]
        require(
            bool((np.isfinite(edge_weights) & (edge_weights > 0)).all()),
            f"the DGLGraph's edata[{name!r}] must hold a weight above 0 for each edge",
        )
    splits = {part: triples[mask] for part, mask in masks.items()}
    return Graph(entities, pa.array(relations, entities.type), splits, edge_weights, types=types)


def _edge_data(source: Any, name: str, absent: bool = False, kinds: Any = None) -> np.ndarray:
    """A number for each edge of these types, or of all."""
    parts = []
    for kind in kinds or source.canonical_etypes:
        data, count = source.edges[kind].data, source.num_edges(kind)
        parts.append(data[name].detach().cpu().numpy() if name in data else np.full(count, absent))
        require(
            parts[-1].size == count, f"the DGLGraph's edata[{name!r}] is not one number an edge"
        )
    return np.concatenate(parts, axis=None)


def _masks(source: Any, split: str) -> dict[str, np.ndarray]:
    """The edges of each split that has some."""
    keys = {key for kind in source.canonical_etypes for key in source.edges[kind].data}
    masks = {split: np.ones(source.num_edges(), bool)}
    names = _MASKS | ({"valid": "valid_mask"} if "valid_mask" in keys else {})
    if keys & {*names.values()}:
        masks = {part: _edge_data(source, key, part == "train") != 0 for part, key in names.items()}
        masks["train"] &= ~(masks["valid"] | masks["test"])
        if unused := np.sum(~np.any([*masks.values()], axis=0)):
            log.warning(f"{unused:,} edges of the DGLGraph are in no mask, and are passed over")
    return {part: mask for part, mask in masks.items() if mask.any()}


def _relations(source: Any, kind: tuple[str, str, str]) -> tuple[list[str], np.ndarray]:
    """The names of one edge type's relations, and each edge's place among them."""
    name, same = kind[1], np.zeros(source.num_edges(kind), int)
    if name != _PLAIN_EDGE:
        return [":".join(kind) if source.etypes.count(name) > 1 else name], same
    keys = [key for key in source.edges[kind].data if role_of(key) == "relation"]
    require(len(keys) < 2, f"the DGLGraph has edata {keys}: keep the one that is its relation")
    if not keys:
        log.info(f"The DGLGraph has no edata['etype'], so its one relation is {ONLY_RELATION}.")
        return [ONLY_RELATION], same
    ids = _edge_data(source, keys[0], kinds=[kind])
    require(ids.dtype.kind in "iu", f"the DGLGraph's edata[{keys[0]!r}] must hold whole numbers")
    distinct, places = np.unique(ids, return_inverse=True)
    return [*map(str, distinct)], places
