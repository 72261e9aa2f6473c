"""How fast a large model answers."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from benchmarks.long_runs import Table, kgtrain
from benchmarks.runs import Bench, write_plain
from kgtrain import Model
from kgtrain.config.spec import ENTITIES
from kgtrain.core.arrays import SharedArray
from kgtrain.data.graph import Graph, numbered
from kgtrain.dglke import commands
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import copy_model, load_model

_ENTITIES, _EDGES, _HUB_EDGES, _HELD_OUT = 10**6, 6 * 10**6, 10**5, 2000
_QUERIES, _SQUARE = 100, 20_000
_GROUPS = np.array([20, 20, 20, 20, 100, 100, 100, 1000, 1000, 10_000])  # their size, by relation
_TRAINING = (
    "--model_name ComplEx --hidden_dim 400 --epochs 4 --lr 0.05 --regularization_coef 0.05 "
    "--seed 0 --eval_interval 6000 --no_test --no_checkpoints"
)


def _generated() -> Graph:
    """Entities in nested groups. A relation leads within a group, mostly to a few popular ones.

    Entity 0 is a hub besides.
    """
    random = np.random.default_rng(0)
    heads = np.arange(_EDGES) % _ENTITIES
    sizes = _GROUPS[relations := random.integers(len(_GROUPS), size=_EDGES)]
    places = (sizes ** random.random(_EDGES)).astype(int) + 2 * relations
    tails = heads // sizes * sizes + places % sizes
    tails[random.choice(_EDGES, _HUB_EDGES, replace=False)] = 0
    triples = np.unique(np.stack([heads, relations, tails], axis=1, dtype=np.int32), axis=0)
    valid, test, train = np.split(random.permutation(triples), [_HELD_OUT, 2 * _HELD_OUT])
    entities, kinds = (
        pc.binary_replace_slice(numbered(count), 0, 0, prefix)
        for count, prefix in [(_ENTITIES, "entity_"), (len(_GROUPS), "relation_")]
    )
    return Graph(entities, kinds, {"train": train, "valid": valid, "test": test})


def _large_model(work: Path) -> Path:
    """It is kept for the next time."""
    if not (run := work / "answers").joinpath("model").exists():
        data = write_plain(_generated(), work / "grouped")
        kgtrain("train", data, "--output", run, "--overwrite", "--no_rerank", *_TRAINING.split())
    return run


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = perf_counter()
    result = work()
    return perf_counter() - start, result


def answers(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """A trained ComplEx of a million entities and 400 floats, without its index and with it."""
    run = _large_model(bench.work)
    building = kgtrain("index", run)
    yield "Question", "Exact, s", "By the index, s", "Ratio", "Recall@10"
    yield (
        "Building both",
        "",
        f"{building.seconds:.0f}",
        "",
        " and ".join(building.out.split()[2::3]),
    )

    def command(*flags: str) -> list[str]:
        def seconds(*more: str) -> float:
            line = [sys.executable, "-m", "kgtrain", "predict", str(run), *flags, *more]
            return _timed(partial(subprocess.run, line, check=True, capture_output=True))[0]

        pairs = [(seconds("--exact"), seconds()) for _ in range(1 + rounds)][1:]
        return [*(f"{median(each):.1f}" for each in zip(*pairs, strict=True)), "", ""]

    yield "The command", *command("--head", "entity_777", "--relation", "relation_1")
    hub = "--relation", "relation_1", "--tail", "entity_0", "--explain"
    yield f"Explaining ten answers at a hub of {_HUB_EDGES:,} edges", *command(*hub)

    stored = load_model(run)
    model, test = Model(stored), stored.graph.splits["test"][:_QUERIES].tolist()
    named = [(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in test]
    queries = [(h, r, None) if k % 2 else (None, r, t) for k, (h, r, t) in enumerate(named)]
    for title, asks in {
        "`Model.predict`": [partial(model.predict, *query) for query in queries],
        "`Model.similar`": [partial(model.similar, head) for head, _, _ in named],
    }.items():
        runs = [[_timed(partial(ask, exact=exact)) for exact in (True, False)] for ask in asks]
        slow, fast = (median(pair[k][0] for pair in runs) for k in (0, 1))
        found = [[{row["name"] for row in rows} for _, rows in pair] for pair in runs]
        recall = np.mean([len(exact & near) / len(exact) for exact, near in found])
        yield title, f"{slow:.3f}", f"{fast:.4f}", f"{slow / fast:.1f}x", f"{recall:.3f}"


def all_pairs(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """dglke_predict --format '*_r_*' for one relation, on a part of that model."""
    large, work = load_model(_large_model(bench.work)), bench.work
    graph = Graph(large.graph.entities[:_SQUARE], large.graph.relations, {})
    tables = {**large.tables, ENTITIES: SharedArray.copy_of(large.arrays[ENTITIES][:_SQUARE])}
    copy_model(StoredModel(large.settings, graph, tables), work / "square", overwrite=True)
    (work / "relation.list").write_text("1\n")
    yield "Entities", "--exec_mode", "Seconds", "Peak MB"
    for mode in ("all", "batch_head"):
        result = kgtrain(
            *("--model_path", work / "square", "--format", "*_r_*", "--exec_mode", mode),
            *("--data_files", work / "relation.list", "--output", work / "result.tsv"),
            module=__name__,
        )
        yield f"{_SQUARE:,}", mode, f"{result.seconds:.1f}", f"{result.peak_bytes / 1e6:,.0f}"


if __name__ == "__main__":
    commands.predict()
