"""The flags that DGL-KE's commands share."""

import argparse
from collections.abc import Iterable

from kgtrain.cli.flags import add_examples, add_flags
from kgtrain.config.options import TrainSettings
from kgtrain.config.sections import Section
from kgtrain.core.errors import require
from kgtrain.core.score_models import BY_NAME

EVAL_HIDDEN_DIM = 256  # DGL-KE's default, which is not dglke_train's
# Flags that DGL-KE lacks. They must be spelled out, so they never make an old prefix ambiguous.
ADDED = (
    "seed", "precision", "fused", "hang_timeout", "sharded", "local_negatives", "peer_timeout",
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


class Parser(argparse.ArgumentParser):
    added: tuple[str, ...] = ADDED

    def __init__(
        self, name: str, description: str, example: str, sections: Iterable[type[Section]] = ()
    ) -> None:
        super().__init__(name, "%(prog)s [flags]", description)
        add_examples(self, example)
        add = self.add_argument_group("Data").add_argument
        add("--data_path", default="data", help="the data folder [data]")
        add("--dataset", default="FB15k", help="a built-in set, or a label [FB15k]")
        text = "built_in, raw_udd_XYZ (names) or udd_XYZ (ids), where XYZ orders h, r and t"
        add("--format", default="built_in", help=text)
        add("--data_files", nargs="+", help="[entities relations] train [valid test]")
        add("--delimiter", default="\t", help="between the columns [a tab]")
        add_flags(self, sections, only=OFFERED)
        if model := self._option_string_actions.get("--model_name"):  # its folders hold only tables
            model.choices = [name for name, score in BY_NAME.items() if not score.module]

    def _get_option_tuples(self, option_string: str) -> list:  # type: ignore[type-arg]
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if match[0].dest not in self.added]


def add_run_flags(parser: argparse.ArgumentParser, worker: str) -> None:
    add, steps = parser.add_argument, TrainSettings().steps
    add("--max_step", type=int, default=steps, help=f"for each {worker} [{steps}]")
    add("--save_path", default="ckpts", help="parent of the run folder [ckpts]")
    add("--no_save_emb", action="store_true", help="write no run folder")


def check_data(flags: argparse.Namespace) -> None:
    require(bool(flags.delimiter), "--delimiter cannot be empty")
    is_escaped = flags.delimiter == "\\t"
    require(not is_escaped, "--delimiter is a backslash and a t; for a tab, leave the flag out")
    remedy = "give folders to --data_path"
    require("/" not in flags.dataset, f"--dataset is a name, and cannot hold a '/': {remedy}")
