"""`dglke_predict` and `dglke_emb_sim`: their lists of ids, and their file of results."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from tqdm import tqdm

from kgtrain.config.spec import ENTITIES, ScoreSpec
from kgtrain.core.arrays import Floats, Ids
from kgtrain.core.atomic import new_file
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.scorer import finite
from kgtrain.data.files import map_array
from kgtrain.data.graph import Names
from kgtrain.data.name_lists import ids_of
from kgtrain.data.text_files import read_lines
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.inference.loaders import open_model, read_names
from kgtrain.inference.ranks import top_k
from kgtrain.kernels.scan import Scan, exactly

_GROUPS = {"batch_head": 0, "batch_rel": 1, "batch_tail": 2, "batch_left": 0}  # by --exec_mode


def predict(flags: argparse.Namespace) -> None:
    needs_names = flags.raw_data and not (flags.entity_mfile and flags.rel_mfile)
    model = open_model(flags.model_path, {}, is_named=needs_names)
    for head in model.settings.heads:
        remedy = "ask it with `kgtrain predict`"
        require(head.has_embeddings, f"the model has a {head.name} head: {remedy}")
    model.settings.require_function()
    model.verify()

    def axis(flag: str, own: Sequence[str]) -> tuple[int, Sequence[str] | None]:
        names = _mapped_names(flags, flag, len(own))
        return len(own), own if names is None and flags.raw_data else names

    ends = axis("entity_mfile", model.graph.entities)
    relations = axis("rel_mfile", model.graph.relations)
    axes = _with_lists(flags, [Axis("head", *ends), Axis("rel", *relations), Axis("tail", *ends)])
    grouped, is_raw = _GROUPS.get(flags.exec_mode), flags.score_func == "none"
    column = 2 - grouped if grouped in (0, 2) else 0 if len(axes[0]) > len(axes[2]) else 2
    name = model.settings.model_name
    require(not model.settings.score.is_one_way, f"DGL-KE has no {name}: use `kgtrain predict`")
    # With inverse relations, the format alone says which of a relation's two rows is asked.
    is_turned = model.settings.inverse_relations and flags.format in ("*_r_t", "*_*_t")
    count = len(model.graph.relations)
    own, order = slice(count * is_turned, count * (1 + is_turned)), -1 if is_turned else 1
    tables = {name: rows if name == ENTITIES else rows[own] for name, rows in model.arrays.items()}
    spec = replace(ScoreSpec.of(model.settings), inverse=False)
    scorer = LinkScorer(replace(spec, offset=0.0) if is_raw else spec, tables)
    asked = 2 - column if is_turned else column
    _write_best(
        flags,
        axes,
        column,
        lambda ids, candidates: scorer.scores(asked, ids[:, ::order].astype(np.int32), candidates),
        lambda ids: scorer.exact(ids[:, ::order].astype(np.int32)),
        lambda scores: scores if is_raw else -np.logaddexp(np.float32(0), -scores),
    )


def compare(flags: argparse.Namespace) -> None:
    require(bool(flags.mfile or not flags.raw_data), "--raw_data needs --mfile")
    rows, measure = map_array(flags.emb_file), flags.sim_func
    is_table = rows.ndim == 2 and rows.size and rows.dtype.kind == "f"
    require(is_table, f"{flags.emb_file} is no table of floats: it has {rows.dtype} {rows.shape}")
    scan = Scan(rows := np.asarray(rows, np.float32), measure)
    names = _mapped_names(flags, "mfile", len(rows))
    axes = _with_lists(flags, [Axis(title, len(rows), names) for title in ("left", "right")])
    column = int(flags.exec_mode == "batch_left" or len(axes[1]) >= len(axes[0]))

    def exact(ids: np.ndarray) -> np.ndarray:
        parts = np.array_split(ids, 1 + ids.size * rows.shape[1] // 2**20)
        scores = [exactly(measure, rows[part[:, 0]], rows[part[:, 1]]) for part in parts]
        return finite(np.concatenate(scores, dtype=np.float32))

    def scores(ids: Ids, candidates: Ids | None) -> Floats:
        return finite(scan.scores(rows[ids[:, 1 - column]], candidates))

    _write_best(flags, axes, column, scores, exact)


@dataclass(frozen=True)
class Axis:
    """One part of the format."""

    title: str
    count: int  # of the table's rows
    names: Names | None  # under --raw_data
    ids: Ids | None = None  # if it has a list

    def __len__(self) -> int:
        return self.count if self.ids is None else len(self.ids)

    def at(self, places: Ids) -> Ids:
        return places if self.ids is None else self.ids[places]


def _mapped_names(flags: argparse.Namespace, flag: str, count: int) -> Names | None:
    if (path := getattr(flags, flag)) is None:
        return None
    if not flags.raw_data:
        log.warning(f"--{flag} has no effect without --raw_data")
        return None
    names = read_names(path, None)
    require(len(names) == count, f"{path} has {len(names):,} names, and the table {count:,} rows")
    return names


def _with_lists(flags: argparse.Namespace, axes: Sequence[Axis]) -> list[Axis]:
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


def _listed(path: Path, axis: Axis) -> Ids:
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


def _write_best(
    flags: argparse.Namespace,
    axes: Sequence[Axis],
    column: int,
    scan: Callable[[Ids, Ids | None], Floats],
    exact: Callable[[Ids], Floats],
    shown: Callable[[Floats], Floats] = lambda scores: scores,
) -> None:
    """The best combinations for each item of the axis that --exec_mode groups by, or of all.

    Both functions take (m, axes) ids. `scan` puts each of some candidates, or of all, in the place
    of the axis `column`, unless --exec_mode zips the lists.
    """
    grouped = _GROUPS.get(flags.exec_mode)
    scanned = None if flags.exec_mode in ("triplet_wise", "pairwise") else column
    others = sorted({*range(len(axes))} - {scanned}, key=lambda k: (k != grouped, -k))
    sizes = [len(axes[k]) for k in others]
    if scanned is None:
        lengths = ", ".join(f"{len(axis):,}" for axis in axes)
        require(len({*sizes}) == 1, f"{flags.exec_mode} needs lists of one length, not {lengths}")
    shape = (sizes[0], 1) if scanned is None else (int(np.prod(sizes)), len(axes[scanned]))

    def ids_at(queries: Ids, candidates: Ids | None) -> Ids:
        ids = np.zeros((len(queries), len(axes)), np.int64)
        places = [queries] * len(axes) if scanned is None else np.unravel_index(queries, sizes)
        for k, own in zip(others, places, strict=True):
            ids[:, k] = axes[k].at(own)
        if scanned is not None and candidates is not None:
            ids[:, scanned] = axes[scanned].at(candidates)
        return ids

    def scores_of(queries: Ids) -> Floats:
        bar.update(len(queries) * shape[1])
        ids = ids_at(queries, None)
        return exact(ids)[:, None] if scanned is None else scan(ids, axes[scanned].ids)

    group = shape[0] if grouped is None else shape[0] // sizes[0]
    found = top_k(shape, group, flags.topK, scores_of, lambda q, c: exact(ids_at(q, c)))
    is_seen = sys.stderr.isatty()
    with tqdm(total=shape[0] * shape[1], unit="", unit_scale=True, disable=not is_seen) as bar:
        _write(flags.output, axes, ((ids_at(*f[:2]), shown(f.scores)) for f in found))
    print(f"Inference Done\nThe result is saved in {flags.output}")


def _write(path: Path, axes: Sequence[Axis], blocks: Iterable[tuple[Ids, Floats]]) -> None:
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
