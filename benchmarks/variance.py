"""What diagnostics cost and find, whether SCSG pays, and whether the advice holds."""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import kgtrain
from benchmarks import long_runs
from benchmarks.long_runs import Table, events, generate, print_table, seconds_in
from kgtrain.diagnostics.measurement import NONE

Flags = Mapping[str, Any]

_RATES, _SEEDS = (0.1, 0.3, 0.9), (1, 2, 3)
_SMALL = {"hidden_dim": 128, "regularization_coef": 0.03, "gradient_samples": 0, "num_proc": 1}
_SETUPS: dict[str, Flags] = {
    "Starved of negatives": {"neg_sample_size": 4, "chunk_size": 250, "neg_deg_sample": False},
    "Starved of batch": {"batch_size": 16, "neg_sample_size": 64, "neg_deg_sample": False},
    "Neither": {"neg_sample_size": 250},
}


def overhead(data: Path, work: Path, seconds: float) -> Table:
    done = long_runs.kgtrain(
        "train", data, "--output", run := work / "run", "--diagnostics", "--no_rerank"
    )
    spent, found = seconds_in(run, "diagnosed"), events(run, "diagnosed")
    for name, whole in {"command": done.seconds, "training": seconds_in(run, "trained")}.items():
        print(
            f"{spent:.1f} s of the {name}'s {whole:.0f} s: they add {spent / (whole - spent):.1%}"
        )
    yield "Rows", "Epoch", *map(str, found[0]["found"]["positions"]), "Recurring", "From negatives"
    for part in found[0]["found"]["parts"]:
        for event in found:
            own = event["found"]["parts"][part]
            ratios = (f"{ratio:.2f}" for ratio, _ in own["ratio"])
            shares = (f"{own[name][0]:.0%}" for name in ("recurring", "from_negatives"))
            yield part, str(event["epoch"]), *ratios, *shares


def agreement(data: Path, work: Path, seconds: float) -> Table:
    """Both forms step through the same megabatches, so the estimate's errors are the only gap."""
    yield "Figure", "Estimates", "Within one standard error", "Within two", "Largest gap"
    model = kgtrain.train(
        data, output=work / "run", seed=1, hidden_dim=128, progress=False, rerank=False
    )
    (rough,), (exact,) = (model.diagnose(exact_gradient=each) for each in (False, True))
    for name in ("plain_error", "corrected_error", "ratio", "full_gradient"):
        ours, theirs = (
            np.reshape([part[name] for part in each["parts"].values()], (-1, 2))
            for each in (rough, exact)
        )
        gaps = np.abs(ours[:, 0] - theirs[:, 0]) / ours[:, 1]
        yield name, str(len(gaps)), *(str(np.sum(gaps <= k)) for k in (1, 2)), f"{gaps.max():.1f}"


def _trained(data: Path, run: Path, flags: Flags) -> tuple[kgtrain.Model, float]:
    plain: dict[str, Any] = {"valid": False, "test": False, "seed": 1, **flags}
    model = kgtrain.train(data, output=run, overwrite=True, progress=False, rerank=False, **plain)
    return model, max(event["seconds"] for event in events(run, "finished"))


def _steps_a_second(data: Path, run: Path, flags: Flags) -> float:
    steps = 100
    while (seconds := _trained(data, run, {**flags, "steps": steps})[1]) < 2:
        steps *= 3
    return steps / seconds


def _mrr(model: kgtrain.Model) -> float:
    return model.evaluate(split="valid", baselines=False, num_thread=2)["MRR"]


def race(data: Path, work: Path, seconds: float) -> Table:
    """Each cell is a whole run, whose rate falls to zero. The shortest chooses the first rate."""
    budgets, run = [seconds, 2 * seconds, 4 * seconds], work / "run"
    yield "", "--lr", *(f"About {each:g} s" for each in budgets)
    model = kgtrain.train(data, output=run, seed=1, epochs=4, progress=False, rerank=False)
    chosen = model._stored.trained_with
    names = "batch_size", "chunk_size", "neg_sample_size", "regularization_coef"
    plain = {name: chosen[name] for name in names} | {"hidden_dim": 512, "num_proc": 2}
    scsg = plain | {"variance_reduction": "scsg"}
    paces = [_steps_a_second(data, run, flags) for flags in (plain, scsg)]
    factor = paces[0] / paces[1]
    chunks = round(factor * plain["batch_size"] / plain["chunk_size"])
    larger = plain | {"batch_size": chunks * plain["chunk_size"]}
    kinds = {
        f"Plain, batches of {plain['batch_size']:,}": (plain, paces[0]),
        f"SCSG, at {factor:.1f} times a step's time": (scsg, paces[1]),
        f"Plain, batches of {larger['batch_size']:,}": (larger, _steps_a_second(data, run, larger)),
    }

    def cell(flags: Flags, steps: float, lr: float) -> tuple[float, float]:
        model, took = _trained(data, run, {**flags, "steps": round(steps), "lr": lr})
        return _mrr(model), took

    for name, (flags, schedule) in kinds.items():
        first, lr = max((cell(flags, schedule * seconds, lr), lr) for lr in _RATES)
        cells = [first, *(cell(flags, schedule * each, lr) for each in budgets[1:])]
        yield name, f"{lr:g}", *("{:.4f} in {:.0f} s".format(*each) for each in cells)


def advice(data: Path, work: Path, seconds: float) -> Table:
    """Each change gets the same time. A cell is validation MRR, and then the gain foretold."""
    yield "Set-up", "Advice", "Best", "As it is", "More negatives", "A larger batch", "SCSG"
    run = work / "run"

    def tried(flags: Flags) -> tuple[float, float, kgtrain.Model]:
        steps = round(seconds * _steps_a_second(data, run, flags))
        models = (_trained(data, run, {**flags, "steps": steps, "seed": s})[0] for s in _SEEDS)
        mrrs = [_mrr(model := each) for each in models]
        return float(np.mean(mrrs)), float(np.std(mrrs, ddof=1) / len(mrrs) ** 0.5), model

    for name, own in _SETUPS.items():
        flags = {**_SMALL, **own}
        mrr, error, model = tried(flags)
        advised = model.diagnose()[0]["advice"]
        mrrs, cells = {NONE: mrr}, [f"{mrr:.4f} ± {error:.4f}"]
        for change, option in advised["options"].items():
            mrrs[change], error, _ = tried(flags | option["flags"])
            cells.append(f"{mrrs[change]:.4f} ± {error:.4f} ({option['gain']:.1f}x)")
        yield name, advised["change"], max(mrrs, key=mrrs.__getitem__), *cells


def report(data: Path, work: Path, seconds: float) -> Table:
    yield "Entities", "Seconds", "MB of HTML", "Peak MB"
    graph, run, page = generate(work / "large", 10**6, 5 * 10**6), work / "run", work / "run.html"
    flags = "--hidden_dim 400 --steps 3000 --diagnostics --no_test -rc 0.005"
    long_runs.kgtrain("train", graph, "--output", run, *flags.split())
    done = long_runs.kgtrain("report", run, "--output", page)
    sizes = f"{page.stat().st_size / 1e6:.2f}", f"{done.peak_bytes / 1e6:,.0f}"
    yield "1,000,000", f"{done.seconds:.0f}", *sizes


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, agreement, race, advice, report)}
    parser = argparse.ArgumentParser("benchmarks/run.sh variance", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "data", type=Path, nargs="?", help="for all but report, which makes its own"
    )
    parser.add_argument("--seconds", type=float, help="of a run in race and advice [10]")
    parser.add_argument("--work", type=Path, help="keep the runs here")
    given = parser.parse_args()
    if (given.data is None) != (given.part == "report"):
        parser.error("report takes no DATA, and the others need it")
    if given.seconds and given.part not in ("race", "advice"):
        parser.error("--seconds is for race and advice")
    with tempfile.TemporaryDirectory() as folder:
        rows = parts[given.part](given.data, given.work or Path(folder), given.seconds or 10)
        print_table(f"{given.part}: {given.data or 'a generated graph'}", rows)
