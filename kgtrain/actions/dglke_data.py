"""The settings that DGL-KE's commands offer, and the data that their flags name."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from kgtrain.errors import KgtrainError

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph

# Flags that DGL-KE lacks. They must be spelled out, so they never make an old prefix ambiguous.
ADDED = (
    "seed", "precision", "fused", "hang_timeout", "sharded", "peer_timeout",
    "checkpoints", "checkpoint_seconds", "checkpoint_interval",
)  # fmt: skip
# The settings that have a flag here. The rest are for `kgtrain`.
_OFFERED = """
    model_name hidden_dim gamma double_ent double_rel loss_genre pairwise margin
    neg_adversarial_sampling adversarial_temperature regularization_coef regularization_norm
    has_edge_importance batch_size neg_sample_size neg_deg_sample lr log_interval valid
    eval_interval test rel_part async_update force_sync_interval eval_filter eval_percent
    neg_sample_size_eval batch_size_eval neg_deg_sample_eval num_proc num_thread gpu mix_cpu_gpu
"""
OFFERED = frozenset([*_OFFERED.split(), *ADDED])


def data_files(flags: argparse.Namespace) -> list[Path]:
    """Where the data would be on this host."""
    from kgtrain.data import downloads
    from kgtrain.data.graph import SPLITS

    if flags.format != "built_in":
        return [Path(flags.data_path, name) for name in flags.data_files or ()]
    name = downloads.builtin_name(flags.dataset, downloads.DGLKE_ARCHIVES) or flags.dataset
    return [Path(flags.data_path, name, f"{split}.txt") for split in SPLITS]


def load_data(flags: argparse.Namespace, weighted: bool) -> tuple["Graph", tuple[str, str]]:
    """The graph, and the names that DGL-KE records for its entity and relation mappings."""
    from kgtrain.data import downloads, mappings
    from kgtrain.data.dglke_files import Layout, read_dglke
    from kgtrain.data.graph import SPLITS

    folder, names = Path(flags.data_path), flags.data_files or []
    if flags.format == "built_in":
        if names or flags.delimiter != "\t":
            raise KgtrainError("--data_files and --delimiter need a --format, such as raw_udd_hrt")
        name = downloads.builtin_name(flags.dataset, downloads.DGLKE_ARCHIVES)
        if name is None:
            raise KgtrainError(
                f"--dataset {flags.dataset} is not one of {', '.join(downloads.DGLKE_ARCHIVES)}; "
                "for your own data, give --format and --data_files"
            )
        downloads.fetch(downloads.DGLKE_ARCHIVES[name], folder / name)
        return mappings.read_builtin(name, folder / name, weighted), mappings.builtin_mappings(name)

    match = re.fullmatch("(raw_)?udd_([hrt]{3})", flags.format)
    if not match or len(set(match[2])) < 3:
        raise KgtrainError(
            f"--format {flags.format} is not built_in, raw_udd_XYZ or udd_XYZ, "
            "where XYZ is an order of h, r and t"
        )
    mapping_count = 0 if match[1] else 2
    if len(names) - mapping_count not in (1, 3):
        lead = "" if match[1] else "entities relations "
        raise KgtrainError(f"--format {flags.format} needs --data_files {lead}train [valid test]")
    paths = [folder / name for name in names]
    files = dict(zip(SPLITS, paths[mapping_count:], strict=False))
    layout = Layout(match[2], flags.delimiter, weighted)
    if match[1]:
        return read_dglke(files, layout), mappings.FILES
    return mappings.read_numbered((paths[0], paths[1]), files, layout), (names[0], names[1])
