"""The reranker on unseen entities, and what it costs."""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import kgtrain as api
from benchmarks.long_runs import Table, events, generate, kgtrain, print_table, seconds_in
from kgtrain.cli.entry import command
from kgtrain.inference.model_folder import load_model

_QUESTIONS, _STEPS = 300, 6000
_VALID = 20_000  # triples, which are more than the reranker takes
# The recipe's width for a large graph, and a small part of its six epochs.
_SHORT = "--hidden_dim", 256, "--steps", _STEPS, "--no_valid", "--no_checkpoints"
_SMALL = "--hidden_dim", 16, "--steps", 200, "--no_rerank", "--regularization_coef", 0.01


def unseen(paths: Sequence[Path], work: Path, flags: Sequence[str]) -> Table:
    """Test MRR on the graph whose name adds _ind to each one's. The embeddings have no part."""
    yield "Graph", "MRR", "Seconds, with the fit"
    for data in paths:
        kgtrain("train", data, "--output", work / data.name, "--overwrite", *_SMALL)
        done = kgtrain("eval", work / data.name, "--graph", f"{data}_ind", "--json", *flags)
        yield data.name, f"{json.loads(done.out)['MRR']:.4f}", f"{done.seconds:.0f}"


def answers(paths: Sequence[Path], work: Path, flags: Sequence[str]) -> Table:
    """For each run: the median time of a test question, and how often a rule supports a triple."""
    yield "Run", "Loaded, ms", "The command, s", "Test facts supported", "Random tails supported"
    random = np.random.default_rng(0)
    for run in paths:
        model, test = api.load(run), load_model(run).graph.splits["test"]
        ids, seconds = random.permutation(test)[:_QUESTIONS].tolist(), []
        facts = [(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in ids]
        for number, (head, relation, tail) in enumerate(facts):
            start = time.perf_counter()
            model.predict(*((head, relation) if number % 2 else (None, relation, tail)))
            seconds.append(time.perf_counter() - start)
        asked = "predict", run, f"--head={facts[0][0]}", f"--relation={facts[0][1]}", *flags
        whole = np.median([kgtrain(*asked).seconds for _ in range(3)])
        others = [(h, r, model.entities[random.integers(len(model.entities))]) for h, r, _ in facts]
        rows = (model.predict(queries=each, explain=True) for each in (facts, others))
        shares = (f"{np.mean([bool(row['rules']) for row in own]):.0%}" for own in rows)
        yield run.name, f"{1000 * np.median(seconds):.1f}", f"{whole:.1f}", *shares


def hub(paths: Sequence[Path], work: Path, flags: Sequence[str]) -> Table:
    """Chains of three entities, whose first are all joined to one hub of so many edges."""
    yield "The hub's edges", "Rules and reranker, s", "Asking the hub, s", "Its neighbour, s"
    for edges in (int(path.name) for path in paths):
        steps = [(f"{x}{k}", "next", f"{y}{k}") for k in range(10_000) for x, y in ("ab", "bc")]
        skips = [(f"a{k}", "skip", f"c{k}") for k in range(10_000)]
        train = [*steps, *skips[1000:], *((f"a{k}", "in", "hub") for k in range(edges))]
        small = {"hidden_dim": 16, "steps": 200, "regularization_coef": 0.01, "rerank": True}
        data, run, seconds = {"train": train, "valid": skips[:1000]}, work / "hub", []
        model = api.train(data, output=run, overwrite=True, **small)  # type: ignore[call-overload]
        for question in [("a1", "skip"), (None, "in", "hub"), ("a2", "skip")]:  # the first loads
            start = time.perf_counter()
            model.predict(*question, explain=True)
            seconds.append(f"{time.perf_counter() - start:.2f}")
        yield f"{edges:,}", f"{seconds_in(run, 'reranked'):.0f}", *seconds[1:]


def scale(paths: Sequence[Path], work: Path, flags: Sequence[str]) -> Table:
    """A short run on generated graphs of so many entities, with five edges each."""
    yield "Entities", "Flag", "Triples a second", "Reranker, s", "Whole command, s", "Peak GB"
    for entities in (int(path.name) for path in paths):
        data, run = generate(work / "large", entities, 5 * entities, _VALID), work / "run"
        for flag in ("--no_rerank", "--rerank"):
            done = kgtrain("train", data, "--output", run, "--overwrite", flag, *_SHORT, *flags)
            triples = _STEPS * events(run, "started")[0]["triples_per_step"]
            rate, fit = triples / seconds_in(run, "trained"), seconds_in(run, "reranked")
            figures = (f"{figure:,.0f}" for figure in (rate, fit, done.seconds))
            yield f"{entities:,}", flag, *figures, f"{done.peak_bytes / 1e9:.1f}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (unseen, answers, hub, scale)}
    parser = argparse.ArgumentParser("benchmarks/run.sh reranking", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", nargs="+", type=Path, help="graphs, runs or sizes")
    parser.add_argument("--work", type=Path, help="a folder to keep the runs in")
    given, more = parser.parse_known_args()
    with command(parser.prog), tempfile.TemporaryDirectory() as passing:
        part = parts[given.part]
        print_table(part.__doc__, part(given.paths, given.work or Path(passing), more))
