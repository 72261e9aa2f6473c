"""What sharding costs in quality, what it gains in speed, and what a rank holds."""

import re
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.long_runs import Table, events, generate, kgtrain, seconds_in
from benchmarks.published import MODELS, flags_of
from benchmarks.runs import Bench
from kgtrain.config.file import read_settings

_RANKS, _STEPS_TIMED, _WIDTH = 4, 1500, 128
_MODES = {"in step": [], "overlapped": ["--async_update"]}


def shard_quality(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Test MRR of four ranks, with the settings and the number of triples of one process."""
    yield "Recipe", "Steps", "One process", *(f"{_RANKS} ranks, {mode}" for mode in _MODES)
    published = f"--recipe dglke {flags_of(models[0])} --steps {MODELS[models[0]].steps} --test"
    alone, run = bench.work / "alone", bench.work / "run"
    for recipe, flags in {
        f"DGL-KE's {models[0]}": published.split(),
        "automatic": ["--no_rerank"],
    }.items():
        runs = [
            kgtrain("train", bench.data, "--output", alone, "--overwrite", "--num_proc", 1, *flags)
        ]
        settings = read_settings(config := alone / "settings.toml")
        flags = [f"--{n}={-(-settings[n] // _RANKS)}" for n in ("eval_interval", "log_interval")]
        flags += f"--config {config} --sharded --num_proc {_RANKS} --overwrite".split()
        runs += [kgtrain("train", bench.data, "--output", run, *flags, *m) for m in _MODES.values()]
        yield recipe, f"{settings['steps']:,}", *(each.out.split()[1] for each in runs)


def shard_speed(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Two ranks against one process, on the automatic recipe for two cores."""
    yield "Workers", "Triples a second", "Ratio", "Bytes a triple", "Waiting"
    config, run = bench.work / "recipe.toml", bench.work / "run"
    config.write_text(kgtrain("train", bench.data, "--dry_run", "--no_rerank", "--num_proc", 2).out)
    common = f"--config {config} --steps {_STEPS_TIMED} --no_valid --no_test --no_checkpoints"
    cases = {"one process": ["--num_proc=1"], "two workers, shared tables": []}
    cases |= {f"two ranks, {mode}": ["--sharded", *flags] for mode, flags in _MODES.items()}
    cases["two ranks, in step, float32"] = ["--sharded", "--precision=float32"]
    figures: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, flags in cases.items():
            kgtrain("train", bench.data, "--output", run, "--overwrite", *common.split(), *flags)
            triples = _STEPS_TIMED * events(run, "started")[0]["triples_per_step"]
            seconds = max(event["seconds"] for event in events(run, "finished"))
            sent, waited = (
                sum(e[key] for e in events(run, "exchanged")) for key in ("sent", "waited")
            )
            figures[name].append(
                (triples / seconds, sent / triples, waited / seconds_in(run, "finished"))
            )
    for name, runs in figures.items():
        ratios = [run[0] / one[0] for run, one in zip(runs, figures["one process"], strict=True)]
        rate, sent, waited = map(median, zip(*runs, strict=True))
        ratio = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        yield name, f"{rate:,.0f}", ratio, f"{sent:,.0f}", f"{waited:.0%}"


def shard_memory(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Each of four ranks' peak on ten million entities, from reading the text to the test."""
    yield "Optimiser", "Command", "A quarter, GB", "Lead", "predicted", "Others", "predicted"
    entities, edges = 10**7, 5 * 10**7
    data, run = generate(bench.work / "large", entities, edges), bench.work / "run"
    for optimizer, state in {"Adagrad": _WIDTH, "RowAdagrad": 1}.items():
        shutil.rmtree(run, ignore_errors=True)
        flags = f"--hidden_dim {_WIDTH} --optimizer {optimizer} --sharded --num_proc {_RANKS} "
        flags += "--steps 12000 --neg_sample_size 250 --log_interval 500 --eval_interval 1500"
        estimates = kgtrain("train", data, "--dry_run", *flags.split()).out
        other, lead = (
            float(n.replace(",", "")) for n in re.findall(r"memory of.*: (\S+) MB", estimates)
        )
        quarter = (4 * entities * (_WIDTH + state) + 12 * edges) / _RANKS
        commands = {"train": [data, "--output", run, *flags.split()], "resume": ["--resume", run]}
        for name, arguments in commands.items():
            first, *rest = (peak / 1e9 for peak in _peaks(arguments))
            yield (
                *(optimizer, name, f"{quarter / 1e9:.2f}", f"{first:.2f}", f"{lead / 1e3:.2f}"),
                *(f"{min(rest):.2f}-{max(rest):.2f}", f"{other / 1e3:.2f}"),
            )
    shutil.rmtree(run)
    shutil.rmtree(data)


def _peaks(arguments: Sequence[object]) -> list[int]:
    """The kernel's record of each rank's greatest resident size, the lead's first."""
    peaks = {}
    with psutil.Popen(
        [sys.executable, "-m", "kgtrain", "train", *map(str, arguments)], stdout=2
    ) as lead:
        while lead.poll() is None:
            with suppress(psutil.Error, OSError):
                others = [
                    each for each in lead.children() if "spawn_main" in " ".join(each.cmdline())
                ]
                for process in [lead, *others]:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    if found := re.search(r"VmHWM:\s*(\d+)", status):
                        peaks[process.pid] = 1024 * int(found[1])
            time.sleep(0.1)
    if lead.returncode:
        sys.exit(f"that command ended with status {lead.returncode}")
    return [*peaks.values()]
