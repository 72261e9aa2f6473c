"""`kgtrain compare`: several models, ranked on the same queries."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kgtrain.api.arguments import StrPath, as_path, parted
from kgtrain.api.evaluate import Evaluation
from kgtrain.api.model import Model, load
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.reading import Reading
from kgtrain.core.errors import require
from kgtrain.core.files import repeats_in
from kgtrain.data.graph import SPLITS, Graph, Renaming
from kgtrain.data.loading import triples_of
from kgtrain.inference.comparison import compared
from kgtrain.inference.model import StoredModel


def compare(
    runs: Iterable[Model | StrPath] | Mapping[str, Model | StrPath] | StrPath,
    *,
    data: Any = None,
    split: Literal["train", "valid", "test"] = "test",
    baselines: bool = True,
    rerank: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Return the figures of `kgtrain compare --json`, whose flags are the keywords.

    runs: models or their folders, or a dict of those whose keys name them in the result.
    """
    require(split in SPLITS, f"split must be one of {SPLITS}")
    reading, flags = parted(settings, [EvalSettings, ComputeSettings], "compare")
    runs = [runs] if isinstance(runs, str | os.PathLike | Model) else runs
    named = runs.items() if isinstance(runs, Mapping) else (("", each) for each in runs)
    models: dict[str, StoredModel] = {}
    for name, run in named:
        if isinstance(run, Model):
            models[str(name) or f"model {len(models) + 1}"] = run._stored
            continue
        for path in run_folders([as_path(run)]):
            own = os.path.normpath(Path(str(name), path.relative_to(run))) if name else str(path)
            models[own] = load(path)._stored
    return comparison(models, data, reading, split, baselines, rerank, flags)


def run_folders(paths: Iterable[Path]) -> list[Path]:
    """The folder of `train --repeats` stands for its runs."""
    return [run for path in paths for run in repeats_in(path) or [path]]


def comparison(
    models: Mapping[str, StoredModel],
    data: Any,
    reading: Reading,
    split: str,
    baselines: bool,
    rerank: bool,
    flags: Mapping[str, Any],
) -> dict[str, Any]:
    require(bool(models), "give the runs to compare")
    for name, model in models.items():
        require(
            not model.settings.score.is_custom or model.settings.custom is not None,
            f"{name} scores by code that no folder holds: in Python, open it by kgtrain.load with "
            "score=, and compare that model",
        )
    (leader, first), *_ = models.items()
    to_first = {
        name: Renaming(model.graph, first.graph, f"{name} and {leader} are not of one graph")
        for name, model in models.items()
    }
    keepers = [name for name, model in models.items() if model.graph.splits]
    require(bool(keepers) or data is not None, "the models keep no triples: give them as --data")
    _require_same_splits({name: _in_ids(models[name].graph, to_first[name]) for name in keepers})
    if data is None:
        reading.note_formless("the triples that are kept with the models")
        source = models[keepers[0]].graph
        source.split(split, "compare", ": choose another --split")
    else:
        source = triples_of(data, reading, split)
    # Models that never met the other types cannot rank against them, so none does.
    is_typed = any(model.trained_with.get("typed_eval") for model in models.values())
    flags = {"typed_eval": True, **flags} if is_typed and not source.negatives else flags
    found = {
        name: Evaluation(
            [model],
            source,
            reading.of_entities,
            split,
            baselines and model is first,
            rerank=rerank,
            label=name,
        ).ranked(flags)
        for name, model in models.items()
    }
    lead = found[leader]
    for name, own in found.items():
        require(
            np.array_equal(to_first[name].triples(own.triples), lead.triples),
            f"{name} and {leader} started from models that learned different {split} triples, so "
            "they cannot be asked the same queries",
        )
    return {
        "split": split,
        "queries": lead.report["queries"],
        "protocol": {k: v for own in found.values() for k, v in own.report["protocol"].items()},
        "left_out": lead.report["left_out"],
        "rows": compared(models, {name: own.ranks for name, own in found.items()}, lead.baselines),
    }


def _in_ids(graph: Graph, renaming: Renaming) -> Graph:
    return replace(
        graph, splits={name: renaming.triples(own) for name, own in graph.splits.items()}
    )


def _require_same_splits(graphs: Mapping[str, Graph]) -> None:
    prints = {name: graph.fingerprints() for name, graph in graphs.items()}
    for name, leader, split in ((n, next(iter(graphs)), s) for n in graphs for s in SPLITS):
        ours, theirs = (graphs[each].counts.get(split, 0) for each in (name, leader))
        require(
            prints[name].get(split) == prints[leader].get(split),
            f"{name} and {leader} have different {split} splits, of {ours:,} and {theirs:,} "
            "triples, so their figures cannot be compared: train both on one folder of splits",
        )
