"""The flags that DGL-KE's commands share, and the data that they name."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from kgtrain.cli.flags import add_flags, introduction
from kgtrain.config.sections import Section
from kgtrain.core.errors import KgtrainError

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


def data_paths(flags: argparse.Namespace) -> list[Path]:
    """Where the data would be on this host."""
    from kgtrain.data import downloads
    from kgtrain.data.graph import SPLITS

    if flags.format != "built_in":
        return [Path(flags.data_path, name) for name in flags.data_files or ()]
    name = downloads.builtin_name(flags.dataset, downloads.DGLKE_ARCHIVES) or flags.dataset
    return [Path(flags.data_path, name, f"{split}.txt") for split in SPLITS]


def read_data(flags: argparse.Namespace, weighted: bool) -> tuple["Graph", tuple[str, str]]:
    """The graph, and the names that DGL-KE records for its entity and relation mappings."""
    from kgtrain.data import downloads, mappings
    from kgtrain.data.graph import SPLITS
    from kgtrain.data.mappings import TripleLayout, read_dglke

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
    layout = TripleLayout(match[2], flags.delimiter, weighted)
    if match[1]:
        return read_dglke(files, layout), mappings.FILES
    return mappings.read_numbered((paths[0], paths[1]), files, layout), (names[0], names[1])


class DataParser(argparse.ArgumentParser):
    added: tuple[str, ...] = ADDED

    def __init__(self, name: str, description: str, example: str) -> None:
        about = introduction(description, f"{name} {example}")
        super().__init__(name, usage="%(prog)s [flags]", **about)
        data = self.add_argument_group("Data")
        data.add_argument("--data_path", default="data", help="the data folder [data]")
        data.add_argument("--dataset", default="FB15k", help="a built-in set, or a label [FB15k]")
        data.add_argument(
            "--format",
            default="built_in",
            help="built_in, raw_udd_XYZ (names) or udd_XYZ (ids), where XYZ orders h, r and t",
        )
        data.add_argument("--data_files", nargs="+", help="[entities relations] train [valid test]")
        data.add_argument("--delimiter", default="\t", help="between the columns [a tab]")

    def _get_option_tuples(self, option_string: str) -> list:  # type: ignore[type-arg]
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if match[0].dest not in self.added]


class Parser(DataParser):
    def __init__(
        self, name: str, description: str, example: str, sections: Iterable[type[Section]]
    ) -> None:
        super().__init__(name, description, example)
        add_flags(self, sections, only=OFFERED)


def check_data(flags: argparse.Namespace) -> None:
    if not flags.delimiter:
        raise KgtrainError("--delimiter cannot be empty")
    if flags.delimiter == "\\t":
        raise KgtrainError("--delimiter is a backslash and a t; for a tab, leave the flag out")
    if "/" in flags.dataset:
        raise KgtrainError(
            "--dataset is a name, and cannot hold a '/': give folders to --data_path"
        )
