"""`dglke_emb_sim`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from kgtrain.api.predict import MEASURES
from kgtrain.cli.entry import command
from kgtrain.core.errors import require
from kgtrain.dglke.inference import Axis, make_parser, mapped_names, with_lists, write_best


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_emb_sim"):
        parser = make_parser(
            "dglke_emb_sim",
            "The most alike pairs of a table's rows, with DGL-KE's flags.",
            "--emb_file entity.npy --format 'l_*' --data_files ids.list",
            ("l_r", "l_*", "*_r", "*"),
            ("pairwise", "all", "batch_left"),
        )
        add = parser.add_argument
        add("--emb_file", type=Path, required=True, help="a .npy table")
        add("--mfile", type=Path, help="its ids and names, for --raw_data")
        add("--sim_func", choices=MEASURES, default="cosine", help="distances are negated [cosine]")
        _compare(parser.parse_args(argv))


def _compare(flags: argparse.Namespace) -> None:
    import numpy as np

    from kgtrain.core.scorer import finite
    from kgtrain.data.files import map_array
    from kgtrain.kernels.scan import Scan, exactly

    require(bool(flags.mfile or not flags.raw_data), "--raw_data needs --mfile")
    rows, measure = map_array(flags.emb_file), flags.sim_func
    is_table = rows.ndim == 2 and rows.size and rows.dtype.kind == "f"
    require(is_table, f"{flags.emb_file} is no table of floats: it has {rows.dtype} {rows.shape}")
    scan = Scan(rows := np.asarray(rows, np.float32), measure)
    names = mapped_names(flags, "mfile", len(rows))
    axes = with_lists(flags, [Axis(title, len(rows), names) for title in ("left", "right")])
    grouped = 0 if flags.exec_mode == "batch_left" else None
    column = int(grouped == 0 or len(axes[1]) >= len(axes[0]))

    def exact(ids: np.ndarray) -> np.ndarray:
        parts = np.array_split(ids, 1 + ids.size * rows.shape[1] // 2**20)
        scores = [exactly(measure, rows[part[:, 0]], rows[part[:, 1]]) for part in parts]
        return finite(np.concatenate(scores, dtype=np.float32))

    write_best(
        flags,
        axes,
        grouped,
        None if flags.exec_mode == "pairwise" else column,
        lambda ids, candidates: finite(scan.scores(rows[ids[:, 1 - column]], candidates)),
        exact,
    )
