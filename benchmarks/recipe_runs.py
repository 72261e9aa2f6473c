"""Test MRR on two cores, by the automatic recipe and by a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.long_runs import events, kgtrain, seconds_in
from benchmarks.runs import Bench


def accuracy(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """Filtered test metrics of `kgtrain train` with no flag but a seed, on each of --graphs."""
    yield "Graph", "MRR", "Hits@10", "Embeddings alone", "Best baseline", "Minutes"
    for data in bench.graphs:
        run = bench.work / "runs" / Path(data).name
        done = kgtrain("train", data, "--output", run, "--overwrite", "--seed", 1)
        (found,) = events(run, "compared")
        metrics, baseline = found["metrics"], max(b["MRR"] for b in found["baselines"].values())
        figures = metrics["MRR"], metrics["HITS@10"], (found["embeddings"] or metrics)["MRR"]
        yield run.name, *(f"{x:.4f}" for x in (*figures, baseline)), f"{done.seconds / 60:.1f}"


def recipes(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """Test MRR and minutes without a reranker: by the recipe, and with each of --configs."""
    yield "Recipe", "Test MRR", "Training, s", "Minutes, whole command"
    run = bench.work / "run"
    for config in [None, *bench.configs]:
        flags = ["--config", config] if config else []
        done = kgtrain("train", bench.data, "--output", run, "--overwrite", "--no_rerank", *flags)
        name, seconds = config.name if config else "automatic", seconds_in(run, "trained")
        yield name, done.out.split()[1], f"{seconds:.0f}", f"{done.seconds / 60:.1f}"
