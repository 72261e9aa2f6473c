"""`dglke_eval`."""

import argparse
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kgtrain.cli.flags import given
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.recipes import workers_for
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.data.files import open_tables
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import among
from kgtrain.data.mappings import FILES, read_mapping
from kgtrain.dglke import folder
from kgtrain.dglke.data import read_data
from kgtrain.dglke.flags import EVAL_HIDDEN_DIM, check_data
from kgtrain.dglke.outputs import banner, print_sizes
from kgtrain.inference import model_folder
from kgtrain.inference.evaluator import Ranking
from kgtrain.inference.loaders import open_model, retyped
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model import StoredModel
from kgtrain.inference.ranking import rank_model

_TRIPLES_TRIED = 2000


def evaluate(flags: argparse.Namespace) -> None:
    check_data(flags)
    typed = workers_for(given(flags, [EvalSettings, ComputeSettings]))
    settings, compute = EvalSettings.pick(typed), ComputeSettings.pick(typed)
    warn(settings.unused_flags(typed) + compute.unused_in_ranking(typed))
    require(Path(flags.model_path).is_dir(), f"--model_path {flags.model_path} is not a folder")
    graph, _ = read_data(flags, weighted=False)
    model = _open_model(flags, graph)
    triples, known = model.questions("test", graph)
    if count := among(model.graph, triples, *model.graph.trained).sum():
        log.warning(
            f"the model was trained on {count:,} of the test triples, which are ranked as "
            "DGL-KE ranks them; `kgtrain eval` leaves them out"
        )
    print_sizes(graph, ["valid", "test"])
    ranking = Ranking(len(model.graph.entities), triples, known, settings, compute)
    result = rank_model(model, ranking)
    lines = banner(metrics_of(result.ranks), ": ")
    print(*lines, f"Test takes {result.seconds:.3f} seconds", sep="\n")


def _open_model(flags: argparse.Namespace, graph: Graph) -> StoredModel:
    run, typed = Path(flags.model_path), given(flags, [ModelSettings])
    has_names = all((run / name).is_file() for name in folder.MAPPINGS.values())
    if model_folder.find_model(run) or (has_names and not flags.format.startswith("udd")):
        return retyped(open_model(run, typed), typed)
    # DGL-KE's own folder has no names: its rows are in the order in which the data is read.
    recorded = folder.read_flags(run)
    settings = ModelSettings.pick({"hidden_dim": EVAL_HIDDEN_DIM, **typed, **recorded})
    files = folder.table_files(run, settings.model_name, recorded.get("dataset", flags.dataset))
    if missing := [path.name for path in files.values() if not path.exists()]:
        raise KgtrainError(
            f"{run} has no {missing[0]}: --model_path must be the folder of a finished run, such "
            "as ckpts/TransE_FB15k_0"
        )
    tables = open_tables(files, settings, graph)
    model = retyped(StoredModel(settings, replace(graph, splits={}), tables), typed)
    return _rightly_named(model, flags, graph)


def _rightly_named(model: StoredModel, flags: argparse.Namespace, data: Graph) -> StoredModel:
    """By the data's order or by the mappings beside it, which DGL-KE rewrites at every load.

    Where they differ, the model's own ids are those under which it knows the training triples.
    """
    listed = [data.entities, data.relations]
    for kind, file in enumerate(FILES if flags.format.startswith("raw_udd") else ()):
        with suppress(KgtrainError, OSError):
            names = read_mapping(Path(flags.data_path, file), flags.delimiter)[1]
            if names is not None and names.sort().equals(listed[kind].sort()):
                listed[kind] = names
    if listed == [data.entities, data.relations]:
        return model
    other = replace(model, graph=replace(model.graph, entities=listed[0], relations=listed[1]))
    train = data.splits["train"]
    sample = replace(data, splits={"train": train[:: max(1, len(train) // _TRIPLES_TRIED)]})
    by_data, by_mappings = (
        each.scorer().exact(sample.renumbered("train", each.graph, strict=True)).mean()
        for each in (model, other)
    )
    if not by_mappings > by_data:
        return model
    log.info(f"The model has the ids of the mappings in {flags.data_path}, not of --data_files.")
    return other
