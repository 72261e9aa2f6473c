"""DGL-KE's reading of triples.

A line is trimmed but not its fields, surplus columns are passed over, and there is no header and
no quoting.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from kgtrain.arrays import first_true
from kgtrain.data.graph import Graph
from kgtrain.data.headers import by_words
from kgtrain.data.lines import Lines, read_lines
from kgtrain.data.tables import TRIPLE, Block
from kgtrain.data.triples import encode_graph
from kgtrain.data.vocabularies import Vocabulary
from kgtrain.errors import log
from kgtrain.sections import require


class Layout(NamedTuple):
    order: str = "hrt"
    delimiter: str = "\t"
    weighted: bool = False  # by a fourth column, which only the training file must have


def read_dglke(
    files: Mapping[str, Path],
    layout: Layout,
    vocabularies: tuple[Vocabulary, Vocabulary] | None = None,
) -> Graph:
    splits = {
        split: _blocks(path, layout, layout.weighted and split == "train")
        for split, path in files.items()
    }
    graph = encode_graph(splits, vocabularies)
    require(len(graph.splits["train"]) > 0, f"{files['train']} holds no triples")
    return graph


def _blocks(path: Path, layout: Layout, weighted: bool) -> Iterator[Block]:
    places = {role: layout.order.index(role[0]) for role in TRIPLE}
    places |= {"weight": 3} if weighted else {}
    for number, lines in enumerate(read_lines(path)):
        fields = pc.split_pattern(pc.utf8_trim_whitespace(lines.text), layout.delimiter)
        _check_widths(lines, pc.list_value_length(fields).to_numpy(), layout, len(places))
        columns = {role: pc.list_element(fields, place) for role, place in places.items()}
        for column in columns.values():
            lines.refuse(pc.equal(column, ""), "an empty field")
        if not number and len(by_words(fields[0].as_py()[:3])) == 3:
            log.warning(
                f"{path}: the first line looks like a header, but DGL-KE's formats have none"
            )
        yield Block(f"{path}, line", lines.numbers, columns)


def _check_widths(lines: Lines, widths: np.ndarray, layout: Layout, width: int) -> None:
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
