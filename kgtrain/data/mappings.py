"""DGL-KE's mapping files, and the data formats that have them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.dglke_files import Layout, read_dglke
from kgtrain.data.graph import SPLITS, Graph, Names, numbered
from kgtrain.data.lines import read_lines
from kgtrain.data.vocabularies import ListedVocabulary, NumberedVocabulary
from kgtrain.data.writing import in_blocks, write_rows
from kgtrain.errors import KgtrainError, log

_MOST_IDS = 2**31 - 1

FILES = "entities.tsv", "relations.tsv"  # that DGL-KE writes for names


def read_mapping(path: Path, delimiter: str) -> tuple[int, Names | None]:
    """The number of lines, and the names by id if each line pairs one, in either order.

    Where the names could be ids too, the ids are the column that counts up, or else the first.
    """
    blocks = [pc.utf8_trim_whitespace(lines.text) for lines in read_lines(path)]
    if not blocks:
        raise KgtrainError(f"{path} is empty")
    text = pa.concat_arrays([block.cast(pa.large_string()) for block in blocks])
    found = []
    for name_first in (False, True):
        parts = pc.split_pattern(text, delimiter, max_splits=1, reverse=name_first)
        if pc.min(pc.list_value_length(parts)).as_py() < 2:
            break
        names = pc.list_element(parts, int(not name_first))
        ids = NumberedVocabulary(text, path).encode(pc.list_element(parts, int(name_first)))
        order = np.argsort(ids)
        if np.array_equal(ids[order], np.arange(len(text))) and len(names.unique()) == len(text):
            if np.array_equal(ids, np.arange(len(text))):
                return len(text), names
            found.append(names.take(order))
    return len(text), next(iter(found), None)


def write_mapping(path: Path, names: Names, delimiter: str) -> None:
    write_rows(path, in_blocks(numbered(len(names)), names), delimiter)


def read_numbered(mappings: tuple[Path, Path], files: Mapping[str, Path], layout: Layout) -> Graph:
    """Triples of ids. DGL-KE only counts the lines of the mappings, so they need not parse."""

    def vocabulary(path: Path) -> NumberedVocabulary:
        count, names = read_mapping(path, layout.delimiter)
        if names is None:
            log.warning(f"{path} does not pair each id with a name of its own: ids serve as names")
        return NumberedVocabulary(numbered(count) if names is None else names, path)

    return read_dglke(files, layout, (vocabulary(mappings[0]), vocabulary(mappings[1])))


def builtin_mappings(name: str) -> tuple[str, str]:
    if name == "Freebase":
        return "entity2id.txt", "relation2id.txt"
    return "entities.dict", "relations.dict"


def read_builtin(name: str, folder: Path, weighted: bool) -> Graph:
    """A folder laid out like DGL-KE's archive of that name."""
    entities, relations = (folder / file for file in builtin_mappings(name))
    files = {split: folder / f"{split}.txt" for split in SPLITS}
    if name == "Freebase":
        layout = Layout("htr", weighted=weighted)
        return read_dglke(files, layout, (_counted(entities), _counted(relations)))
    return read_dglke(files, Layout(weighted=weighted), (_listed(entities), _listed(relations)))


def _listed(path: Path) -> ListedVocabulary:
    _, names = read_mapping(path, "\t")
    if names is None:
        raise KgtrainError(f"{path} must pair each id, from 0, with a name of its own, by a tab")
    return ListedVocabulary(names, path)


def _counted(path: Path) -> NumberedVocabulary:
    for lines in read_lines(path):
        count = lines.text[0].as_py().strip()
        if not (count.isdecimal() and len(count) <= 10 and 0 < int(count) <= _MOST_IDS):
            raise lines.error(0, f"expected a count from 1 to {_MOST_IDS:,}")
        return NumberedVocabulary(numbered(int(count)), path)
    raise KgtrainError(f"{path} is empty")
