"""Validation MRR against training time. Every system's copies of its tables are ranked alike."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import peers
from benchmarks.runs import ENVIRONMENT, Bench, first_cores
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.data.graph import Graph
from kgtrain.data.sources import load_graph
from kgtrain.inference.evaluator import Evaluator, Ranking
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model import scorer_of

Calibrator = list[tuple[float, float]]  # (seconds, MRR)

MARKS = (5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 300, 420, 600)
DRIVERS = {"kgtrain": "ours", "DGL-KE": "dglke", "PyTorch-BigGraph": "biggraph", "PyKEEN": "pykeen"}
_CORES, _TRIPLES = 2, 5000
_COLUMNS = (60, 120, 180, 300, 600)


def race(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """The best validation MRR so far of four systems on two cores, for ten minutes each."""
    yield "System", *(f"{seconds} s" for seconds in _COLUMNS)
    graph, curves = load_graph(str(bench.data)), {}
    for system, driver in DRIVERS.items():
        curves[system] = curve = rank_copies(graph, drive(bench, driver))
        yield system, *(f"{best_by(curve, seconds):.3f}" for seconds in _COLUMNS)
    plot(curves, bench.work / "race.svg")


def drive(bench: Bench, driver: str) -> Path:
    """The folder of its copies."""
    out, is_ours = bench.work / "race" / driver, driver == "ours"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    python = sys.executable if is_ours else peers.install(driver, bench.work) / "python"
    command = [python, "-m", f"benchmarks.drivers.{driver}", bench.data, out, *MARKS]
    paths = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYSTOW_HOME": str(out)}
    cores = first_cores(_CORES)
    with (
        open(bench.work / "log.txt", "a", encoding="utf-8") as log,
        subprocess.Popen(
            [*map(str, command), *["--", "--no_test", "--no_rerank"] * is_ours],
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


def rank_copies(graph: Graph, folder: Path) -> Calibrator:
    """Filtered MRR on a fixed sample of the validation split. Every copy is of a ComplEx."""
    entities, relations = json.loads((folder / "names.json").read_bytes())
    theirs = Graph(
        pa.array(entities, pa.large_string()), pa.array(relations, pa.large_string()), {}
    )
    splits = {name: graph.renumbered(name, theirs, True) for name in graph.splits}
    curve = []
    for path in folder.glob("*.npz"):
        tables = {name: np.ascontiguousarray(table) for name, table in np.load(path).items()}
        model = ModelSettings(
            model_name="ComplEx",
            hidden_dim=tables[ENTITIES].shape[1],
            inverse_relations=len(tables[RELATIONS]) > len(relations),
        )
        compute, known = ComputeSettings(num_thread=_CORES), [*splits.values()]
        asked = len(tables[ENTITIES]), splits["valid"], known, EvalSettings(), compute
        ranks = Evaluator(Ranking(*asked, most=_TRIPLES)).ranks(scorer_of(model, tables, compute))
        curve.append((float(path.stem), metrics_of(ranks)["MRR"]))
    return sorted(curve)


def best_by(curve: Calibrator, seconds: float) -> float:
    # A copy is named for the moment at which it was made, which is a little after its mark.
    return max((mrr for time, mrr in curve if time < seconds + 0.5), default=0.0)


def plot(curves: Mapping[str, Calibrator], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for system, curve in curves.items():
        times = (0, *MARKS)
        axes.plot(np.array(times) / 60, [best_by(curve, t) for t in times], ".-", label=system)
    axes.set(xlabel="minutes of training, on two cores", ylabel="best validation MRR so far")
    axes.set(xlim=(0, MARKS[-1] / 60), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
    print(f"The plot is in {path}", file=sys.stderr)
