"""Validation MRR against training time. Every system's copies of its tables are ranked alike."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import peers
from benchmarks.runs import ENVIRONMENT, Bench, first_cores
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.data.graph import Graph
from kgtrain.data.sources import load_graph
from kgtrain.data.writing import write_data_folder
from kgtrain.inference.context import Context
from kgtrain.inference.evaluator import Evaluator, Ranking
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model import scorer_of
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.ranking import rank_reranked

Curve = list[tuple[float, float]]  # (seconds, MRR)

MARKS = (5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 300, 420, 600)
DRIVERS = {"kgtrain": "ours", "DGL-KE": "dglke", "PyTorch-BigGraph": "biggraph", "PyKEEN": "pykeen"}
_CORES, _TRIPLES = 2, 5000
_COLUMNS = (60, 120, 180, 300, 600)


def race(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """The best validation MRR so far of four systems on two cores, for ten minutes each."""
    yield "System", *(f"{seconds} s" for seconds in _COLUMNS)
    graph = with_sample(load_graph(str(bench.data)))
    curves: dict[str, Curve] = {}
    for system, driver in DRIVERS.items():
        folder = drive(bench, graph, driver)
        found = {system: rank_copies(graph, folder)}
        if driver == "ours":
            found = {f"{system}, reranked": [*found[system], rank_last(graph, folder)]} | found
        for name, curve in found.items():
            print(name, curve, file=sys.stderr)
            yield name, *(f"{best_by(curve, seconds):.3f}" for seconds in _COLUMNS)
        curves |= found
    plot(curves, bench.work / "race.svg")


def with_sample(graph: Graph) -> Graph:
    """The validation triples that are ranked become a split, so that no reranker learns them."""
    valid = np.random.default_rng(0).permutation(graph.splits["valid"])
    sample, rest = np.split(valid, [min(_TRIPLES, len(valid) // 2)])
    return replace(graph, splits=graph.splits | {"valid": rest, "sample": sample})


def drive(bench: Bench, graph: Graph, driver: str) -> Path:
    """The folder of its copies."""
    out, is_ours, data = bench.work / "race" / driver, driver == "ours", bench.data
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    if is_ours:
        splits = dict(graph.splits)
        splits["test"] = np.concatenate([splits["test"], splits.pop("sample")])
        (data := out / "data").mkdir()
        write_data_folder(data, replace(graph, splits=splits), {})
    python = sys.executable if is_ours else peers.install(driver, bench.work) / "python"
    command = [python, "-m", f"benchmarks.drivers.{driver}", data, out, *MARKS]
    paths = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYSTOW_HOME": str(out)}
    cores = first_cores(_CORES)
    with (
        open(bench.work / "log.txt", "a", encoding="utf-8") as log,
        subprocess.Popen(
            [*map(str, command), *["--", "--no_test"] * is_ours],
            env=os.environ | ENVIRONMENT | paths,
            stdout=log,
            stderr=log,
            process_group=0,  # a peer's driver ends its whole group
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process,
    ):
        try:
            process.wait()
        except KeyboardInterrupt:
            os.killpg(process.pid, 9)
            raise
    if process.returncode and not (out / f"{MARKS[-1]}.npz").exists():
        sys.exit(f"{driver} failed: see {bench.work / 'log.txt'}")
    return out


def _ranking(graph: Graph, entities: list[str], relations: list[str]) -> Ranking:
    """Of the sample, filtered, under the ids of a system that has these names."""
    theirs = Graph(
        pa.array(entities, pa.large_string()), pa.array(relations, pa.large_string()), {}
    )
    splits = {name: graph.renumbered(name, theirs, True) for name in graph.splits}
    settings = EvalSettings(), ComputeSettings(num_thread=_CORES)
    return Ranking(len(entities), splits["sample"], [*splits.values()], *settings)


def rank_copies(graph: Graph, folder: Path) -> Curve:
    """Every copy is of a ComplEx."""
    entities, relations = json.loads((folder / "names.json").read_bytes())
    ranking, curve = _ranking(graph, entities, relations), []
    for path in folder.glob("*.npz"):
        tables = {name: np.ascontiguousarray(table) for name, table in np.load(path).items()}
        model = ModelSettings(
            model_name="ComplEx",
            hidden_dim=tables[ENTITIES].shape[1],
            inverse_relations=len(tables[RELATIONS]) > len(relations),
        )
        ranks = Evaluator(ranking).ranks(scorer_of(model, tables, ranking.compute))
        curve.append((float(path.stem), metrics_of(ranks)["MRR"]))
    return sorted(curve)


def rank_last(graph: Graph, folder: Path) -> tuple[float, float]:
    """kgtrain's finished model, with its reranker."""
    ranking = _ranking(graph, *json.loads((folder / "names.json").read_bytes()))
    ranks = rank_reranked(Context(load_model(folder / "run")).judged, ranking, _CORES)
    return float((folder / "reranked.txt").read_text()), metrics_of(ranks)["MRR"]


def best_by(curve: Curve, seconds: float) -> float:
    # A copy is named for the moment at which it was made, which is a little after its mark.
    return max((mrr for time, mrr in curve if time < seconds + 0.5), default=0.0)


def plot(curves: Mapping[str, Curve], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for system, curve in curves.items():
        times, style = [0.0, *MARKS], ".-"
        if system.endswith("reranked"):  # from the moment at which it is ready
            times, style = [curve[-1][0], max(curve[-1][0], MARKS[-1])], "o-"
        axes.plot(np.array(times) / 60, [best_by(curve, t) for t in times], style, label=system)
    axes.set(xlabel="minutes of training, on two cores", ylabel="best validation MRR so far")
    axes.set(xlim=(0, MARKS[-1] / 60), ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
    print(f"The plot is in {path}", file=sys.stderr)
