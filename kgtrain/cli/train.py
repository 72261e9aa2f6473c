"""`kgtrain train`."""

import argparse
from contextlib import closing
from pathlib import Path

from kgtrain import recipes
from kgtrain.cli.entry import warn
from kgtrain.cli.flags import add_flags, given
from kgtrain.errors import log
from kgtrain.settings import SECTIONS

SUMMARY = "train a model"
USAGE = "%(prog)s DATA --output DIR [flags]"
EXAMPLE = "kgtrain train sample --output runs/sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="a folder of train, valid and test files, one file of triples, a built-in name "
        "such as FB15k, or sample",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="the run folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is there")
    parser.add_argument(
        "--recipe",
        choices=recipes.RECIPES,
        default="auto",
        help="where the settings that you leave alone come from [auto]",
    )
    add_flags(parser, SECTIONS, overridden=recipes.CHOSEN)


def run(arguments: argparse.Namespace) -> None:
    typed = given(arguments, SECTIONS)
    weighted = recipes.resolve(arguments.recipe, typed).loss.has_edge_importance  # checks the flags

    from kgtrain.data.sources import load_graph
    from kgtrain.data.triples import Weights
    from kgtrain.training.run_folder import RunFolder, check_free

    check_free(arguments.output, arguments.overwrite)
    graph = load_graph(arguments.data, Weights.READ if weighted else Weights.REFUSED)
    sizes = {split: len(triples) for split, triples in graph.splits.items()}
    settings = recipes.resolve(arguments.recipe, typed, sizes["train"], bool(sizes.get("test")))
    log.info(
        f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; triples: "
        + ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        + f". Model: {settings.model.model_name}, {settings.model.entity_dim} floats an entity."
    )
    warn(settings.idle_notes(typed))
    if not sizes.get("test"):
        log.info("There is no test.tsv to rank. `kgtrain eval RUN FILE` ranks any file of triples.")

    from kgtrain.cli.progress import Bar, Lines, print_metrics
    from kgtrain.training.events import Evaluated, Event
    from kgtrain.training.launch import train

    with closing(Bar()) as bar:
        lines = Lines(bar)

        def report(event: Event) -> None:
            lines(event)
            if isinstance(event, Evaluated) and event.split == "test":
                log.info(f"Ranked the test split in {event.seconds:.1f} s:")
                print_metrics(event.metrics)

        train(graph, settings, lambda: RunFolder(arguments.output, arguments.overwrite), report)
