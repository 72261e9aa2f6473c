"""`dglke_partition`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from kgtrain.cli.entry import command
from kgtrain.cli.partition import announce, check_request, print_report
from kgtrain.core.errors import log, require
from kgtrain.data.partition_methods import METHODS
from kgtrain.dglke.flags import DataParser, check_data, read_data


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_partition"):
        parser = DataParser(
            "dglke_partition",
            "Split the training graph, with DGL-KE's flags, into DATA_PATH/DATASET/partition_<i>/.",
            "--dataset FB15k -k 4",
        )
        parser.added = ("method", "seed")
        parser.add_argument(
            "-k", "--num-parts", metavar="K", type=int, required=True, help="how many parts"
        )
        parser.add_argument(
            "--method",
            choices=METHODS,
            default="metis",
            metavar="NAME",
            help="how entities are split: metis or random. To split by relation, train with "
            "--rel_part [metis]",
        )
        parser.add_argument("--seed", metavar="N", type=int, default=0, help="of the split [0]")
        flags = parser.parse_args(argv)
        check_data(flags)
        require(
            flags.method != "relation",
            "DGL-KE's partition files place entities, and cannot place relations: train with "
            "--rel_part, which needs no partition, or use `kgtrain partition --method relation`",
        )
        check_request(flags.method, flags.num_parts, flags.seed, "--num-parts")
        _run(flags)


def _run(flags: argparse.Namespace) -> None:
    from kgtrain.data.partitions import measure, partition_randomly, place, place_by_tail
    from kgtrain.dglke.partition_files import earlier_parts, save_parts

    folder, parts = Path(flags.data_path, flags.dataset), flags.num_parts
    earlier = earlier_parts(folder)
    graph, _ = read_data(flags, weighted=False)
    announce(graph, flags.method, parts)
    if flags.method == "metis":
        placement = place(graph, "metis", parts, flags.seed)
    else:  # the book has only entities, so it is they that are dealt
        owners = partition_randomly(len(graph.entities), parts, flags.seed)
        placement = place_by_tail(graph, owners, parts)
    save_parts(folder, graph, placement)
    print_report(measure(graph, placement))
    replaced = f", in place of {len(earlier):,} earlier parts" if earlier else ""
    log.info(f"Wrote {folder / 'partition_0'} to partition_{parts - 1}{replaced}.")
