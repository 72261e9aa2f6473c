"""Whole commands on one GPU and on several, against the same on the CPU."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import kgtrain
from kgtrain.config.spec import ScoreSpec
from kgtrain.distributed import supervisor
from kgtrain.heads.link.device_loss import DeviceLoss
from kgtrain.heads.link.device_step import DeviceSteps, owned_rows
from kgtrain.kernels.cuda import devices
from kgtrain.storage import staged
from kgtrain.training import trainer, workers
from kgtrain.training.loop import Meter
from tests import threads
from tests.gpu.support import small_graph
from tests.support import (
    MODELS,
    WIDENED,
    assert_close,
    at_call,
    change_table,
    events,
    interrupt,
    metrics_in,
    printed_metrics,
    saved_settings,
    settings_for,
    tables_of,
)

SMALL = "--hidden_dim 10 --batch_size 20 --neg_sample_size 5 --seed 0 --precision float32"
TRAIN = f"kgtrain train graph {SMALL} --no_valid --no_test --lr 0.05 --init_size 0.3 --overwrite"
MARGINS = "--recipe dglke -adv -g 3 -rc 1e-3"
RECIPES = [
    *(f"{MARGINS} --model_name {name}{WIDENED.get(name, '')}" for name in MODELS),
    "-rc 0.05",
    "-rc 0.05 --relation_prediction 0.5 --neg_sample_size -1",
]
DGLKE = (
    "--data_path graph --dataset g --format raw_udd_hrt --data_files train.tsv valid.tsv test.tsv"
)


@pytest.fixture(autouse=True)
def graph(tmp_path):
    return small_graph(tmp_path / "graph")


@pytest.fixture
def ranks_as_threads(monkeypatch, stand_in):
    monkeypatch.setattr(workers, "leading", threads.leading)


def assert_same_training(cli, first, second, steps=13):
    cli(f"{TRAIN} {first} --steps 0 --output start")
    for name, flags in {"first": first, "second": second}.items():
        cli(f"{TRAIN} {flags} --steps {steps} --log_interval 3 --output {name}")
    for name, start in tables_of("start").items():
        assert_close(tables_of("second")[name] - start, tables_of("first")[name] - start, 2e-3)
    losses = [[e["losses"] for e in events(run, "interval")] for run in ("first", "second")]
    assert losses[0] and losses[1] == [pytest.approx(each, rel=1e-3) for each in losses[0]]


def test_it_learns_umls(cli, gpus, shared):
    def mrr(flags):
        line = f"kgtrain train --output run --overwrite --seed 0 --hidden_dim 64 -rc 0.01 {flags}"
        return float(cli(f"{line} --epochs 30", shared / "data/umls").out.split()[1])

    assert mrr(gpus(1)) > max(0.85, mrr("--gpu -1") - 0.03)


@pytest.mark.parametrize("flags", ["", "--mix_cpu_gpu --async_update --rel_part"])
def test_it_learns_the_sample(cli, gpus, flags):
    sizes = "--hidden_dim 32 --steps 300 --batch_size 250 --neg_sample_size 125 -rc 0.01"
    result = cli(f"kgtrain train sample --output run --seed 0 {gpus(1)} {sizes} {flags}")
    assert float(result.out.split()[1]) > 0.6 and "note:" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--rel_part --num_thread 2"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_host_tables_train_as_on_the_cpu(cli, gpus, recipe, more):
    assert_same_training(cli, recipe, f"{recipe} {gpus(1)} --mix_cpu_gpu {more}")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("recipe", [*RECIPES, f"{MARGINS} --rel_part"])
def test_shards_train_as_on_the_cpu(cli, ranks_as_threads, recipe, ranks):
    on_gpus = f"--gpu {' '.join(map(str, range(ranks)))}"
    assert_same_training(cli, f"{recipe} --sharded --num_proc {ranks}", f"{recipe} {on_gpus}")


@pytest.mark.parametrize("recipe", [MARGINS, "-rc 0.05"])
def test_so_do_shards_that_resume_within_a_round_and_plan_often(
    cli, ranks_as_threads, monkeypatch, recipe
):
    monkeypatch.setattr(staged, "_MOST_ROUNDS", 3)
    for run, flags in {"first": "--sharded --num_proc 3", "second": "--gpu 0 1 2"}.items():
        cli(f"{TRAIN} {recipe} {flags} --steps 4 --output {run}")
        cli(f"kgtrain train --resume {run} --steps 26")
    for name, table in tables_of("first").items():
        assert_close(tables_of("second")[name], table, 1e-3)


@pytest.mark.parametrize("recipe", [MARGINS, "-rc 0.05"])
def test_so_does_a_lone_shard(cli, gpus, monkeypatch, recipe):
    """Which is how a machine with one GPU can run the exchanges, and NCCL."""

    @contextmanager
    def alone(*_):
        with supervisor.leading(None, 1, 60) as group:
            yield workers.ShardedWorkers(group)

    monkeypatch.setattr(trainer, "worker_group", alone)
    assert_same_training(cli, recipe, f"{recipe} {gpus(1)}")
    assert events("second", "exchanged")


PLACES = {
    "--gpu 0": "",
    "--gpu 0 --mix_cpu_gpu --rel_part": "",
    "--gpu 0 1 2": "--sharded --num_proc 3",
}


@pytest.fixture
def types(graph):
    """Of which the rarer relations take only some."""
    (graph / "entity_types.tsv").write_text("".join(f"e{k}\tt{k % 20}\n" for k in range(41)))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("recipe", [MARGINS, "-rc 0.05"])
def test_typed_negatives_train_as_on_the_cpu(cli, ranks_as_threads, types, recipe, place):
    flags = f"{recipe} --typed_negatives"
    assert_same_training(cli, f"{flags} --no_fused {PLACES[place]}", f"{flags} {place}")


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("more", ["", "--typed_negatives --optimizer RowAdagrad"])
def test_a_decoder_trains_as_on_the_cpu(cli, ranks_as_threads, types, more, place):
    cli(f"{TRAIN} -rc 0.05 --steps 20 --output keys")
    kgtrain.load("keys").build_memory("memory", temperature=1)
    flags = f"--objective memory --memory memory -rc 0.05 {more}"
    assert_same_training(cli, f"{flags} --no_fused {PLACES[place]}", f"{flags} {place}")


@pytest.mark.slow
def test_two_workers_share_a_gpu(cli, gpus):
    sizes = "--hidden_dim 32 --steps 300 --batch_size 250 --neg_sample_size 125 -rc 0.01"
    line = f"kgtrain train sample --output run {gpus(1)} --num_proc 2 --rel_part {sizes}"
    assert float(cli(line).out.split()[1]) > 0.6


def test_so_do_real_ranks(cli, gpus):
    assert_same_training(cli, f"{MARGINS} --sharded --num_proc 2", f"{MARGINS} {gpus(2)}")
    assert all(each["sent"] > 0 for each in events("second", "exchanged"))


@pytest.mark.parametrize("flags", ["--gpu 0 --mix_cpu_gpu", "--gpu 0 1"])
def test_an_overlapped_step_lacks_the_last_update_and_none_is_lost(cli, ranks_as_threads, flags):
    """Every gradient is 1 here, so a row shows how many updates it has had."""
    seen, rounds = [], 6

    def losses(_, turn, rows, ids, inputs):
        seen.append(rows["relations"][-1, 0].item())
        return (rows["relations"][-1].sum() + 0 * rows["entities"].sum()) * torch.eye(4)[2]

    ranks = flags.count("1") + 1
    line = f"{TRAIN} {flags} -rc 0 --relation_prediction 1 --lr_decay 0 --init_size 1e-9"
    with (
        patch.object(DeviceLoss, "losses", losses),
        patch("kgtrain.training.schedule.CheckpointTrigger.is_due", lambda *_: False),
    ):
        cli(f"{line} --async_update --steps {ranks * rounds} --output run")
    after = -0.05 * np.cumsum([0, *np.arange(1, rounds + 1) ** -0.5])
    assert sorted(seen)[::-ranks] == pytest.approx([0, *after[:-2]], abs=1e-6)
    assert tables_of("run")["relations"][-1] == pytest.approx(after[-1], abs=1e-6)


@pytest.mark.parametrize("flags", ["", "--async_update", "--rel_part --async_update"])
def test_a_slow_device_changes_nothing(cli, stand_in, monkeypatch, flags):
    """The stand-in computes at once. This one waits until the side stream waits for it."""
    monkeypatch.setattr("kgtrain.training.schedule._SECONDS_BETWEEN_LOOKS", 10**6)
    monkeypatch.setattr("kgtrain.training.loop._PROGRESS_SECONDS", 10**6)
    line = f"{TRAIN} {MARGINS} --gpu 0 --mix_cpu_gpu {flags} --steps 20 --output"
    cli(f"{line} quick")
    queue, run = [], DeviceSteps.run

    def catch_up(_):
        while queue:
            run(*queue.pop(0))

    monkeypatch.setattr(DeviceSteps, "run", lambda *arguments: queue.append(arguments))
    monkeypatch.setattr(devices.Device, "join", catch_up)
    cli(f"{line} slow")
    assert all(map(np.array_equal, tables_of("slow").values(), tables_of("quick").values()))


def test_owned_relations_reach_the_host_only_when_published(cli, gpus):
    seen, take = [], DeviceSteps.take

    def watched(steps, *arguments):
        seen.append(steps.store._homes["relations"].values.array.sum())
        take(steps, *arguments)

    flags = f"{gpus(1)} --mix_cpu_gpu --rel_part --valid --eval_interval 4 --no_keep_best -rc 0"
    with patch.object(DeviceSteps, "take", watched):
        cli(f"{TRAIN} {flags} --steps 8 --output run")
    assert seen == [seen[0]] * 4 + [seen[4]] * 4
    assert len({seen[0], seen[4], tables_of("run")["relations"].sum()}) == 3


def test_a_worker_keeps_the_relations_that_no_other_has():
    flags = {"rel_part": True, "inverse_relations": True, "gpu": (0,), "mix_cpu_gpu": True}
    settings, kept = settings_for("TransR", **flags), {}
    specs = ScoreSpec.of(settings.model).tables(9, 5)

    class Worker:
        def run(self, group, _):
            edges = np.array([[0, r, 0] for r in ([0, 1, 1], [0, 3, 4])[group.rank]])
            rows = owned_rows(settings, specs, edges, group)
            kept[group.rank] = {name: ids.tolist() for name, ids in rows.items()}

    with threads.leading(Worker(), 2) as group:
        Worker().run(group, None)
    for rank, ids in enumerate([[1, 6], [3, 4, 8, 9]]):
        assert kept[rank] == {"relations": ids, "projections": ids}


def test_dglkes_published_command_for_eight_gpus(cli, gpus):
    flags = "--num_proc 8 --num_thread 4 --mix_cpu_gpu --async_update --force_sync_interval 1000"
    flags += " --rel_part --model_name ComplEx --test -adv --batch_size_eval 16"
    line = f"dglke_train {DGLKE} {SMALL} {gpus(8)} {flags} -g 3 --lr 0.1"
    result = cli(f"{line} --max_step 60")
    assert "proc 7 takes" in result.out
    cli(f"dglke_train {DGLKE} {SMALL} --model_name ComplEx -g 3 --max_step 0")
    trained, start = (tables_of(f"ckpts/ComplEx_g_{number}") for number in (0, 1))
    assert all((trained[name] != start[name]).any(axis=1).all() for name in start)
    assert json.loads(Path("ckpts/ComplEx_g_0/config.json").read_text())["gpu"] == [*range(8)]
    again = cli(f"dglke_eval {DGLKE} --model_path ckpts/ComplEx_g_0")
    mrrs = [each.out.split("MRR")[1].split()[:2] for each in (result, again)]
    assert mrrs[0][1] == mrrs[1][1]


@pytest.mark.parametrize("flags", ["", "--mix_cpu_gpu", "--neg_sample_size_eval 9 --seed 1"])
@pytest.mark.parametrize("recipe", RECIPES[:-1])
def test_ranks_are_the_cpus(cli, gpus, monkeypatch, recipe, flags):
    monkeypatch.setattr("kgtrain.inference.evaluator.TRIPLES_PER_BLOCK", 7)
    monkeypatch.setattr("kgtrain.inference.evaluator.CANDIDATES_PER_BLOCK", 1)
    cli(f"{TRAIN} {recipe} --steps 0 --output run")
    entities = np.load("run/model/entities.npy")
    entities[::3] = entities[0]  # ties count against the true triple
    change_table("run/model", "entities", entities)
    line = f"kgtrain eval run --json {flags}"
    assert cli(f"{line} {gpus(1)}").out == cli(line).out


@pytest.mark.parametrize("flags", ["--gpu 0", "--gpu 0 --mix_cpu_gpu --rel_part", "--gpu 0 1 2"])
def test_the_best_model_is_saved_and_tested(cli, ranks_as_threads, flags):
    line = f"kgtrain train graph {SMALL} {flags} -rc 0.01 --steps 60 --eval_interval 4 --output run"
    tested = cli(f"{line} --patience 0").out
    (kept,) = events("run", "kept")
    assert len({e["metrics"]["MRR"] for e in events("run", "evaluated")}) > 3
    assert (
        metrics_in(cli("kgtrain eval run --json").out) == events("run", "evaluated")[-1]["metrics"]
    )
    assert printed_metrics(tested) == printed_metrics(cli("kgtrain eval run").out) != []
    valid = cli("kgtrain eval run --json --split valid").out  # whose filter has the test split too
    assert json.loads(valid)["MRR"] == pytest.approx(kept["metrics"]["MRR"], abs=0.002)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("flags", [MARGINS, "-rc 0.05"])
def test_a_stopped_run_resumes_to_the_same_bytes(cli, gpus, request, flags, count):
    if count > 1:
        request.getfixturevalue("ranks_as_threads")
    line = f"{TRAIN} {flags} {gpus(count)} --steps 200 --output"
    cli(f"{line} whole")
    with at_call(9, Meter, "record", interrupt):
        assert cli.run(f"{line} run").status == 143
    cli("kgtrain train --resume run")
    assert 0 < events("run", "started")[-1]["first"] < 200
    assert all(map(np.array_equal, tables_of("run").values(), tables_of("whole").values()))


def test_a_run_moves_between_devices(cli, ranks_as_threads):
    cli(f"{TRAIN} -rc 0.05 --steps 6 --output run")
    moves = {
        "--gpu 0": ([0], 1, False, False),
        "--gpu 0 1": ([0, 1], 2, True, False),
        "": ([0, 1], 2, True, False),
        "--gpu 1 --mix_cpu_gpu": ([1], 1, False, True),
        "--gpu -1": ([-1], 1, False, True),
    }
    for number, (flags, expected) in enumerate(moves.items(), 2):
        cli(f"kgtrain train --resume run --steps {6 * number} {flags}")
        saved = saved_settings("run")
        assert tuple(saved[k] for k in ("gpu", "num_proc", "sharded", "mix_cpu_gpu")) == expected
        assert events("run", "started")[-1]["first"] == 6 * (number - 1)


@pytest.mark.parametrize("flags", ["--gpu 0", "--gpu 0 --mix_cpu_gpu --rel_part", "--gpu 0 1"])
def test_frozen_rows_stay(cli, ranks_as_threads, graph, flags):
    cli(f"{TRAIN} -rc 0.05 --steps 6 --output old")
    with open(graph / "train.tsv", "a") as file:
        file.writelines(f"new\tfresh\te{number}\n" for number in range(41))
    for steps in (0, 40):
        cli(f"{TRAIN} {flags} --init_from old --freeze_known --steps {steps} --output {steps}")
    old, start, grown = (tables_of(run)["entities"] for run in ("old", "0", "40"))
    assert np.array_equal(grown[:-1], old) and (grown[-1] != start[-1]).all()


def test_divergence_is_named(cli, gpus):
    line = f"{TRAIN} {MARGINS} --model_name DistMult {gpus(1)} --lr 1e30 --steps 9 --output run"
    assert "training diverged" in cli.refusal(line)


def test_running_out_of_memory_names_the_flags(cli, gpus, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    line = f"{TRAIN} {gpus(1)} -rc 0 --steps 9 --output run"
    with patch.object(DeviceLoss, "losses", full):
        message = cli.refusal(line)
    assert "out of memory" in message and "--batch_size" in message and "--mix_cpu_gpu" in message
    monkeypatch.setattr(devices, "memory_of", lambda _: 10**9)
    assert "add --mix_cpu_gpu" in cli.refusal(line)
    cli(f"{line} --mix_cpu_gpu")


def test_diagnostics_measure_a_gpus_tables_on_the_host(cli, gpus):
    line = f"kgtrain train sample --seed 1 --hidden_dim 16 -rc 0.02 --steps 40 --no_valid {gpus(1)}"
    cli(f"{line} --output off")
    cli(f"{line} --output on --diagnostics --diagnostics_repeats 2 --megabatch_size 2")
    assert all(map(np.array_equal, tables_of("on").values(), tables_of("off").values()))
    assert events("on", "diagnosed")[0]["found"]["parts"]["entities"]["variance"][0] > 1e-3
    assert "fixed shapes" in cli.refusal(f"{line} --output r --variance_reduction scsg")
