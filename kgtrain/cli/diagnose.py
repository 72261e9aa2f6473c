"""`kgtrain diagnose`."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_data_flags, load_data
from kgtrain.cli.entry import warn
from kgtrain.cli.flags import add_flags, given
from kgtrain.cli.models import add_model, add_model_flags, opened
from kgtrain.data.reading import DESCRIBING, NAMES, Reading, Weights
from kgtrain.errors import KgtrainError, log
from kgtrain.idle import idle_notes
from kgtrain.sections import require
from kgtrain.settings import RETRIEVAL, SECTIONS, BatchSettings, LossSettings, Settings

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.model.folder import StoredModel

SUMMARY = "measure the noise of a model's gradients, and advise on batches and negatives"
USAGE = "%(prog)s MODEL [DATA] [flags]"
EXAMPLES = "kgtrain diagnose runs/sample"

_OF_A_STEP = *vars(LossSettings()), *vars(BatchSettings()), "lr"
_FROM_THE_RUN = *_OF_A_STEP, "megabatch_size", "recalibration_interval"
FLAGS = *_FROM_THE_RUN, "diagnostics_repeats", "exact_gradient", "seed", "num_thread"
# The rest is as the model was trained.
_OWN = {
    "diagnostics": True, "exact_gradient": False, "variance_reduction": "none", "time_limit": 0.0,
    "sharded": False, "num_thread": 1, "typed_eval": False,
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help="as for train [the triples kept with the model]")
    add("--json", action="store_true", help="print it all as JSON")
    add(
        "--lr", metavar="X", type=float, default=argparse.SUPPRESS, help="the rate [the run's mean]"
    )
    add_flags(
        parser, SECTIONS, only={*FLAGS} - {"lr"}, overridden=_FROM_THE_RUN, chooser="the run's"
    )
    add_data_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.cli.variance_table import lines

    typed = {name: value for name, value in given(arguments, SECTIONS).items() if name in FLAGS}
    model, reading = opened(arguments.model, arguments), Reading.pick(vars(arguments))
    found = diagnosed(model, arguments.data, reading, typed)
    tables = ("\n".join(lines(each)) for each in found)
    print(json.dumps(found) if arguments.json else "\n\n".join(tables))


def diagnosed(
    model: "StoredModel", source: Any, reading: Reading, typed: Mapping[str, Any]
) -> list[dict[str, Any]]:
    from kgtrain.training.examination import examine
    from kgtrain.training.launch import check_score

    check_score(model.settings)
    if reading.weight_column is not None:
        typed = {"has_edge_importance": True, **typed}
    settings = _settings(model, typed)
    graph = _graph(model, source, reading, settings)
    first, decay = settings.train.lr, settings.train.lr_decay
    lr = typed.get("lr", first * (1 - decay / 2))  # the mean rate of the run
    return examine(model, graph, settings, lr)


def _settings(model: "StoredModel", typed: Mapping[str, Any]) -> Settings:
    from kgtrain.model.files import reading

    if not model.trained_with:
        log.warning("the folder does not say how it was trained: flags left out are DGL-KE's")
    then = dict(model.trained_with)
    if "max_step" in then:  # DGL-KE's flags, which count each worker's
        known = {name: then[name] for name in _OF_A_STEP if then.get(name) is not None}
        then = {"steps": then["max_step"]} | known
    then.pop("diagnostics_repeats", None)
    if not model.has_text and RETRIEVAL in then.get("objective", ()):
        then["lr"] *= then["link_weight"]
    if not model.settings.has_tables and len(then.get("objective", ())) > 1:
        own = Settings.pick(then).retrieval
        then |= {"batch_size": own.retrieval_batch_size, "chunk_size": 0, "lr": own.retrieval_lr}
        then |= {"neg_sample_size": own.retrieval_negatives, "typed_negatives": False}
    with reading(model.folder or "the model"):
        then = Settings.pick(then | vars(model.settings) | _OWN).flat()
    then["chunk_size"] = min(then["chunk_size"], typed.get("batch_size", then["chunk_size"]))
    # The rate of a joint run's retrieval head follows the link head's, as a share of its first.
    settings = Settings.pick(then | {name: typed[name] for name in typed.keys() - {"lr"}})
    settings.changed(**typed)  # refuses a bad --lr
    warn(idle_notes(settings, typed))
    return settings


def _graph(model: "StoredModel", source: Any, reading: Reading, settings: Settings) -> "Graph":
    from kgtrain.training.examination import checkpoints_of

    graph, is_weighted = model.graph, settings.loss.has_edge_importance
    if settings.distils or (is_weighted and source is None):
        if not (checkpoints := checkpoints_of(model)):
            raise KgtrainError(
                "a decoder's targets are in its run's checkpoint, which is not beside the model"
                if settings.distils
                else "the triples' weights are not kept with the model: give DATA"
            )
        graph = checkpoints.read_graph()
        require(graph.weights is not None or not is_weighted, "the run has no weights: give DATA")
        graph = graph if is_weighted else replace(graph, weights=None)
    if source is None or settings.distils:
        require("train" in graph.splits, "the model's folder holds no triples: give DATA")
        if source is not None:
            log.warning("DATA has no effect on a decoder, which has targets for its own triples")
        reading.note_idle(NAMES, "the triples that are kept with the model")
        return graph
    if not settings.batch.typed_negatives:
        reading.note_idle(DESCRIBING, "gradients without --typed_negatives")
    data = load_data(source, reading, Weights.READ if is_weighted else Weights.IGNORED)
    data.split("train", "a diagnosis")
    train = data.renumbered("train", graph, strict=True)
    return replace(graph.described_by(data), splits={"train": train}, weights=data.weights)
