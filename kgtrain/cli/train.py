"""`kgtrain train`."""

import argparse
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.entry import warn
from kgtrain.cli.flags import add_flags, given
from kgtrain.errors import log
from kgtrain.recipes import auto
from kgtrain.recipes.facts import LEAST_VALID, Facts
from kgtrain.recipes.resolve import RECIPES, Plan, overlay, resolve
from kgtrain.sections import require
from kgtrain.settings import SECTIONS, Settings
from kgtrain.settings_file import read_settings

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph

SUMMARY = "train a model"
USAGE = "%(prog)s DATA --output DIR [flags]"
EXAMPLE = "kgtrain train sample --output runs/sample"
_ALWAYS_SHOWN = ("model_name", "hidden_dim", "batch_size", "neg_sample_size", "optimizer", "lr")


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
        "--config",
        metavar="FILE",
        type=Path,
        help="settings in TOML, such as a run's settings.toml; flags win over it, and any "
        "switch --NAME is turned off by --no_NAME",
    )
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        default="auto",
        help="where the settings that you leave alone come from [auto]",
    )
    add_flags(parser, SECTIONS, overridden=auto.CHOSEN)


def run(arguments: argparse.Namespace) -> None:
    began, flags = time.monotonic(), given(arguments, SECTIONS)
    file = read_settings(arguments.config) if arguments.config else {}
    typed = overlay(file, flags)
    draft = resolve(arguments.recipe, typed).settings  # checks them before the data is read

    from kgtrain.data.sources import load_graph
    from kgtrain.data.triples import Weights
    from kgtrain.training.run_folder import RunFolder, check_free

    check_free(arguments.output, arguments.overwrite)
    weights = Weights.READ if draft.loss.has_edge_importance else Weights.REFUSED
    graph = load_graph(arguments.data, weights)
    log.info(
        f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; triples: "
        + ", ".join(f"{len(triples):,} {split}" for split, triples in graph.splits.items())
    )
    if draft.validation.valid and not len(graph.splits.get("valid", ())):
        graph = _with_validation(graph)
    facts = _facts(graph, draft, typed.get("valid_size", 0))
    plan = resolve(arguments.recipe, typed, facts)
    if draft.validation.valid and facts.valid < LEAST_VALID:
        _say_too_few(facts.valid, plan.settings.validation.valid)
    _explain(plan, typed)
    # A run's own file lists every setting, and only those that were changed express a wish.
    wishes = _changed(typed) | flags
    warn(plan.settings.idle_notes(wishes))
    if not len(graph.splits.get("test", ())):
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

        train(graph, plan, lambda: RunFolder(arguments.output, arguments.overwrite), report, began)


def _with_validation(graph: "Graph") -> "Graph":
    from kgtrain.data.holdout import cut_validation

    graph = cut_validation(graph, LEAST_VALID)
    if count := len(graph.splits.get("valid", ())):
        log.info(f"{count:,} triples are held out to validate on. --refit trains on them too.")
    return graph


def _say_too_few(count: int, is_ranked: bool) -> None:
    cause = f"there are {count} to rank" if count else "the data cannot spare so many"
    text = f"too few triples to validate on: that takes {LEAST_VALID}, and {cause}"
    require(count > 0 or not is_ranked, f"{text}; leave --valid out")
    outcome = "no setting is tuned, and the last model is kept"
    log.warning(f"{text}, so {'the scores will be mostly noise' if is_ranked else outcome}")


def _facts(graph: "Graph", draft: Settings, valid_size: int) -> Facts:
    from kgtrain.heads.choice import uses_bfloat16
    from kgtrain.kernels.cpu import nominal_flops
    from kgtrain.machine import allowed_cores, available_bytes

    train, valid, test = (len(graph.splits.get(name, ())) for name in ("train", "valid", "test"))
    valid = draft.eval.ranked(valid, valid_size)
    machine = allowed_cores(), available_bytes(), nominal_flops(uses_bfloat16(draft))
    return Facts(len(graph.entities), len(graph.relations), train, valid, test > 0, *machine)


def _changed(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = Settings.pick({}).flat()
    return {name: value for name, value in values.items() if value != defaults[name]}


def _explain(plan: Plan, typed: Mapping[str, Any]) -> None:
    from kgtrain.cli.progress import as_flags

    searched = ["regularization_coef"] if plan.search else []
    values = plan.settings.flat()
    shown = {*_changed(values), *_ALWAYS_SHOWN}
    chosen = [(name, value) for name, value in values.items() if name in shown]
    if rest := {name: value for name, value in chosen if name not in (*typed, *searched)}:
        log.info(f"The recipe chose {as_flags(rest)}")
    if searched:
        log.info("Small trials will choose --regularization_coef.")
