"""The commands about data: `stats`, `split` and `partition`."""

import filecmp
import json
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.reading import FILES, MOST_PARTS, TEXTS, Weights
from kgtrain.core import atomic
from kgtrain.core.arrays import Floats, joined
from kgtrain.core.errors import log, require
from kgtrain.data.folders import named_files, split_parts
from kgtrain.data.graph import SPLITS, Graph, Texts
from kgtrain.data.holdout import first_occurrences, held_out, without
from kgtrain.data.loading import load_data
from kgtrain.data.name_lists import ids_of
from kgtrain.data.partition_folder import check_free, partition_method, save_partition
from kgtrain.data.partitions import (
    Partitioning,
    PartitionReport,
    measure,
    partition_randomly,
    place,
    place_by_tail,
    require_metis,
)
from kgtrain.data.sources import is_path, source_files, with_other_files
from kgtrain.data.statistics import statistics
from kgtrain.data.writing import write_data_folder, write_texts

_MOST_LISTED = 10
_ROWS = {
    "triples": "Triples",
    "duplicates": "Duplicates",
    "loops": "Loops",
    "also_in_train": "Also in train",
    "also_in_valid": "Also in valid",
    "reversed_in_train": "Reversed in train",
    "with_unseen_names": "With a name not in train",
    "unseen_entities": "Entities not in train",
}


def _load(arguments: Namespace) -> Graph:
    """With any weights, which these commands keep."""
    is_weighted = arguments.has_edge_importance or arguments.weight_column is not None
    weights = Weights.READ if is_weighted else Weights.REFUSED
    return load_data(arguments.data, arguments.reading, weights)


def _load_with_texts(arguments: Namespace) -> tuple[Graph, Mapping[str, Texts]]:
    """For a command that writes another data folder."""
    graph = _load(arguments)
    if is_path(arguments.data):
        graph = with_other_files(graph, Path(arguments.data), arguments.reading, is_for_model=False)
    return graph, graph.texts


def data_files(source: str | None) -> list[Path]:
    """Those that DATA stands for on this host."""
    if source is None or not is_path(source):
        return []
    return (
        sorted(path.glob("*.*")) if partition_method(path := Path(source)) else source_files(source)
    )


def stats(arguments: Namespace) -> None:
    found = statistics(_load(arguments))
    print(json.dumps(found) if arguments.json else "\n".join(_stats_lines(found)))


def _stats_lines(found: Mapping[str, Any]) -> Iterator[str]:
    """Names are given by `repr`, so that none can steer a terminal."""
    splits, types, inverses = found["splits"], [*found["types"].items()], found["inverses"]
    yield f"{found['entities']:,} entities, {found['relations']:,} relations"
    if types:
        listed = ", ".join(f"{count:,} {name!r}" for name, count in types[:_MOST_LISTED])
        yield f"{len(types):,} types: {listed}{', ...' * (len(types) > _MOST_LISTED)}"
    yield "\n" + " " * 24 + "".join(f"{split:>13}" for split in splits)
    for key, title in _ROWS.items():
        cells = [f"{each[key]:,}" if key in each else "" for each in splits.values()]
        if any(cells):
            yield (f"{title:<24}" + "".join(f"{cell:>13}" for cell in cells)).rstrip()
    columns = "min", "median", "mean", "p99", "max"
    yield f"\n{'Training triples of':<24}" + "".join(f"{column:>10}" for column in columns)
    for key, title in {"degrees": "an entity (its degree)", "relation_sizes": "a relation"}.items():
        numbers = "".join(f"{found[key][column]:>10,}" for column in columns)
        yield f"{title:<24}{numbers}  {found[key]['largest']!r}"
    mirrored = {row["relation"] for row in inverses}
    yield f"\nRelations that have an inverse, or are symmetric: {len(mirrored):,}"
    for row in inverses[:_MOST_LISTED]:
        mirror = "itself" if row["inverse"] == row["relation"] else repr(row["inverse"])
        leak = f", which gives away {row['test_triples']:,} test triples" * ("test" in splits)
        yield f"  {row['relation']!r}: {row['share']:.0%} reversed under {mirror}{leak}"
    if len(inverses) > _MOST_LISTED:
        yield "  ... --json lists them all."
    if (test := splits.get("test")) and (count := test["reversed_in_train"]):
        yield (
            f"{count / test['triples']:.0%} of the test triples can be answered by turning a "
            "training triple round."
        )


def split(arguments: Namespace) -> None:
    shares = {"valid": arguments.valid_size, "test": arguments.test_size}
    for split, share in shares.items():
        is_valid = 0 <= share < 1 or (share >= 1 and share.is_integer())
        require(is_valid, f"--{split}_size must be a share below 1 or a whole number, not {share}")
    require(any(shares.values()), "--valid_size and --test_size are 0, which holds nothing out")
    require(arguments.seed >= 0, f"--seed must be at least 0, not {arguments.seed}")
    _in_the_way(arguments, ())
    graph, texts = _load_with_texts(arguments)
    graph = _pooled(graph)
    if graph.false_triples:
        log.warning("the false triples are not written, since they belong to the old splits")
    train = graph.splits["train"]
    is_asked = np.full(len(graph.relations), not (names := arguments.eval_relations))
    if names:
        is_asked[ids_of(names, graph.relations, "the data has no relation")] = True
    firsts = first_occurrences(graph, train)
    drawn = firsts[is_asked[train[firsts, 1]]]
    count = len(drawn)  # a repeated triple counts once
    sizes = {s: max(1, round(x * count if x < 1 else x)) for s, x in shares.items() if x}
    wanted = sum(sizes.values())
    require(wanted < count, f"--valid_size and --test_size ask for {wanted:,} of {count:,} triples")

    held = held_out(graph, sizes, arguments.seed, drawn)
    gone, why = np.concatenate([*held.values()]), "since each name must stay in training"
    require(all(map(len, held.values())), f"too few triples can be held out, {why}")
    if (distinct := np.isin(gone, firsts).sum()) < wanted:
        log.warning(f"only {distinct:,} of {wanted:,} triples can be held out, {why}")
    if others := np.sum(~is_asked[train[gone, 1]]):
        log.warning(f"{others:,} triples of inverse relations go with those that they mirror")
    splits = {"train": without(train, gone)} | {split: train[at] for split, at in held.items()}
    weights = {}
    if graph.weights is not None:
        weights = {split: graph.weights[at] for split, at in held.items()}
        weights["train"] = np.delete(graph.weights, gone)
    _save(arguments, replace(graph, splits=splits), weights, texts)
    for split, triples in splits.items():
        print(f"{split:<5} {len(triples):>12,}")
    if len(firsts) < len(train):
        counts = (f"{np.isin(at, firsts).sum():,} {split}" for split, at in held.items())
        log.info(f"Some triples repeat. The distinct ones held out are {' and '.join(counts)}.")
    flag = " --has_edge_importance" * bool(weights)
    log.info(f"Wrote {arguments.output}, which `kgtrain train{flag}` takes as DATA.")


def _pooled(graph: Graph) -> Graph:
    if len(graph.splits) == 1:
        return graph
    require(graph.weights is None, "only the training triples have weights: split one file")
    log.info(f"The splits are pooled: {', '.join(graph.splits)}.")
    return replace(graph, splits={"train": joined(graph.splits.values())})


def _in_the_way(arguments: Namespace, written: Collection[str]) -> dict[str, Path]:
    """By kind, the folder's splits, and those of its other files whose kind is to be `written`."""
    folder = arguments.output
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file: choose another --output")
    earlier = named_files(folder, (*SPLITS, *FILES, *TEXTS)) if folder.exists() else {}
    for kind, parts in split_parts(folder).items() if folder.exists() else ():
        is_ours = kind in earlier or parts.root.is_relative_to(folder / "data")
        require(is_ours, f"{folder} holds the parts of a {kind} split: choose another --output")
    earlier = {kind: path for kind, path in earlier.items() if kind in (*SPLITS, *written)}
    inputs = [*data_files(arguments.data), *(getattr(arguments, name) for name in FILES)]
    read = {Path(path).resolve() for path in inputs if path}
    for path in earlier.values():
        require(path.resolve() not in read, f"{path} is to be read: choose another --output")
        require(path.suffix == ".tsv", f"{folder} holds {path.name}: choose another --output")
        require(arguments.overwrite, f"{folder} holds {path.name}: replace it with --overwrite")
    return earlier


def _save(
    arguments: Namespace,
    graph: Graph,
    weights: dict[str, Floats],
    texts: Mapping[str, Texts],
) -> None:
    """--overwrite is for splits that get a successor. Any other file that must go is backed up."""

    def removed() -> list[Path]:
        earlier = _in_the_way(arguments, [path.stem for path in new.iterdir()])
        for kind, path in earlier.items():
            is_replaced = (successor := new / path.name).exists()
            if not (is_replaced and (kind in graph.splits or filecmp.cmp(path, successor, False))):
                log.warning(f"the earlier {path} is now {atomic.keep_backup(path)}")
        return [*earlier.values()]

    with atomic.new_files(arguments.output, removed) as new:
        write_data_folder(new, graph, weights)
        write_texts(new, texts)


def partition(arguments: Namespace) -> None:
    method, parts, seed = arguments.method, arguments.num_parts, arguments.seed or 0
    check_request(method, parts, seed, "--num_parts")
    if arguments.seed is not None and method != "metis":
        log.warning(f"with --method {method}, --seed only sets the report: training draws its own")

    check_free(arguments.output, arguments.overwrite)
    graph, texts = _load_with_texts(arguments)
    placement, report = place_graph(graph, method, parts, seed)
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
        require_metis()


def place_graph(
    graph: Graph, method: str, parts: int, seed: int, by_entity: bool = False
) -> tuple[Partitioning, PartitionReport]:
    """`by_entity`: at random too, it is the entities that are placed, and edges follow them."""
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


def print_report(report: PartitionReport) -> None:
    rows = [("part", "entities", "edges")]
    for part, (entities, edges) in enumerate(zip(report.entities, report.edges, strict=True)):
        rows.append((str(part), f"{entities:,}", f"{edges:,}"))
    rows.append(("largest / mean", f"{report.entity_balance:.3f}", f"{report.edge_balance:.3f}"))
    for row in rows:
        print("{:<14} {:>13} {:>13}".format(*row))
    print(f"entity cut     {report.entity_cut:.1%} of heads and tails are not on their edge's part")
    print(f"relation cut   {report.relation_cut:.1%} of relations are not on their edge's part")
