"""Test MRR of the embeddings alone on two cores, by the automatic recipe and by a file."""

from collections.abc import Iterator, Sequence

from benchmarks.long_runs import kgtrain, seconds_in
from benchmarks.runs import Bench


def recipes(bench: Bench, models: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """Test MRR and minutes without a reranker: by the recipe, and with each of --configs."""
    yield "Recipe", "Test MRR", "Training, s", "Minutes, whole command"
    run = bench.work / "run"
    for config in [None, *bench.configs]:
        flags = ["--config", config] if config else []
        done = kgtrain("train", bench.data, "--output", run, "--overwrite", "--no_rerank", *flags)
        name, seconds = config.name if config else "automatic", seconds_in(run, "trained")
        yield name, done.out.split()[1], f"{seconds:.0f}", f"{done.seconds / 60:.1f}"
