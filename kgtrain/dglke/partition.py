"""`dglke_partition`."""

from collections.abc import Sequence
from pathlib import Path

from kgtrain.cli.entry import command
from kgtrain.cli.partition import check_request, partition, print_report
from kgtrain.config.reading import METHODS
from kgtrain.core.errors import log, require
from kgtrain.dglke.flags import DataParser, check_data, read_data

_METHOD_HELP = (
    "how entities are split: metis or random. To split by relation, train with --rel_part [metis]"
)


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_partition"):
        parser = DataParser(
            "dglke_partition",
            "Split the training graph, with DGL-KE's flags, into DATA_PATH/DATASET/partition_<i>/.",
            "--dataset FB15k -k 4",
        )
        parser.added = ("method", "seed")
        add = parser.add_argument
        add("-k", "--num-parts", metavar="K", type=int, required=True, help="how many parts")
        add("--method", choices=METHODS, default="metis", metavar="NAME", help=_METHOD_HELP)
        add("--seed", metavar="N", type=int, default=0, help="of the split [0]")
        flags = parser.parse_args(argv)
        check_data(flags)
        require(
            flags.method != "relation",
            "DGL-KE's partition files place entities, and cannot place relations: train with "
            "--rel_part, which needs no partition, or use `kgtrain partition --method relation`",
        )
        check_request(flags.method, flags.num_parts, flags.seed, "--num-parts")
        from kgtrain.dglke.partition_files import earlier_parts, save_parts

        folder, parts = Path(flags.data_path, flags.dataset), flags.num_parts
        earlier = earlier_parts(folder)
        graph, _ = read_data(flags, weighted=False)
        placement, report = partition(graph, flags.method, parts, flags.seed, by_entity=True)
        save_parts(folder, graph, placement)
        print_report(report)
        replaced = f", in place of {len(earlier):,} earlier parts" if earlier else ""
        log.info(f"Wrote {folder / 'partition_0'} to partition_{parts - 1}{replaced}.")
