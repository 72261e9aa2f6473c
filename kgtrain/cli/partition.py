"""`kgtrain partition`."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kgtrain.cli.flags import add_data_flags, load_texts, load_whole
from kgtrain.config.reading import METHODS, MOST_PARTS
from kgtrain.core.errors import log, require

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.data.partitions import Partitioning, PartitionReport

SUMMARY = "split a graph for sharded training, and report balance and cut"
USAGE = "%(prog)s DATA --num_parts K --output DIR [flags]"
EXAMPLES = "kgtrain partition sample --num_parts 4 --output parts/sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="as for train, or a partition folder")
    add("--num_parts", metavar="K", type=int, required=True, help="how many parts")
    add("--output", metavar="DIR", type=Path, required=True, help="the partition folder")
    text = "deal edges at random, keep relations whole, or keep neighbours together [random]"
    add("--method", choices=METHODS, default="random", help=text)
    add("--seed", metavar="N", type=int, help="seed of the partition [0]")
    add("--overwrite", action="store_true", help="replace a partition folder that is there")
    add_data_flags(parser, has_weights=True)


def run(arguments: argparse.Namespace) -> None:
    method, parts, seed = arguments.method, arguments.num_parts, arguments.seed or 0
    check_request(method, parts, seed, "--num_parts")
    if arguments.seed is not None and method != "metis":
        log.warning(f"with --method {method}, --seed only sets the report: training deals its own")

    from kgtrain.data.partition_folder import check_free, save_partition

    check_free(arguments.output, arguments.overwrite)
    graph, texts = load_whole(arguments), load_texts(arguments)
    placement, report = partition(graph, method, parts, seed)
    graph = replace(graph, parts=placement.entities if method == "metis" else None)
    description = {"method": method, "num_parts": parts, "seed": seed, "report": asdict(report)}
    save_partition(arguments.output, graph, texts, description, arguments.overwrite)
    print_report(report)
    log.info(f"Wrote {arguments.output}, which `kgtrain train` takes as DATA.")


def check_request(method: str, parts: int, seed: int, flag: str) -> None:
    """Refuse what can be refused before the data is read."""
    require(1 <= parts <= MOST_PARTS, f"{flag} must be from 1 to {MOST_PARTS}, not {parts}")
    require(seed >= 0, f"--seed must be at least 0, not {seed}")
    if method == "metis":
        from kgtrain.data.partitions import require_metis

        require_metis()


def partition(
    graph: "Graph", method: str, parts: int, seed: int, by_entity: bool = False
) -> tuple["Partitioning", "PartitionReport"]:
    """`by_entity`: at random too, it is the entities that are placed, and edges follow them."""
    from kgtrain.data.partitions import measure, partition_randomly, place, place_by_tail

    log.info(
        f"Placing {len(graph.entities):,} entities, {len(graph.relations):,} relations and "
        f"{len(graph.splits['train']):,} training triples (method: {method}, parts: {parts:,})."
    )
    if by_entity and method == "random":
        owners = partition_randomly(len(graph.entities), parts, seed)
        placement = place_by_tail(graph, owners, parts)
    else:
        placement = place(graph, method, parts, seed)
    return placement, measure(graph, placement)


def print_report(report: "PartitionReport") -> None:
    rows = [("part", "entities", "edges")]
    for part, (entities, edges) in enumerate(zip(report.entities, report.edges, strict=True)):
        rows.append((str(part), f"{entities:,}", f"{edges:,}"))
    rows.append(("largest / mean", f"{report.entity_balance:.3f}", f"{report.edge_balance:.3f}"))
    for row in rows:
        print("{:<14} {:>13} {:>13}".format(*row))
    print(f"entity cut     {report.entity_cut:.1%} of heads and tails are not on their edge's part")
    print(f"relation cut   {report.relation_cut:.1%} of relations are not on their edge's part")
