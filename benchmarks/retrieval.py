"""The retrieval head: `quality DATA [flags of kgtrain train]`, or `chunks DATA`."""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from benchmarks.long_runs import Table, kgtrain, print_table
from kgtrain.config.reading import TEXTS
from kgtrain.core.system import peak_bytes
from kgtrain.data.descriptions import read_texts
from kgtrain.data.folders import named_files
from kgtrain.heads.text.recipe import TextSettings
from kgtrain.inference.model_folder import load_model

_TEXTS, _CHUNK, _STEPS = 1024, 32, 2


def quality(data: Path, flags: Sequence[str], run: Path) -> Table:
    yield "Heads", "Test MRR", "Minutes, whole command", "Peak MB"
    done = kgtrain("train", data, "--output", run, "--overwrite", "--no_rerank", *flags)
    heads = load_model(run).settings.objective
    yield (
        " ".join(heads),
        done.out.split()[1],
        f"{done.seconds / 60:.1f}",
        f"{done.peak_bytes / 1e6:,.0f}",
    )
    for head in heads if len(heads) > 1 else ():
        alone = kgtrain(
            "eval", run, "--objective", head, "--json", "--no_baselines", "--num_proc", 2
        )
        yield f"its {head} head", f"{json.loads(alone.out)['MRR']:.4f}", "", ""


def _steps(data: Path, size: int) -> tuple[int, int, float]:
    """The bytes of this process before the steps and at their peak, and the best one's seconds."""
    import torch

    from kgtrain.heads.text.encoder import Encoder, Tuner
    from kgtrain.kernels.cpu.jit import FEATURES
    from kgtrain.kernels.cpu.precision import BFLOAT16, fastest, has_amx

    encoder, random = Encoder.named(TextSettings.encoder), np.random.default_rng(0)
    _, texts = read_texts(named_files(data, TEXTS)["entity_text"], None)
    texts = texts.take(random.choice(len(texts), 2 * _TEXTS, replace=False))
    tokens, seconds = encoder.tokens(texts, TextSettings.max_tokens), []
    for weight in encoder.tunable():
        weight.requires_grad_()
    tuner, before = (
        Tuner(encoder, size, fastest(FEATURES, has_amx()) == BFLOAT16, lambda: None),
        psutil.Process().memory_info().rss,
    )
    for _ in range(_STEPS):
        start = perf_counter()
        queries, answers = tuner.features(tokens, random).chunk(2)
        torch.nn.functional.cross_entropy(queries @ answers.T / 20, torch.arange(_TEXTS)).backward()
        tuner.backward()
        seconds.append(perf_counter() - start)
    return before, peak_bytes(), min(seconds)


def chunks(data: Path) -> Table:
    yield "--encode_chunk_size", "MB before a step", "Peak MB", "Seconds a step"
    for size in (0, _CHUNK):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            before, peak, seconds = process.apply(_steps, (data, size))
        yield str(size), f"{before / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{seconds:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "benchmarks/run.sh retrieval", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("part", choices=("quality", "chunks"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, help="keep the run here")
    known, flags = parser.parse_known_args()
    if known.part == "chunks":
        if flags or known.output:
            parser.error("chunks takes no flags")
        print_table(
            f"The encoder's part of a step of {_TEXTS:,} pairs of texts.", chunks(known.data)
        )
    else:
        with tempfile.TemporaryDirectory() as folder:
            print_table(" ".join(flags), quality(known.data, flags, known.output or Path(folder)))
