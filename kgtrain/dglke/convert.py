"""`dglke_convert`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from kgtrain.cli.entry import command
from kgtrain.cli.flags import introduction
from kgtrain.core.errors import log, require
from kgtrain.dglke.flags import check_data, data_paths, read_data


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_convert"):
        about = introduction(
            "Turn triples of names into triples of ids, with DGL-KE's flags. The mappings go to "
            "--data_path, as entities.tsv and relations.tsv.",
            "dglke_convert --data_path folder --data_files train.tsv valid.tsv test.tsv",
        )
        parser = argparse.ArgumentParser("dglke_convert", **about)
        add = parser.add_argument
        add("--data_path", default="data", help="the data folder [data]")
        add("--data_files", nargs="+", required=True, help="train [valid test]")
        add("--delimiter", default="\t", help="between the columns [a tab]")
        text = "raw_udd_XYZ, where XYZ orders h, r and t [raw_udd_hrt]"
        add("--input_format", dest="format", default="raw_udd_hrt", help=text)
        add("--output_format", metavar="FORMAT", default="udd_hrt", help="udd_XYZ [udd_hrt]")
        add("--output_path", default="data", help="for SPLIT_output.txt [data]")
        parser.set_defaults(dataset="")
        flags = parser.parse_args(argv)
        check_data(flags)
        _check_format("--input_format", flags.format, "raw_udd")
        _check_format("--output_format", flags.output_format, "udd")
        _convert(flags)


def _check_format(flag: str, value: str, kind: str) -> None:
    is_valid = value[:-3] == f"{kind}_" and {*value[-3:]} == {*"hrt"}
    require(is_valid, f"{flag} {value} is not {kind}_XYZ, where XYZ is an order of h, r and t")


def _convert(flags: argparse.Namespace) -> None:
    from kgtrain.core.atomic import new_files
    from kgtrain.core.files import writing
    from kgtrain.data.writing import in_blocks, write_rows
    from kgtrain.dglke.outputs import copy_to_data, write_mappings

    graph, _ = read_data(flags, weighted=False)
    folder = Path(flags.output_path)
    targets = {split: folder / f"{split}_output.txt" for split in graph.splits}
    read = {path.resolve() for path in data_paths(flags)}
    for target in targets.values():
        require(
            target.resolve() not in read, f"{target} is one of --data_files: change --output_path"
        )
    with new_files(folder) as new:
        for split, triples in graph.splits.items():
            columns = (triples[:, "hrt".index(letter)] for letter in flags.output_format[-3:])
            write_rows(new / targets[split].name, in_blocks(*columns), flags.delimiter)
        for path in write_mappings(new, graph, flags.delimiter):
            with writing(Path(flags.data_path, path.name)):
                copy_to_data(path, flags)
            path.unlink()
    for split, target in targets.items():
        log.info(f"Wrote {len(graph.splits[split]):,} triples to {target}.")
