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
    from kgtrain.training.checkpoints import RunState
    from kgtrain.training.run_folder import RunFolder

SUMMARY = "train a model"
USAGE = "%(prog)s DATA --output DIR [flags]\n       %(prog)s --resume DIR [flags]"
EXAMPLE = "kgtrain train sample --output runs/sample"
_ALWAYS_SHOWN = ("model_name", "hidden_dim", "batch_size", "neg_sample_size", "optimizer", "lr")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="a folder of train, valid and test files, one file of triples, a built-in name "
        "such as FB15k, or sample",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, help="the run folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is there")
    parser.add_argument(
        "--resume",
        metavar="DIR",
        type=Path,
        help="go on with this run from its checkpoint; with DATA, start it if it is not there",
    )
    parser.add_argument(
        "--init_from",
        metavar="MODEL",
        type=Path,
        help="start from this model, ours or DGL-KE's, and add rows for new names",
    )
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
        help="where the settings that you leave alone come from [auto]",
    )
    add_flags(parser, SECTIONS, overridden=auto.CHOSEN)


def run(arguments: argparse.Namespace) -> None:
    began, flags = time.monotonic(), given(arguments, SECTIONS)
    file = read_settings(arguments.config) if arguments.config else {}
    typed, path = overlay(file, flags), _run_path(arguments)

    from kgtrain.training.run_folder import RunFolder

    with closing(RunFolder(path, arguments.overwrite)) as folder:
        if arguments.resume and folder.has_checkpoint:
            from kgtrain.cli.resume import resumed

            graph, state = resumed(folder, arguments, typed)
        else:
            if arguments.resume:
                _require_startable(folder, arguments.data)
            # A run's own file lists every setting, and only those that were changed are wishes.
            graph, state = _planned(folder, arguments, typed, _changed(typed) | flags)
        _train(graph, state, folder, began)


def _run_path(arguments: argparse.Namespace) -> Path:
    output, resume = arguments.output, arguments.resume
    if not resume:
        require(bool(arguments.data and output), "give DATA and --output DIR, or --resume DIR")
        return output
    require(not arguments.overwrite, "--overwrite would replace the run to --resume: drop one")
    require(
        not output or output.resolve() == resume.resolve(),
        "a resumed run stays in its folder: drop --output, or resume a copy of the folder",
    )
    return resume


def _require_startable(folder: "RunFolder", data: str | None) -> None:
    """--resume has found no checkpoint."""
    path = folder.path
    require(
        not (path.name in ("model", "checkpoints") and (path.parent / "settings.toml").exists()),
        f"--resume takes the run folder, which is {path.parent}",
    )
    require(
        not folder.has_run,
        f"{path} holds a run, but no checkpoint: replace it with --output {path} --overwrite"
        + f", or build on its model with --init_from {path}" * (path / "model").exists(),
    )
    require(data is not None, f"{path} holds no checkpoint: give DATA too, to start a run there")


def _planned(
    folder: "RunFolder",
    arguments: argparse.Namespace,
    typed: Mapping[str, Any],
    wishes: Mapping[str, Any],
) -> tuple["Graph", "RunState"]:
    """Read the data of a new run, and choose its settings."""
    from kgtrain.cli.init_from import Base
    from kgtrain.cli.resume import absolute
    from kgtrain.data.sources import load_graph
    from kgtrain.data.triples import Weights
    from kgtrain.training.checkpoints import RunState

    recipe, base = arguments.recipe or "auto", arguments.init_from and Base(arguments.init_from)
    require(bool(base or not typed.get("freeze_known")), "--freeze_known needs --init_from")
    values = (base.inherited(typed) if base else {}) | dict(typed)
    if base and arguments.config and typed.keys() & {"steps", "epochs", "lr"}:
        log.info("The given length and rate replace the gentler ones that growth would choose.")
    draft = resolve(recipe, values).settings  # checks them before the data is read
    folder.check_free()
    weights = Weights.READ if draft.loss.has_edge_importance else Weights.REFUSED
    graph = load_graph(arguments.data, weights)
    log.info(
        f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; triples: "
        + ", ".join(f"{len(triples):,} {split}" for split, triples in graph.splits.items())
    )
    graph = base.extended(graph, draft.train.freeze_known) if base else graph
    source = absolute(arguments.data)
    origin = {"data": source, "recipe": recipe, "fingerprints": graph.fingerprints()}
    # A cut would take triples that the earlier model was trained on, or the new facts themselves.
    validates = draft.validation.valid and (not base or len(graph.splits.get("valid", ())) > 0)
    if validates and not len(graph.splits.get("valid", ())):
        graph = _with_validation(graph)
    facts = _facts(graph, draft, typed.get("valid_size", 0))
    plan = base.plan(recipe, values, facts) if base else resolve(recipe, values, facts)
    if validates and facts.valid < LEAST_VALID:
        _say_too_few(facts.valid, plan.settings.validation.valid)
    _explain(plan, typed)
    warn(plan.settings.idle_notes(wishes))
    if not len(graph.splits.get("test", ())):
        log.info("There is no test.tsv to rank. `kgtrain eval RUN FILE` ranks any file of triples.")
    return graph, RunState(plan, origin, base.growth if base else None)


def _train(graph: "Graph", state: "RunState", folder: "RunFolder", began: float) -> None:
    from kgtrain.cli.dglke_train import write_outputs
    from kgtrain.cli.progress import Bar, Lines, print_metrics
    from kgtrain.training.events import Evaluated, Event, Saved
    from kgtrain.training.launch import train

    with closing(Bar()) as bar:
        lines = Lines(bar)

        def report(event: Event) -> None:
            if isinstance(event, Saved) and "dglke" in state.origin:
                write_outputs(state, graph, folder.path)
            lines(event)
            if isinstance(event, Evaluated) and event.split == "test":
                log.info(f"Ranked the test split in {event.seconds:.1f} s:")
                print_metrics(event.metrics)

        train(graph, state, lambda: folder, report, began)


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
