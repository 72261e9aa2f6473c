"""`kgtrain split`."""

import argparse
import filecmp
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kgtrain.cli.flags import add_data_flags, data_files, load_texts, load_whole
from kgtrain.core.errors import log, require

if TYPE_CHECKING:
    from kgtrain.core.arrays import Floats, Ids
    from kgtrain.data.graph import Graph
    from kgtrain.data.writing import Texts

SUMMARY = "cut a file of triples into training, validation and test splits"
USAGE = "%(prog)s FILE --output DIR [flags]"
EXAMPLES = "kgtrain split edges.csv --output data/mine --eval_relations treats"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="FILE", help="the triples; the splits of other DATA are pooled")
    add("--output", metavar="DIR", type=Path, required=True, help="the data folder")
    for split in ("valid", "test"):
        text = f"the {split} split's share of the triples, or from 1 on its size [0.1]"
        add(f"--{split}_size", metavar="X", type=float, default=0.1, help=text)
    text = "hold out only these, and count shares of them"
    add("--eval_relations", metavar="NAME", nargs="+", help=text)
    add("--seed", metavar="N", type=int, default=0, help="of the choice [0]")
    add("--overwrite", action="store_true", help="replace splits that are there")
    add_data_flags(parser, has_weights=True)


def run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from kgtrain.data.holdout import first_occurrences, held_out, without

    shares = {"valid": arguments.valid_size, "test": arguments.test_size}
    for split, share in shares.items():
        is_valid = 0 <= share < 1 or (share >= 1 and share.is_integer())
        require(is_valid, f"--{split}_size must be a share below 1 or a whole number, not {share}")
    require(any(shares.values()), "--valid_size and --test_size are 0, which holds nothing out")
    require(arguments.seed >= 0, f"--seed must be at least 0, not {arguments.seed}")
    _in_the_way(arguments, ())
    graph, texts = _pooled(load_whole(arguments)), load_texts(arguments)
    train = graph.splits["train"]
    among = _positions(graph, arguments.eval_relations) if arguments.eval_relations else None
    firsts = first_occurrences(graph, train)
    drawn = firsts if among is None else np.intersect1d(firsts, among)
    count = len(drawn)  # a repeated triple counts once
    sizes = {s: max(1, round(x * count if x < 1 else x)) for s, x in shares.items() if x}
    wanted = sum(sizes.values())
    require(wanted < count, f"--valid_size and --test_size ask for {wanted:,} of {count:,} triples")

    held = held_out(graph, sizes, arguments.seed, drawn)
    gone, why = np.concatenate([*held.values()]), "since each name must stay in training"
    require(all(map(len, held.values())), f"too few triples can be held out, {why}")
    if (distinct := np.isin(gone, firsts).sum()) < wanted:
        log.warning(f"only {distinct:,} of {wanted:,} triples can be held out, {why}")
    if among is not None and (others := np.sum(~np.isin(gone, among))):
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


def _pooled(graph: "Graph") -> "Graph":
    from kgtrain.core.arrays import joined

    if len(graph.splits) == 1:
        return graph
    require(graph.weights is None, "only the training triples have weights: split one file")
    log.info(f"The splits are pooled: {', '.join(graph.splits)}.")
    return replace(graph, splits={"train": joined(graph.splits.values())})


def _positions(graph: "Graph", relations: Sequence[str]) -> "Ids":
    import numpy as np

    from kgtrain.data.name_lists import ids_of

    ids = ids_of(relations, graph.relations, "the data has no relation")
    return np.flatnonzero(np.isin(graph.splits["train"][:, 1], ids))


def _in_the_way(arguments: argparse.Namespace, written: Collection[str]) -> dict[str, Path]:
    """By kind, the folder's splits, and those of its other files whose kind is to be `written`."""
    from kgtrain.data.graph import SPLITS
    from kgtrain.data.sources import folder_files, text_files

    folder = arguments.output
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file: choose another --output")
    earlier = folder_files(folder) | text_files(folder) if folder.exists() else {}
    earlier = {kind: path for kind, path in earlier.items() if kind in (*SPLITS, *written)}
    inputs = [*data_files(arguments.data), arguments.entity_types, arguments.entity_labels]
    read = {Path(path).resolve() for path in inputs if path}
    for path in earlier.values():
        require(path.resolve() not in read, f"{path} is to be read: choose another --output")
        require(path.suffix == ".tsv", f"{folder} holds {path.name}: choose another --output")
        require(arguments.overwrite, f"{folder} holds {path.name}: replace it with --overwrite")
    return earlier


def _save(
    arguments: argparse.Namespace,
    graph: "Graph",
    weights: dict[str, "Floats"],
    texts: dict[str, "Texts"],
) -> None:
    """--overwrite is for splits that get a successor. Any other file that must go is backed up."""
    from kgtrain.core import atomic
    from kgtrain.data.writing import write_data_folder, write_texts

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
