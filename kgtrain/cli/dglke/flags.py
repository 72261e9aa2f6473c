"""The flags that DGL-KE's commands share."""

import argparse
from collections.abc import Iterable

from kgtrain.actions.dglke_data import ADDED, OFFERED
from kgtrain.cli.flags import add_flags, introduction
from kgtrain.errors import KgtrainError
from kgtrain.sections import Section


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
