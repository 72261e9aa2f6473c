"""The folders of OGB's ogbl-wikikg2 and ogbl-biokg. Their ids are the names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kgtrain.core.arrays import SIDES, Triples
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.files import reading
from kgtrain.data.graph import MOST_IDS, SPLITS, Graph, Negatives, numbered
from kgtrain.data.headers import numbered_by_type

_BY_TYPE, _IN_ALL = "raw/num-node-dict.csv.gz", "raw/num-node-list.csv.gz"
_MOST_RELATIONS = 10**6  # which no file counts


def ogb_files(folder: Path) -> dict[str, Path]:
    """By split. There are none unless the folder has OGB's layout."""
    found = sorted(folder.glob("split/*/train.pt"))
    require(len(found) < 2, f"{folder / 'split'} has several ways to split the graph: keep one")
    paths = {split: train.with_stem(split) for train in found for split in SPLITS}
    return {split: path for split, path in paths.items() if path.is_file()}


def read_ogb(folder: Path, ranked: str) -> Graph:
    """With the negatives of the split that is to be `ranked`, which take gigabytes."""
    counts, splits, negatives = _node_counts(folder), {}, dict[str, Any]()
    for split, path in ogb_files(folder).items():
        with reading(path):
            splits[split], own = _split(_arrays(path), counts, split == ranked)
        negatives |= {split: own} if own else {}
    entities, types = numbered_by_type(counts, untyped="")
    require(len(splits["train"]) > 0, f"{folder} has no training triples")
    relations = numbered(1 + max(int(own[:, 1].max(initial=0)) for own in splits.values()))
    return Graph(entities, relations, splits, types=types, negatives=negatives)


def _node_counts(folder: Path) -> dict[str, int]:
    """By type, which is empty in a graph that has none."""
    is_typed = (folder / _BY_TYPE).exists()
    with reading(path := folder / (_BY_TYPE if is_typed else _IN_ALL)):
        table = csv.read_csv(path, csv.ReadOptions(column_names=None if is_typed else [""]))
        require(len(table) == 1, "it must have one row of counts")
        counts = table.to_pylist()[0]
        are_counts = all(type(count) is int and count >= 0 for count in counts.values())
        require(are_counts and sum(counts.values()) <= MOST_IDS, "it must count the graph's nodes")
    return counts


def _arrays(path: Path) -> Mapping[str, Any]:
    """The file is a pickle. PyTorch's restricted reader builds arrays, and calls nothing else."""
    import torch

    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [
        (rebuild, f"numpy.{at}.multiarray._reconstruct") for at in ("core", "_core")
    ]
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "bBhHiIlLqQU"}]
    try:
        with torch.serialization.safe_globals(allowed):
            found = torch.load(path, weights_only=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # whose own advice is to run the file's code
        raise KgtrainError("it is damaged, or holds something other than plain arrays") from error
    is_plain = type(found) is dict and all(type(v) in (np.ndarray, list) for v in found.values())
    require(is_plain, "it holds something other than a dict of plain arrays")
    return found


def _split(
    arrays: Mapping[str, Any], counts: Mapping[str, int], has_negatives: bool
) -> tuple[Triples, dict[Any, Negatives]]:
    size, negatives = len(arrays["relation"]), {}

    def ids(key: str, axes: int, limits: Any) -> np.ndarray:
        own = np.asarray(arrays[key])
        is_shaped = own.ndim == axes and len(own) == size and own.dtype.kind in "iu"
        require(is_shaped, f"its {key} must have whole numbers for each of its {size:,} triples")
        highest = own.max(axis=1, initial=0) if axes > 1 else own
        require(
            own.min(initial=0) >= 0 and bool((highest < limits).all()),
            f"its {key} has an id that the graph lacks",
        )
        return own.astype(np.int32)

    columns, sizes = {"relation": ids("relation", 1, _MOST_RELATIONS)}, np.array([*counts.values()])
    for side in SIDES:
        kinds = np.zeros(size, int)
        if "" not in counts:  # ids start from 0 within each type
            found = pc.index_in(pa.array(arrays[f"{side}_type"], pa.string()), pa.array([*counts]))
            is_known = len(found) == size and not found.null_count
            require(is_known, f"its {side}_type must give each triple a type of {_BY_TYPE}")
            kinds = found.to_numpy()
        firsts = (sizes.cumsum() - sizes).astype(np.int32)[kinds]
        columns[side] = ids(side, 1, sizes[kinds]) + firsts
        if has_negatives and f"{side}_neg" in arrays:
            own = ids(f"{side}_neg", 2, sizes[kinds])
            own += firsts[:, None]
            negatives[side] = Negatives(np.arange(size + 1) * own.shape[1], own.ravel())
    return np.stack([columns[name] for name in ("head", "relation", "tail")], axis=1), negatives
