"""Blocks of named triples, to a graph of ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Floats, Triples, joined
from kgtrain.data.graph import Graph, Names, appended, numbered
from kgtrain.data.tables import ENDS, RowBlock

_NUMBER = r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_MOST_SPARE_ROWS = 1 << 20


@dataclass
class Vocabulary:
    """Numbers names as they first appear, unless a file lists them all."""

    names: Names = field(default_factory=lambda: numbered(0))
    listed_in: Path | None = None
    is_by_id: bool = False  # whether the triples hold the ids themselves

    def encode(self, fields: pa.ChunkedArray) -> np.ndarray:
        """An id for each field; -1 if it has none. A call may hash every name again."""
        if self.is_by_id:
            return parse_ids(fields, len(self.names))
        if self.listed_in:
            return np.asarray(pc.index_in(fields, value_set=self.names).fill_null(-1))
        self.names, ids = appended(self.names, fields)
        return ids

    @property
    def refusal(self) -> str:
        if not self.is_by_id:
            return f"a name that is not in {self.listed_in}"
        return f"expected an id from 0 to {len(self.names) - 1}, as {self.listed_in} counts them"


def parse_ids(fields: pa.Array | pa.ChunkedArray, count: int) -> np.ndarray:
    """-1 for a field that is no whole number below `count`."""
    fields = pc.utf8_trim_whitespace(fields)
    is_id = pc.match_substring_regex(fields, r"^[0-9]{1,18}$")
    ids = pc.if_else(is_id, fields, "-1").cast(pa.int64()).to_numpy()
    return np.where(ids < count, ids, -1).astype(np.int32)


def encode_graph(
    splits: Mapping[str, Iterable[RowBlock]],
    vocabularies: tuple[Vocabulary, Vocabulary] | None = None,
) -> Graph:
    """The splits are read in order, with (entity, relation) vocabularies."""
    encoder = _Encoder(*vocabularies or (Vocabulary(), Vocabulary()))
    triples = {split: joined(encoder.encoded(blocks)) for split, blocks in splits.items()}
    return Graph(
        encoder.entities.names,
        encoder.relations.names,
        triples,
        np.concatenate(encoder.weights) if encoder.weights else None,
        types=encoder.described.get("type"),
        labels=encoder.described.get("label"),
    )


class _Encoder:
    def __init__(self, entities: Vocabulary, relations: Vocabulary) -> None:
        self.entities, self.relations = entities, relations
        self.weights: list[Floats] = []
        self.described: dict[str, pa.Array] = {}  # the entities' types and labels

    def encoded(self, blocks: Iterable[RowBlock]) -> Iterator[Triples]:
        """Hashing names is half of the work, so a thread does it while the next are read."""
        with ThreadPoolExecutor(1, thread_name_prefix="kgtrain-encoder") as thread:
            pending = thread.submit(self._encode, [])
            for batch in self._batches(blocks):
                done, pending = pending.result(), thread.submit(self._encode, batch)
                yield done
            yield pending.result()

    def _batches(self, blocks: Iterable[RowBlock]) -> Iterator[list[RowBlock]]:
        """Each encoding hashes the names again, so it waits for enough rows to pay for that."""
        waiting, rows = [], 0
        for block in blocks:
            if "weight" in block.columns:
                self.weights.append(_weights(block))
            waiting.append(block)
            rows, names = rows + len(block), len(self.entities.names)
            if rows >= max(names / 2, min(4 * names, _MOST_SPARE_ROWS)):
                yield waiting
                waiting, rows = [], 0
        yield waiting

    def _encode(self, blocks: Sequence[RowBlock]) -> Triples:
        bounds = np.cumsum([0, *map(len, blocks)])
        triples = np.empty((bounds[-1], 3), np.int32)
        known = len(self.entities.names)
        if not len(triples):
            return triples
        triples[:, ::2] = self.entities.encode(_ends(blocks, "")).reshape(-1, 2)
        triples[:, 1] = self.relations.encode(_joined(b.columns["relation"] for b in blocks))
        for kind in ("type", "label"):
            if kind in self.described or any(f"{end}_{kind}" in blocks[0].columns for end in ENDS):
                self._describe(kind, blocks, triples[:, ::2].ravel(), known)
        for block, part in zip(blocks, np.split(triples, bounds[1:-1]), strict=True):
            block.refuse(np.minimum(part[:, 0], part[:, 2]) < 0, self.entities.refusal)
            block.refuse(part[:, 1] < 0, self.relations.refusal)
            for end, ids in zip(ENDS, part.T[::2], strict=True):
                if (types := block.columns.get(f"{end}_type")) is not None:
                    block.refuse(
                        pc.not_equal(self.described["type"].take(ids), types),
                        f"the {end} has had another type; if an id is unique only within its "
                        "type, add --scoped_ids",
                    )
        return triples

    def _describe(self, kind: str, blocks: Sequence[RowBlock], ids: np.ndarray, known: int) -> None:
        """An entity is described where it first appears, which is where its id is the highest."""
        if kind not in self.described:
            self.described[kind] = pa.repeat("", known).cast(pa.large_string())
        is_first = ids > np.maximum.accumulate(np.append(known - 1, ids[:-1]))
        new = _ends(blocks, f"_{kind}").filter(is_first)
        self.described[kind] = pa.concat_arrays([self.described[kind], *new.chunks])


def _ends(blocks: Sequence[RowBlock], suffix: str) -> pa.ChunkedArray:
    """Head, tail, head, tail: the order in which DGL-KE numbers entities."""

    def interleaved(block: RowBlock) -> pa.Array:
        found = (block.columns.get(end + suffix) for end in ENDS)
        both = pa.concat_arrays([pa.repeat("", len(block)) if c is None else c for c in found])
        return both.take(np.arange(len(both)).reshape(2, -1).T.ravel())

    return _joined(map(interleaved, blocks))


def _joined(arrays: Iterable[pa.Array]) -> pa.ChunkedArray:
    return pa.chunked_array([array.cast(pa.large_string()) for array in arrays])


def _weights(block: RowBlock) -> Floats:
    fields = pc.utf8_trim_whitespace(block.columns["weight"])
    weights = pc.if_else(pc.match_substring_regex(fields, _NUMBER), fields, "0").cast(pa.float32())
    values: Floats = weights.to_numpy()
    block.refuse(
        ~(np.isfinite(values) & (values > 0)), "the weight must be a number above 0, such as 0.5"
    )
    return values
