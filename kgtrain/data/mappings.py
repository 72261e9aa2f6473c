"""The layouts of DGL-KE and OpenKE: triples in a fixed order of columns, and files of ids.

A line is trimmed but not its fields, surplus columns are passed over, and there is no header and
no quoting.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.core.arrays import first_true
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.graph import MOST_IDS, SPLITS, Graph, Names, numbered
from kgtrain.data.headers import by_words
from kgtrain.data.strings import split_at, trimmed
from kgtrain.data.tables import TRIPLE, RowBlock
from kgtrain.data.text_files import Lines, read_lines
from kgtrain.data.triples import Vocabulary, encode_graph, parse_ids
from kgtrain.data.writing import in_blocks, write_rows

FILES = "entities.tsv", "relations.tsv"  # that DGL-KE writes for names


class TripleLayout(NamedTuple):
    order: str = "hrt"
    delimiter: str = "\t"
    weighted: bool = False  # by a fourth column, which only the training file must have


def read_dglke(
    files: Mapping[str, Path],
    layout: TripleLayout,
    vocabularies: tuple[Vocabulary, Vocabulary] | None = None,
) -> Graph:
    splits = {
        split: _blocks(read_lines(path), layout, layout.weighted and split == "train")
        for split, path in files.items()
    }
    graph = encode_graph(splits, vocabularies)
    require(len(graph.splits["train"]) > 0, f"{files['train']} holds no triples")
    return graph


def read_numbered(
    mappings: tuple[Path, Path], files: Mapping[str, Path], layout: TripleLayout
) -> Graph:
    """Triples of ids. DGL-KE only counts the lines of the mappings, so they need not parse."""

    def vocabulary(path: Path) -> Vocabulary:
        count, names = read_mapping(path, layout.delimiter)
        if names is None:
            log.warning(f"{path} does not pair each id with a name of its own: ids serve as names")
        return Vocabulary(numbered(count) if names is None else names, path, is_by_id=True)

    return read_dglke(files, layout, (vocabulary(mappings[0]), vocabulary(mappings[1])))


def read_builtin(name: str, folder: Path, weighted: bool) -> Graph:
    """A folder laid out like DGL-KE's archive of that name."""
    entities, relations = (folder / file for file in builtin_mappings(name))
    files = {split: folder / f"{split}.txt" for split in SPLITS}
    order, read = ("htr", _counted) if name == "Freebase" else ("hrt", _listed)
    layout = TripleLayout(order, weighted=weighted)
    return read_dglke(files, layout, (read(entities), read(relations)))


def builtin_mappings(name: str) -> tuple[str, str]:
    if name == "Freebase":
        return "entity2id.txt", "relation2id.txt"
    return "entities.dict", "relations.dict"


def openke_files(folder: Path) -> dict[str, Path]:
    """By kind, if it is a folder of OpenKE's."""
    files = {kind: folder / f"{kind}2id.txt" for kind in ("entity", "relation", *SPLITS)}
    found = {kind: path for kind, path in files.items() if path.is_file()}
    return found if found.keys() > {"entity", "relation"} else {}


def read_openke(files: Mapping[str, Path]) -> Graph:
    """A row has the ids of head, tail and relation, between tabs or spaces."""

    def vocabulary(path: Path) -> Vocabulary:
        tabbed = (_replaced(lines, r"\s+(\d+)$", "\t\\1") for lines in _after_count(path))
        _, names = _paired(path, tabbed, "\t", orders=(True,))
        if names is None:
            raise KgtrainError(f"{path} must pair each name with an id of its own, from 0")
        return Vocabulary(names, path, is_by_id=True)

    def blocks(path: Path) -> Iterator[RowBlock]:
        lines = (_replaced(each, r"\s+", " ") for each in _after_count(path))
        return _blocks(lines, TripleLayout("htr", " "), weighted=False, is_exact=True)

    splits = {split: blocks(files[split]) for split in SPLITS if split in files}
    return encode_graph(splits, (vocabulary(files["entity"]), vocabulary(files["relation"])))


def _after_count(path: Path) -> Iterator[Lines]:
    """The lines after the first, if that counts them."""
    said, found = None, 0
    for lines in read_lines(path):
        if not found and said is None and (first := lines.text[0].as_py().strip()).isdecimal():
            said, lines = first, lines.where(lines.numbers > lines.numbers[0])
        found += len(lines)
        if len(lines):
            yield lines
    require(said in (None, str(found)), f"{path} has {found} rows, and its first line says {said}")


def _replaced(lines: Lines, pattern: str, replacement: str) -> Lines:
    return replace(
        lines, text=pc.replace_substring_regex(trimmed(lines.text), pattern, replacement)
    )


def read_mapping(path: Path, delimiter: str) -> tuple[int, Names | None]:
    """The number of lines, and the names by id if each line pairs one, in either order.

    Where the names could be ids too, the ids are the column that counts up, or else the first.
    """
    return _paired(path, read_lines(path), delimiter, orders=(False, True))


def _paired(
    path: Path, lines: Iterable[Lines], delimiter: str, orders: tuple[bool, ...]
) -> tuple[int, Names | None]:
    blocks = [pc.utf8_trim_whitespace(each.text) for each in lines]
    if not blocks:
        raise KgtrainError(f"{path} is empty")
    text = pa.concat_arrays([block.cast(pa.large_string()) for block in blocks])
    found = []
    for name_first in orders:
        parts = pc.split_pattern(text, delimiter, max_splits=1, reverse=name_first)
        if pc.min(pc.list_value_length(parts)).as_py() < 2:
            break
        names = pc.list_element(parts, int(not name_first))
        ids = parse_ids(pc.list_element(parts, int(name_first)), len(text))
        order = np.argsort(ids)
        if np.array_equal(ids[order], np.arange(len(text))) and len(names.unique()) == len(text):
            if np.array_equal(ids, np.arange(len(text))):
                return len(text), names
            found.append(names.take(order))
    return len(text), next(iter(found), None)


def write_mapping(path: Path, names: Names, delimiter: str) -> None:
    write_rows(path, in_blocks(numbered(len(names)), names), delimiter)


def _blocks(
    blocks: Iterable[Lines], layout: TripleLayout, weighted: bool, is_exact: bool = False
) -> Iterator[RowBlock]:
    """`is_exact`: a surplus column is refused."""
    places = {role: layout.order.index(role[0]) for role in TRIPLE}
    places |= {"weight": 3} if weighted else {}
    for number, lines in enumerate(blocks):
        fields, path = split_at(trimmed(lines.text), layout.delimiter), lines.path
        widths = pc.list_value_length(fields).to_numpy()
        if is_exact:
            lines.refuse(widths != len(places), f"expected {len(places)} fields")
        _check_widths(lines, widths, layout, len(places))
        columns = {role: pc.list_element(fields, place) for role, place in places.items()}
        for column in columns.values():
            lines.refuse(pc.equal(column, ""), "an empty field")
        if not number and len(by_words(fields[0].as_py()[:3])) == 3:
            log.warning(
                f"{path}: the first line looks like a header, but DGL-KE's formats have none"
            )
        yield RowBlock(f"{path}, line", lines.numbers, columns)


def _check_widths(lines: Lines, widths: np.ndarray, layout: TripleLayout, width: int) -> None:
    if (index := first_true(widths < width)) is None:
        return
    found = widths[index]
    separator = "tabs" if layout.delimiter == "\t" else repr(layout.delimiter)
    problem = f"expected {width} fields separated by {separator}, found {found}"
    if found == 1:
        text = lines.text[index].as_py().strip()
        marks = [mark for mark in ",;|\t " if text.count(mark) in (2, 3)]
        problem += f" (if {marks[0]!r} separates them, set --delimiter)" if marks else ""
        problem += " (if it is a title, remove it)" if lines.numbers[index] == 1 else ""
    elif found == 3:
        problem += " (--has_edge_importance needs a weight in the fourth)"
    raise lines.error(index, problem)


def _listed(path: Path) -> Vocabulary:
    _, names = read_mapping(path, "\t")
    if names is None:
        raise KgtrainError(f"{path} must pair each id, from 0, with a name of its own, by a tab")
    return Vocabulary(names, path)


def _counted(path: Path) -> Vocabulary:
    for lines in read_lines(path):
        count = lines.text[0].as_py().strip()
        if not (count.isdecimal() and len(count) <= 10 and 0 < int(count) <= MOST_IDS):
            raise lines.error(0, f"expected a count from 1 to {MOST_IDS:,}")
        return Vocabulary(numbered(int(count)), path, is_by_id=True)
    raise KgtrainError(f"{path} is empty")
