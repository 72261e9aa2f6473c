"""DGL-KE's partition book: a line for each entity, which has its part."""

from pathlib import Path

import numpy as np

from kgtrain.config.reading import MOST_PARTS
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.partitions import Owners
from kgtrain.data.tables import read_lines
from kgtrain.data.triples import parse_ids

BOOK = "partition_book.txt"


def read_partition_book(folder: Path, entities: int) -> Owners | None:
    """None unless `dglke_partition`, ours or DGL-KE's, has written in `folder`."""
    path = folder / "partition_0" / BOOK
    if not path.exists():
        return None
    parts, filled, last = np.empty(entities, np.int16), 0, 0
    remedy = "run dglke_partition again, with the data flags that you train with"
    for lines in read_lines(path):
        values = parse_ids(lines.text, MOST_PARTS)
        lines.refuse(values < 0, f"expected one part, from 0 to {MOST_PARTS - 1}")
        if filled + len(values) > entities:
            problem = f"more lines than the data's {entities:,} entities ({remedy})"
            raise lines.error(entities - filled, problem)
        parts[filled : filled + len(values)] = values
        filled, last = filled + len(values), lines.numbers[-1]
    require(filled > 0, f"{path} is empty: {remedy}")
    if filled < entities:
        raise KgtrainError(
            f"{path} ends at line {last}, with parts for {filled:,} of the data's {entities:,} "
            f"entities: {remedy}"
        )
    return parts
