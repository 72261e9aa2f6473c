"""A model's vectors, with their names, in other programs' formats."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core import atomic, files
from kgtrain.core.arrays import Floats, blocks_of
from kgtrain.core.errors import log, require
from kgtrain.core.files import Blocks
from kgtrain.core.terminal import for_tsv, for_word2vec
from kgtrain.data.graph import Graph

_VALUES_AT_ONCE = 1 << 20


class _Named(NamedTuple):
    texts: Mapping[str, pa.Array]  # the name, and any label and type
    rows: Floats

    def blocks(self) -> Iterator["_Named"]:
        size, start = max(1, _VALUES_AT_ONCE // self.rows.shape[1]), 0
        for rows in blocks_of(self.rows, size):
            yield _Named({k: text[start : start + size] for k, text in self.texts.items()}, rows)
            start += size

    def vectors(self) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(self.rows.ravel(), self.rows.shape[1])


def _lines(
    named: _Named, keys: list[str], escape: Callable[[str], str], mark: str, has_numbers: bool
) -> Blocks:
    changed = 0
    for block in named.blocks():
        texts = [block.texts[key].to_pylist() for key in keys]
        columns = [[*map(escape, each)] for each in texts]
        changed += sum(map(str.__ne__, chain(*texts), chain(*columns)))
        if has_numbers:  # Arrow writes the fewest digits that give the float32 back
            numbers = pc.binary_join(block.vectors().cast(pa.list_(pa.string())), mark)
            columns.append(numbers.to_pylist())
        yield "".join(mark.join(row) + "\n" for row in zip(*columns, strict=True)).encode()
    if changed:
        log.warning(f"{changed:,} names or labels are escaped, as this format cannot hold them")


def _text(path: Path, header: list[str], lines: Blocks, mark: str = "\t") -> None:
    with open(path, "wb") as file:
        file.write((mark.join(header) + "\n").encode() * bool(header))
        file.writelines(lines)


def _parquet(named: _Named, path: Path) -> None:
    import pyarrow.parquet

    def table(block: _Named) -> pa.Table:
        return pa.table({**block.texts, "vector": block.vectors()})

    schema = table(next(named.blocks())).schema
    with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for block in named.blocks():
            writer.write_table(table(block))


def _tsv(named: _Named, path: Path) -> None:
    header = [*named.texts, *(f"v{k}" for k in range(named.rows.shape[1]))]
    _text(path, header, _lines(named, [*named.texts], for_tsv, "\t", True))


def _numpy(named: _Named, vectors: Path, names: Path) -> None:
    files.write(vectors, files.array_blocks(named.rows))
    files.write(names, files.name_blocks(named.texts["name"]))


def _word2vec(named: _Named, path: Path) -> None:
    lines = _lines(named, ["name"], for_word2vec, " ", True)
    _text(path, [*map(str, named.rows.shape)], lines, " ")


def _projector(named: _Named, vectors: Path, metadata: Path) -> None:
    _text(vectors, [], _lines(named, [], for_tsv, "\t", True))
    keys = [*named.texts]  # the projector takes a header only over several columns
    _text(metadata, keys * (len(keys) > 1), _lines(named, keys, for_tsv, "\t", False))


_FORMATS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "parquet": (_parquet, ["vectors.parquet"]),
    "tsv": (_tsv, ["vectors.tsv"]),
    "numpy": (_numpy, ["vectors.npy", "vectors.names.json"]),
    "word2vec": (_word2vec, ["vectors.txt"]),
    "projector": (_projector, ["tensor.tsv", "metadata.tsv"]),
}


def export(
    graph: Graph, tables: Mapping[str, Floats], folder: Path, format: str, overwrite: bool
) -> list[Path]:
    """Inverse relations are left out. Nothing is replaced until every file is whole."""
    require(format in _FORMATS, f"--format must be one of {(*_FORMATS,)}")
    write, endings = _FORMATS[format]
    texts = {"name": graph.entities, "label": graph.labels, "type": graph.types}
    both = texts, {"name": graph.relations, "label": graph.relation_labels}
    entities, relations = ({k: v for k, v in own.items() if v is not None} for own in both)
    parts = {
        "entity": _Named(entities, tables[ENTITIES]),
        "relation": _Named(relations, np.asarray(tables[RELATIONS][: len(graph.relations)])),
    }
    paths = [folder / f"{kind}_{ending}" for kind in parts for ending in endings]
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file: --output is a folder")
    for path in paths:
        require(overwrite or not path.exists(), f"{path} exists: replace it with --overwrite")
    with atomic.new_files(folder) as new:
        for kind, named in parts.items():
            write(named, *(new / f"{kind}_{ending}" for ending in endings))
    return paths
