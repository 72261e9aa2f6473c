"""What sharding costs in quality, what it gains in speed, and what a rank holds."""

import re
import shutil
import sys
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.long_runs import Table, events, generate, kgtrain, seconds_in
from benchmarks.namespaces import on_two_hosts
from benchmarks.published import MODELS, flags_of
from benchmarks.runs import Bench
from kgtrain.config import cluster, cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.file import read_settings
from kgtrain.config.settings import Settings

_RANKS, _STEPS_TIMED, _WIDTH = 4, 1500, 128
# Entities, training triples, floats in a row, and some (hosts, ranks).
_PLANS = {
    "Freebase": (86_000_000, 305_000_000, 400, [(4, 32), (16, 128)]),
    "A billion entities": (10**9, 5 * 10**9, 128, [(16, 256)]),
}
_PLANNED_RELATIONS = 15_000


def _recipe(bench: Bench) -> Path:
    """The automatic one for two cores."""
    config = bench.work / "recipe.toml"
    config.write_text(kgtrain("train", bench.data, "--dry_run", "--no_rerank", "--num_proc", 2).out)
    return config


def shard_quality(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Test MRR of two and four ranks, with the settings and the triples of one process."""
    yield "Recipe", "Steps", "One process", "2 ranks", f"{_RANKS} ranks"
    published = f"--recipe dglke {flags_of(models[0])} --steps {MODELS[models[0]].steps} --test"
    alone, run = bench.work / "alone", bench.work / "run"
    for recipe, (flags, mode) in {
        "automatic, overlapped": (["--config", str(_recipe(bench))], "--async_update"),
        f"DGL-KE's {models[0]}, in step": (published.split(), "--no_async_update"),
    }.items():
        runs = [
            kgtrain("train", bench.data, "--output", alone, "--overwrite", "--num_proc", 1, *flags)
        ]
        settings = read_settings(config := alone / "settings.toml")
        for ranks in (2, _RANKS):
            own = [f"--{n}={-(-settings[n] // ranks)}" for n in ("eval_interval", "log_interval")]
            own += f"--config {config} --sharded --num_proc {ranks} --overwrite {mode}".split()
            runs.append(kgtrain("train", bench.data, "--output", run, *own))
        yield recipe, f"{settings['steps']:,}", *(each.out.split()[1] for each in runs)


def shard_speed(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Two ranks against one process, on the automatic recipe for two cores. It takes root."""
    yield "Workers", "Triples a second", "Ratio", "predicted", "Bytes", "predicted", "Waiting"
    run = bench.work / "run"
    common = f"train {bench.data} --output {run} --overwrite --config {_recipe(bench)} -rc 0.005"
    common += f" --steps {_STEPS_TIMED} --no_valid --no_test --no_checkpoints"
    cases: dict[str, tuple[Callable[..., object], str]] = {
        "one process": (kgtrain, "--num_proc 1"),
        "two workers, shared tables": (kgtrain, ""),
        "two ranks on one host": (kgtrain, "--sharded --async_update"),
        "two hosts": (on_two_hosts, "--async_update"),
        "two hosts, in step": (on_two_hosts, ""),
        "two hosts, no local negatives": (on_two_hosts, "--async_update --local_negatives 0"),
        "two hosts, relayed at once": (partial(on_two_hosts, delay=0), "--async_update"),
        "two hosts, relayed after 1 ms": (partial(on_two_hosts, delay=1e-3), "--async_update"),
    }
    figures: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, (command, flags) in cases.items():
            command(*common.split(), *flags.split())
            triples = _STEPS_TIMED * events(run, "started")[0]["triples_per_step"]
            seconds = max(event["seconds"] for event in events(run, "finished"))
            sent, waited = (
                sum(e[key] for e in events(run, "exchanged")) for key in ("sent", "waited")
            )
            figures[name].append(
                (triples / seconds, sent / triples, waited / seconds_in(run, "finished"))
            )
    alone, _ = _predicted(f"{common} --num_proc 1", 1)
    for name, runs in figures.items():
        (command, flags), predicted = cases[name], ["", ""]
        if not isinstance(command, partial):
            is_apart = command is on_two_hosts
            steps, by_triple = _predicted(
                f"{common} {flags}" + " --sharded" * is_apart, 1 + is_apart
            )
            predicted = [f"{steps / alone:.2f}x", by_triple]
        ratios = [run[0] / one[0] for run, one in zip(runs, figures["one process"], strict=True)]
        rate, sent, waited = map(median, zip(*runs, strict=True))
        ratio = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        yield (
            name,
            f"{rate:,.0f}",
            ratio,
            predicted[0],
            f"{sent:,.0f}",
            predicted[1],
            f"{waited:.0%}",
        )


def _predicted(line: str, hosts: int) -> tuple[float, str]:
    """By a dry run: the steps of all workers in a millisecond, and the bytes of a triple."""
    said = kgtrain(*line.split(), "--dry_run").out
    step = re.findall(r"(\S+) ms\b", said)[hosts - 1]
    sent = re.search(r"(\S+) bytes a triple", said)
    return tomllib.loads(said)["num_proc"] / float(step), sent[1] if sent else "0"


def shard_plans(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """What `--dry_run` would estimate for two graphs that are not at hand."""
    recipe = "model_name", "loss_genre", "batch_size", "neg_sample_size", "optimizer"
    common = dict(zip(recipe, ("ComplEx", "Logistic", 1000, 200, "RowAdagrad"), strict=True))
    yield (
        *("Graph", "Hosts", "Ranks", "A rank, GB", "A host, GB", "A checkpoint, GB"),
        *("Bytes a triple", "A host's link, Gbit/s", "A round, ms", "An epoch, min"),
    )
    for name, (entities, triples, width, clusters) in _PLANS.items():
        for hosts, ranks in clusters:
            own = {"hidden_dim": width, "num_proc": ranks, "sharded": True, "async_update": True}
            settings, sizes = Settings.pick(common | own), (entities, _PLANNED_RELATIONS)
            each = sum(cluster.rank_bytes(settings, *sizes, {"train": triples}, 0).values())
            sent = cost.wire_bytes(settings, *cost.pulled_rows(settings, *sizes))
            found = cluster.on_hosts(settings, RunFacts(*sizes, triples), hosts, each, sent)
            held, seconds = cost.table_bytes(settings, *sizes)[1], found.round_seconds
            yield (
                *(name, str(hosts), str(ranks), f"{each / 1e9:.1f}", f"{found.memory / 1e9:.0f}"),
                *(f"{held / 1e9:.0f}", f"{sent / settings.triples:,.0f}"),
                *(f"{8 * found.sent / seconds / 1e9:.1f}", f"{1e3 * seconds:.0f}"),
                f"{settings.epoch_steps(triples) / ranks * seconds / 60:.0f}",
            )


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
        quarter = (4 * entities * (_WIDTH + state) + 24 * edges) / _RANKS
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
