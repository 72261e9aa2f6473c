"""Blocks of named triples, to a graph of ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import Floats, Triples, joined
from kgtrain.data.graph import Graph, Names, appended, numbered
from kgtrain.data.tables import ENDS, RowBlock

if TYPE_CHECKING:
    from kgtrain.data.name_table import NameTable

_NUMBER = r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_FEWEST_ROWS, _MOST_ROWS = 1 << 16, 1 << 18  # of a batch
_FEW_NAMES = 1 << 17  # whose table, in Arrow, stays in the caches
_WORTH_A_KERNEL = 1 << 20  # names hashed again, in larger tables, before numba is loaded


@dataclass
class Vocabulary:
    """Numbers names as they first appear, unless a file lists them all."""

    names: Names = field(default_factory=lambda: numbered(0))
    listed_in: Path | None = None
    is_by_id: bool = False  # whether the triples hold the ids themselves
    _table: "NameTable | None" = field(default=None, init=False)
    _wasted: int = field(default=0, init=False)  # see _WORTH_A_KERNEL

    @property
    def rehashed(self) -> int:
        """How many names a call of `encode` hashes beside its own."""
        return 0 if self.is_by_id or self._table else len(self.names)

    def encode(self, fields: pa.Array) -> np.ndarray:
        """An id for each field; -1 if it has none."""
        if self.is_by_id:
            return parse_ids(fields, len(self.names))
        names, ids = self._appended(fields)
        if self.listed_in:
            return np.where(ids < len(self.names), ids, -1)
        self.names = names
        return ids

    def _appended(self, fields: pa.Array) -> tuple[Names, np.ndarray]:
        self._wasted += self.rehashed if self.rehashed > _FEW_NAMES else 0
        if self._wasted <= _WORTH_A_KERNEL:
            return appended(self.names, fields)
        if not self._table:
            pa.default_memory_pool().release_unused()  # Arrow's table, to make room for numba
            from kgtrain.data.name_table import NameTable

            self._table = NameTable(self.names)
        ids = self._table.encode(fields)
        return self._table.names, ids

    @property
    def refusal(self) -> str:
        if not self.is_by_id:
            return f"a name that is not in {self.listed_in}"
        return f"expected an id from 0 to {len(self.names) - 1}, as {self.listed_in} counts them"


def parse_ids(fields: pa.Array, count: int) -> np.ndarray:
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
        """An encoding that hashes the names again waits for enough rows to pay for that."""
        waiting, rows = [], 0
        for block in blocks:
            if "weight" in block.columns:
                self.weights.append(_weights(block))
            waiting.append(block)
            rows += len(block)
            if rows >= min(max(4 * self.entities.rehashed, _FEWEST_ROWS), _MOST_ROWS):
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
        triples[:, 1] = self.relations.encode(_column(blocks, "relation"))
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
        self.described[kind] = pa.concat_arrays([self.described[kind], new])


def _ends(blocks: Sequence[RowBlock], suffix: str) -> pa.Array:
    """Head, tail, head, tail: the order in which DGL-KE numbers entities."""
    both = _column(blocks, *(end + suffix for end in ENDS))
    order = np.empty(len(both), np.int32)
    order[::2], order[1::2] = np.split(np.arange(len(both), dtype=np.int32), 2)
    return both.take(order)


def _column(blocks: Sequence[RowBlock], *roles: str) -> pa.Array:
    """One role after another. It takes few calls, since after each the thread waits for the GIL."""
    parts = (
        block.columns[role] if role in block.columns else pa.repeat("", len(block))
        for role in roles
        for block in blocks
    )
    return pa.chunked_array(parts).cast(pa.large_string()).combine_chunks()


def _weights(block: RowBlock) -> Floats:
    fields = pc.utf8_trim_whitespace(block.columns["weight"])
    weights = pc.if_else(pc.match_substring_regex(fields, _NUMBER), fields, "0").cast(pa.float32())
    values: Floats = weights.to_numpy()
    block.refuse(
        ~(np.isfinite(values) & (values > 0)), "the weight must be a number above 0, such as 0.5"
    )
    return values
