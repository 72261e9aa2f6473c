"""What `dglke_predict` and `dglke_emb_sim` share: their lists, and their file of results."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kgtrain.cli.flags import introduction
from kgtrain.core.errors import KgtrainError, log, require

if TYPE_CHECKING:
    from kgtrain.core.arrays import Floats, Ids
    from kgtrain.data.graph import Names


def make_parser(
    name: str, description: str, example: str, formats: Sequence[str], modes: Sequence[str]
) -> argparse.ArgumentParser:
    about = introduction(description, f"{name} {example}")
    parser = argparse.ArgumentParser(name, usage="%(prog)s [flags]", **about)
    add = parser.add_argument
    add("--format", choices=formats, required=True, help="which parts have a list; * is all")
    add("--data_files", nargs="+", default=[], type=Path, help="the lists, with an item a line")
    add("--raw_data", action="store_true", help="the lists and the output have names, not ids")
    add("--exec_mode", choices=modes, default="all", help="how they are combined and grouped [all]")
    add("--topK", type=int, default=10, help="rows for each group [10]")
    add("--output", type=Path, default=Path("result.tsv"), help="is overwritten [result.tsv]")
    add("--gpu", type=int, default=-1, help="has no effect: the CPU does this")
    return parser


@dataclass(frozen=True)
class Axis:
    """One part of the format."""

    title: str
    count: int  # of the table's rows
    names: "Names | None"  # under --raw_data
    ids: "Ids | None" = None  # if it has a list

    def __len__(self) -> int:
        return self.count if self.ids is None else len(self.ids)

    def at(self, places: "Ids") -> "Ids":
        return places if self.ids is None else self.ids[places]


def mapped_names(flags: argparse.Namespace, flag: str, count: int) -> "Names | None":
    from kgtrain.inference.loaders import read_names

    if (path := getattr(flags, flag)) is None:
        return None
    if not flags.raw_data:
        log.warning(f"--{flag} has no effect without --raw_data")
        return None
    names = read_names(path, None)
    require(len(names) == count, f"{path} has {len(names):,} names, and the table {count:,} rows")
    return names


def with_lists(flags: argparse.Namespace, axes: Sequence[Axis]) -> list[Axis]:
    require(0 < flags.topK < 2**31, f"--topK must be 1 or more, not {flags.topK}")
    if flags.gpu >= 0:
        log.warning("--gpu has no effect: the CPU does this")
    letters = [*flags.format.split("_"), "*"][: len(axes)]
    wanted = len(letters) - letters.count("*")
    require(
        len(flags.data_files) == wanted,
        f"--format {flags.format} takes {wanted} --data_files, not {len(flags.data_files)}",
    )
    paths = iter(flags.data_files)
    pairs = zip(axes, letters, strict=True)
    return [a if letter == "*" else replace(a, ids=_listed(next(paths), a)) for a, letter in pairs]


def _listed(path: Path, axis: Axis) -> "Ids":
    import numpy as np
    import pyarrow.compute as pc

    from kgtrain.data.name_lists import ids_of
    from kgtrain.data.tables import read_lines

    blocks = []
    for lines in read_lines(path):
        items = pc.utf8_trim_whitespace(lines.text)
        if axis.names is not None:
            blocks.append(ids_of(items.to_pylist(), axis.names, f"{path}: the mapping has no"))
            continue
        ids = pc.if_else(pc.match_substring_regex(items, r"^[0-9]{1,18}$"), items, "-1")
        blocks.append(ids := ids.cast("int64").to_numpy())
        lines.refuse(
            (ids < 0) | (ids >= axis.count),
            f"expected an id from 0 to {axis.count - 1}; for names, add --raw_data",
        )
    require(bool(blocks), f"{path} is empty")
    return np.concatenate(blocks)


def write_best(
    flags: argparse.Namespace,
    axes: Sequence[Axis],
    grouped: int | None,
    scanned: int | None,
    scan: Callable[["Ids", "Ids | None"], "Floats"],
    exact: Callable[["Ids"], "Floats"],
    shown: Callable[["Floats"], "Floats"] = lambda scores: scores,
) -> None:
    """The best combinations for each item of the `grouped` axis, or of all.

    Both functions take (m, axes) ids. `scan` puts each of some candidates, or of all, in the place
    of the `scanned` axis. With none, the lists are zipped.
    """
    import numpy as np
    from tqdm import tqdm

    from kgtrain.inference.ranks import top_k

    others = sorted({*range(len(axes))} - {scanned}, key=lambda k: (k != grouped, -k))
    sizes = [len(axes[k]) for k in others]
    if scanned is None:
        lengths = ", ".join(f"{len(axis):,}" for axis in axes)
        require(len({*sizes}) == 1, f"{flags.exec_mode} needs lists of one length, not {lengths}")
    shape = (sizes[0], 1) if scanned is None else (int(np.prod(sizes)), len(axes[scanned]))

    def ids_at(queries: "Ids", candidates: "Ids | None") -> "Ids":
        ids = np.zeros((len(queries), len(axes)), np.int64)
        places = [queries] * len(axes) if scanned is None else np.unravel_index(queries, sizes)
        for k, own in zip(others, places, strict=True):
            ids[:, k] = axes[k].at(own)
        if scanned is not None and candidates is not None:
            ids[:, scanned] = axes[scanned].at(candidates)
        return ids

    def scores_of(queries: "Ids") -> "Floats":
        bar.update(len(queries) * shape[1])
        ids = ids_at(queries, None)
        return exact(ids)[:, None] if scanned is None else scan(ids, axes[scanned].ids)

    group = shape[0] if grouped is None else shape[0] // sizes[0]
    found = top_k(shape, group, flags.topK, scores_of, lambda q, c: exact(ids_at(q, c)))
    is_seen = sys.stderr.isatty()
    with tqdm(total=shape[0] * shape[1], unit="", unit_scale=True, disable=not is_seen) as bar:
        _write(flags.output, axes, ((ids_at(*f[:2]), shown(f.scores)) for f in found))
    print(f"Inference Done\nThe result is saved in {flags.output}")


def _write(path: Path, axes: Sequence[Axis], blocks: Iterable[tuple["Ids", "Floats"]]) -> None:
    from kgtrain.core.atomic import new_file

    with new_file(path) as new, open(new, "wb") as file:
        file.write("\t".join([*(axis.title for axis in axes), "score\n"]).encode())
        for ids, scores in blocks:
            columns = [
                own.tolist() if axis.names is None else axis.names.take(own).to_pylist()
                for axis, own in zip(axes, ids.T, strict=True)
            ]
            for row in zip(*columns, scores.tolist(), strict=True):
                if (line := "\t".join(map(str, row))).count("\t") > len(axes):
                    raise KgtrainError(f"a name has a tab, so drop --raw_data for ids: {row!r}")
                file.write(line.encode() + b"\n")
