"""Does a decoder learn better from keys that never saw its triples? `DATA --work DIR`.

Each of three key models is trained without one fold of the triples. One decoder takes a triple's
target from the model that lacked it, and another from a model that had it.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import kgtrain
from benchmarks.long_runs import Table, print_table
from benchmarks.memory import HEADER, dglke_run, made, prepare, rows_of
from benchmarks.runs import write_plain
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core.arrays import SharedArray, scrambled
from kgtrain.data.graph import Graph, Renaming
from kgtrain.data.targets import Targets
from kgtrain.heads.link.sampler import Batch, Support
from kgtrain.heads.memory.building import coverage, target_arrays
from kgtrain.heads.memory.datastore import Datastore, Keys, KnnSettings, in_order
from kgtrain.heads.memory.decoder import collated
from kgtrain.inference.model_folder import load_model

_FOLDS = 3


def _folds(graph: Graph, triples: np.ndarray) -> np.ndarray:
    return (scrambled(graph.keys(triples).astype(np.uint64)) % np.uint64(_FOLDS)).astype(int)


def _targets(graph: Graph, fold: int, work: Path, penalty: float) -> Targets:
    train = graph.splits["train"]
    is_out = _folds(graph, train) == fold
    # The rest stands as the test split, which is not ranked, so that every name gets a row.
    rest = np.vstack([train[is_out], graph.splits["test"]])
    splits = graph.splits | {"train": train[~is_out], "test": rest}
    data = write_plain(replace(graph, splits=splits), work / f"fold{fold}")
    flags = f"--seed 1 --hidden_dim 256 --epochs 20 --no_test -rc {penalty}"
    model = load_model(made(work / f"keys{fold}", "train", data, "--no_rerank", *flags.split()))
    there, (forward, inverse) = (
        Renaming(graph, model.graph, ""),
        np.split(model.arrays[RELATIONS], 2),
    )
    entities, relations = (there.ids(column, slice(None)) for column in (0, 1))
    tables = {
        ENTITIES: model.arrays[ENTITIES][entities],
        RELATIONS: np.vstack([forward[relations], inverse[relations]]),
    }
    store = Datastore(Keys(model.settings, tables), [in_order(train)])
    for name, part in [("seen", train[~is_out]), ("withheld", train[is_out])]:
        print(
            f"fold {fold}, {name}: mean chance {coverage(store, KnnSettings(), part)[1]:.3f}",
            flush=True,
        )
    arrays = target_arrays(store, KnnSettings(), True, work, lambda _: None)
    return Targets({name: SharedArray.copy_of(array) for name, array in arrays.items()})


def _by_fold(
    graph: Graph, targets: Sequence[Targets], shift: int, plain: Batch, *_: object
) -> Batch:
    triples = np.stack([plain.anchors, plain.relations, plain.answers], 1)
    folds = _folds(graph, triples if plain.side == "tail" else triples[:, ::-1])
    each: list[Any] = [collated(plain, own, len(graph.entities)).support for own in targets]
    picks = (folds + shift) % _FOLDS, np.arange(len(folds))
    return replace(plain, support=Support(*(np.stack(p)[picks] for p in zip(*each, strict=True))))


def leak(data: Path, work: Path) -> Table:
    base, decoder = load_model(work / "base"), load_model(work / "decoder")
    runs = [work / "withheld", work / "seen"]
    if not all(run.exists() for run in runs):
        graph, penalty = base.graph, base.trained_with["regularization_coef"]
        targets = [_targets(graph, fold, work, penalty) for fold in range(_FOLDS)]
        same = {name: decoder.trained_with[name] for name in ("regularization_coef", "steps")}
        same |= {"objective": "memory", "memory": work / "memory", "seed": 1, "num_proc": 1}
        for shift, run in enumerate(runs):
            with patch(f"{collated.__module__}.collated", partial(_by_fold, graph, targets, shift)):
                kgtrain.train(data, output=run, overwrite=True, **same)
    yield HEADER
    for run in (work / "base", dglke_run("ComplEx", data, work)):
        yield from rows_of(run, [*runs, work / "control"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.memory_leak", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="as for benchmarks.memory")
    given = parser.parse_args()
    prepare(given.data, given.work)
    print_table(str(given.data), leak(given.data, given.work))
