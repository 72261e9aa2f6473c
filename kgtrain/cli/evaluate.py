"""`kgtrain eval`."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.cli.data import add_data_flags, add_mappings_flag, folder_of, load_data
from kgtrain.cli.entry import warn
from kgtrain.cli.flags import add_flags, given
from kgtrain.data.reading import DESCRIBING, Reading, Weights
from kgtrain.errors import KgtrainError, log
from kgtrain.own_score import CUSTOM
from kgtrain.recipes.devices import workers_for
from kgtrain.sections import require
from kgtrain.settings import MODEL_NAMES, ComputeSettings, EvalSettings, ModelSettings

if TYPE_CHECKING:
    from kgtrain.model.folder import StoredModel
    from kgtrain.training.events import Evaluated

SUMMARY = "rank held-out triples with a trained model"
USAGE = "%(prog)s MODEL [DATA] [flags]"
EXAMPLE = "kgtrain eval runs/sample sample --json"
_SECTIONS = (EvalSettings, ComputeSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", type=Path, help="a run or model folder, ours or DGL-KE's"
    )
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="as for train; a lone file is ranked whole [the splits kept with the model]",
    )
    parser.add_argument(
        "--split", choices=("train", "valid", "test"), default="test", help="what to rank [test]"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as a JSON object")
    add_flags(parser, _SECTIONS)
    add_data_flags(parser)
    tables = parser.add_argument_group("A folder of DGL-KE's, or of bare .npy tables")
    add_mappings_flag(tables)
    tables.add_argument(
        "--model_name",
        metavar="NAME",
        choices=MODEL_NAMES,
        default=argparse.SUPPRESS,
        help="if no file says",
    )
    tables.add_argument(
        "-g",
        "--gamma",
        metavar="X",
        type=float,
        default=argparse.SUPPRESS,
        help="likewise; RotatE needs it",
    )


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.cli.progress import print_metrics
    from kgtrain.model.opening import open_model, retyped

    hints, reading = given(arguments, [ModelSettings]), Reading.pick(vars(arguments))
    model = open_model(arguments.model, hints, arguments.mappings, folder_of(arguments.data))
    typed = given(arguments, _SECTIONS)
    result = evaluate(retyped(model, hints), arguments.data, reading, arguments.split, typed)
    log.info(f"Ranked the {arguments.split} split in {result.seconds:.1f} s:")
    if arguments.json:
        print(json.dumps(result.metrics))
    else:
        print_metrics(result.metrics)


def evaluate(
    model: "StoredModel", source: Any, reading: Reading, split: str, typed: Mapping[str, Any]
) -> "Evaluated":
    """`source` is DATA, or None for the splits that the model has."""
    from kgtrain.data.descriptions import described
    from kgtrain.sampling.domains import Domains
    from kgtrain.training.launch import rank

    typed, implied = workers_for(typed), {}
    if model.trained_with.get("typed_eval") and "typed_eval" not in typed:
        log.info("Ranking is by type, as in the model's run; --no_typed_eval ranks all entities.")
        implied["typed_eval"] = True
    settings, compute = EvalSettings.pick(typed | implied), ComputeSettings.pick(typed)
    warn(settings.idle_notes(typed) + compute.idle_in_ranking(typed))
    if model.settings.model_name == CUSTOM:
        require(not compute.gpus, "a score function of your own runs on the CPU: drop --gpu")
        compute = replace(compute, fused=False)
    # These describe the model's entities, of which the data may have only a few.
    of_entities = {name: getattr(reading, name) for name in DESCRIBING}
    if source is None:
        reading.note_formless("the triples that are kept with the model")
        data = None
    else:
        data = load_data(
            source, replace(reading, **dict.fromkeys(DESCRIBING)), Weights.IGNORED, split
        )
    triples, known = model.questions(split, data)
    domains = None
    if settings.typed_eval:
        graph = model.graph.described_by(data) if data else model.graph
        graph = described(graph, Reading(**of_entities, encoding=reading.encoding))
        if (train := graph.splits.get("train")) is None and data and "train" in data.splits:
            train = data.renumbered("train", graph, strict=False)
        if train is None:
            raise KgtrainError("--typed_eval needs training triples: give DATA that has them")
        domains = Domains.of(graph, train, "--typed_eval")
    else:
        reading.note_idle(DESCRIBING, "ranking without --typed_eval")
    return rank(model, split, triples, known, settings, compute, domains)
