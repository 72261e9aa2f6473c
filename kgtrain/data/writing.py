"""A graph as delimited text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import Reading, Weights
from kgtrain.core import files
from kgtrain.core.arrays import Floats, blocks_of
from kgtrain.core.atomic import Contents, write_files
from kgtrain.core.errors import KgtrainError
from kgtrain.data.columns import choose_columns, is_header
from kgtrain.data.delimited import DelimitedText
from kgtrain.data.graph import DESCRIPTIONS, Graph, Texts
from kgtrain.data.headers import are_commented_out, likelier_order, undeclared_headers
from kgtrain.data.tables import FIRST_ROWS, TRIPLE

_ROWS_AT_ONCE = 1 << 14

Fields = Sequence[pa.Array]  # some rows of each field


def write_data_folder(folder: Path, graph: Graph, weights: Mapping[str, Floats]) -> None:
    """Files that read back as this graph. `weights` has every split, or none.

    Other programs would train on a header, so a split has one only if it could be misread without.
    """
    names = graph.entities, graph.relations, graph.entities
    is_quoted = any(map(_needs_quotes, names[:2]))
    # In quotes, a name that begins with # makes no comment of its line.
    is_quoted |= (
        pc.starts_with(graph.entities, "#").true_count > 0 and are_commented_out(graph) is not False
    )
    ambiguous = {*undeclared_headers(graph, graph.splits)}
    ambiguous |= {split for split in graph.splits if likelier_order(graph, split)}

    def rows(columns: Iterable[np.ndarray]) -> Iterator[Fields]:
        return ([*map(pc.take, names, ids), *ids[3:]] for ids in in_blocks(*columns))

    for split, triples in graph.splits.items():
        path, columns = folder / f"{split}.tsv", dict(zip(TRIPLE, triples.T, strict=True))
        columns |= {"weight": weights[split]} if weights else {}
        write_rows(path, rows(column[:FIRST_ROWS] for column in columns.values()))
        if is_quoted or split in ambiguous or not _reads_plainly(path, bool(weights)):
            files.write(path, _with_header([*columns], rows(columns.values()), is_quoted))
        else:
            write_rows(path, rows(columns.values()))
    for name in graph.descriptions:
        owner, values = (
            "entity" if DESCRIPTIONS[name] == "entities" else "relation",
            getattr(graph, name),
        )
        kind, blocks = (
            name.removeprefix("relation_")[:-1],
            in_blocks(getattr(graph, DESCRIPTIONS[name]), values),
        )
        lines = _with_header([owner, kind], blocks, is_quoted or _needs_quotes(values))
        files.write(folder / f"{owner}_{kind}s.tsv", lines)


def write_texts(folder: Path, texts: Mapping[str, Texts]) -> None:
    write_files(folder, text_contents(texts))


def text_contents(texts: Mapping[str, Texts]) -> Contents:
    """A file for each kind, such as entity_text."""
    contents = {}
    for kind, (names, values) in texts.items():
        values = pc.replace_substring_regex(values, "[\r\n]+", " ")  # a row is one line
        is_quoted = _needs_quotes(names) or _needs_quotes(values)
        contents[f"{kind}.tsv"] = _with_header(["id", "text"], in_blocks(names, values), is_quoted)
    return contents


def write_rows(path: Path, blocks: Iterable[Fields], delimiter: str = "\t") -> None:
    """Nothing is quoted."""
    files.write(path, _lines(blocks, delimiter))


def in_blocks(*columns: pa.Array | np.ndarray) -> Iterator[Fields]:
    for block in zip(*(blocks_of(column, _ROWS_AT_ONCE) for column in columns), strict=True):
        yield [*map(pa.array, block)]


def _lines(blocks: Iterable[Fields], delimiter: str = "\t") -> files.Blocks:
    for columns in blocks:
        fields = [column.cast(pa.large_string()) for column in columns]
        lines = pc.binary_join_element_wise(*fields, pa.scalar(delimiter, pa.large_string()))
        yield b"".join(line + b"\n" for line in lines.cast(pa.large_binary()).to_pylist())


def _with_header(header: list[str], blocks: Iterable[Fields], is_quoted: bool) -> files.Blocks:
    """A header in quotes tells a reader that the rest has them."""

    def quoted(column: pa.Array) -> pa.Array:
        inner = pc.replace_substring(column.cast(pa.large_string()), '"', '""')
        quote, nothing = (pa.scalar(text, inner.type) for text in ('"', ""))
        return pc.binary_join_element_wise(quote, inner, quote, nothing)

    rows = chain([[pa.array([name]) for name in header]], blocks)
    return _lines(([*map(quoted, columns)] for columns in rows) if is_quoted else rows)


def _reads_plainly(path: Path, is_weighted: bool) -> bool:
    reading, weights = Reading(), Weights.READ if is_weighted else Weights.REFUSED
    try:
        with closing(DelimitedText(path, reading, partial(is_header, reading))) as table:
            columns = choose_columns(table, reading, weights)
    except KgtrainError:
        return False
    return not columns.header and table.delimiter == "\t"


def _needs_quotes(texts: pa.Array) -> bool:
    return pc.match_substring_regex(texts, r'[\t\n\r]|^".*"$').true_count > 0
