"""How --gpu arranges a run, and what it says when it cannot."""

import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kgtrain.config.compatibility import unused_flags
from kgtrain.config.cost import RunFacts
from kgtrain.config.options import ComputeSettings
from kgtrain.config.recipes import arranged, fastest, resolve
from kgtrain.config.settings import Settings
from kgtrain.core import launcher
from kgtrain.core.errors import KgtrainError
from kgtrain.dglke import dist_train
from kgtrain.dglke import train as dglke_train
from kgtrain.kernels.cuda import devices
from tests.support import saved_settings

DRY = "kgtrain train sample --dry_run"
RANK = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def gpu(major, minor):
    return SimpleNamespace(total_memory=8 * 10**9, major=major, minor=minor, name="Some GPU")


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.delenv("KGTRAIN_CPU_AS_GPU", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    fakes = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_properties": lambda _: gpu(8, 9),
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"],
        "set_device": lambda _: None,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)


@pytest.mark.parametrize(
    ("flags", "ours", "dglkes"),
    [
        ("--gpu 0", (1, ""), (1, "")),
        ("--gpu 0 --num_proc 3", (3, "mix_cpu_gpu"), (3, "mix_cpu_gpu")),
        ("--gpu 0 1", (2, "sharded"), (2, "mix_cpu_gpu")),
        ("--gpu 0 1 --num_proc 1", (2, "sharded"), (2, "mix_cpu_gpu")),
        ("--gpu 0 1 --sharded", (2, "sharded"), (2, "sharded")),
        ("--gpu 0 0", (2, "mix_cpu_gpu"), (2, "mix_cpu_gpu")),
        ("--gpu 0 1 --mix_cpu_gpu --num_proc 4", (4, "mix_cpu_gpu"), (4, "mix_cpu_gpu")),
    ],
)
def test_arrangements(cli, two_gpus, flags, ours, dglkes):
    theirs = dglke_train.parse([*flags.split(), "--max_step", "10"])[1].flat()
    assert theirs["steps"] == 10 * dglkes[0]
    for values, expected in (tomllib.loads(cli(f"{DRY} {flags}").out), ours), (theirs, dglkes):
        kinds = "".join(name for name in ("sharded", "mix_cpu_gpu") if values[name])
        assert (values["num_proc"], kinds) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu 2", "there is no GPU 2: PyTorch finds 2; give --gpu numbers from 0 to 1"),
        ("--gpu -1 0", "cannot join"),
        ("--gpu -2", "at least -1"),
        ("--gpu 0 1 --num_proc 3", "multiple of the 2 GPUs"),
        ("--gpu 0 1 --num_proc 4 --sharded", "a GPU of its own"),
        ("--gpu 0 1 --sharded --mix_cpu_gpu", "cannot be sharded"),
        ("--gpu 0 1 --no_sharded --no_mix_cpu_gpu", "drop --no_mix_cpu_gpu"),
    ],
)
def test_refusals(cli, two_gpus, monkeypatch, flags, message):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert message in cli.refusal(f"kgtrain train absent --output run {flags}")
    assert not Path("run").exists()


def test_a_pytorch_without_cuda_is_named(cli, two_gpus, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    for line in f"{DRY} --gpu 0", "dglke_train --gpu 0":
        assert "built without CUDA" in cli.refusal(line)


def test_a_run_on_the_cpu_points_to_a_gpu(cli, two_gpus):
    line = "kgtrain train sample --steps 1 --no_valid --no_test --overwrite --output run"
    assert "add --gpu 0." in cli(line).err
    assert "GPU" not in cli(f"{line} --gpu -1").err


def test_an_old_driver_is_named(cli, two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    plain = cli("kgtrain train sample --steps 1 --no_valid --no_test --output run").err
    for said in plain, cli.refusal(f"{DRY} --gpu 0"):
        assert "NVIDIA driver (it needs version 580)" in said and "add --gpu 0" not in said


@pytest.mark.parametrize(
    ("major", "minor", "runs"), [(7, 0, False), (7, 5, True), (10, 0, False), (13, 0, True)]
)
def test_an_architecture_without_kernels_is_named(cli, two_gpus, monkeypatch, major, minor, runs):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu(major, minor))
    result = cli.run(f"{DRY} --gpu 0")
    assert (result.status == 0) == runs
    assert (f"has the architecture sm_{major}{minor}" in result.err) != runs


@pytest.mark.parametrize(
    ("entities", "triples", "flags", "counts"),
    [
        (15_000, 500_000, {}, [1]),
        (15_000, 500_000, {"mix_cpu_gpu": True, "steps": 100}, [1]),
        (
            30_000_000,
            10**6,
            {"hidden_dim": 400, "optimizer": "RowAdagrad", "steps": 9},
            [3],
        ),  # which no fewer can hold
        (10**6, 10**9, {}, [8]),
    ],
)
def test_as_many_gpus_are_chosen_as_help(entities, triples, flags, counts):
    facts = RunFacts(entities, 100, triples, gpu_memory=20 * 10**9)
    plans = []
    for count in range(1, 9):
        given = arranged({"gpu": [*range(count)], **flags}, shards=True)
        plans.append(resolve("auto", given, replace(facts, memory=count * 19 * 10**9)))
    assert len(fastest(plans, facts).settings.compute.gpus) in counts


def test_a_run_that_chose_its_gpus_resumes_on_as_many(cli, stand_in):
    line = "kgtrain train sample --resume run --hidden_dim 8 --no_valid --no_test -rc 0"
    assert "takes 1 of the 3 GPUs" in cli(f"{line} --choose_gpus --gpu 2 1 0 --steps 4").err
    cli(f"{line} --choose_gpus --gpu 0 1 2 --steps 8")
    assert [saved_settings("run")[name] for name in ("gpu", "num_proc")] == [[0], 1]
    cli(f"{line} --gpu -1 --steps 10")
    assert "takes 1 of the 3 GPUs" in cli(f"{line} --choose_gpus --gpu 0 1 2 --steps 12").err
    for flags in "", "--gpu 0 1 --num_proc 2":
        assert "--choose_gpus has no effect" in cli(f"{DRY} --choose_gpus {flags}").err


@pytest.mark.parametrize(
    ("triples", "gpus", "batch"),
    [
        (60_000, 1, 1000),
        (500_000, 1, 8000),
        (500_000, 4, 2000),
        (10**7, 1, 8000),
        (10**7, 4, 16000),
    ],
)
def test_a_gpus_batch_is_as_large_as_leaves_enough_updates(triples, gpus, batch):
    given = arranged({"gpu": [*range(gpus)], "epochs": 40}, shards=True)
    settings = resolve("auto", given, RunFacts(15_000, 100, triples)).settings
    assert settings.triples == batch and settings.rounds >= 4000


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ("--gpu 0 --async_update", "async_update"),
        ("--gpu 0 --rel_part", "rel_part"),
        ("--gpu 0 --num_thread 2", "num_thread"),
        ("--gpu 0 --gradient_samples 4", "gradient_samples"),
        ("--gpu 0 --model_name RotatE --precision bfloat16", "precision"),
        ("--mix_cpu_gpu", "mix_cpu_gpu"),
        ("--gpu 0 --mix_cpu_gpu --async_update --rel_part --num_thread 2", None),
    ],
)
def test_idle_flags_get_a_note(cli, two_gpus, flags, unused):
    said = cli(f"{DRY} {flags}").err
    assert f"--{unused} has no effect" in said if unused else "no effect" not in said


def test_a_settings_file_lists_gpus(cli, two_gpus):
    Path("s.toml").write_text(first := cli(f"{DRY} --gpu 1 0 -rc 0.1").out)
    again = cli(f"{DRY} --config s.toml").out  # whose estimates have this process's own peak
    assert "gpu = [1, 0]" in first and tomllib.loads(again) == tomllib.loads(first)
    for wrong, hint in ("0", "gpu = [0]"), ('"0 1"', "gpu = [0, 1]"), ("[0.5]", "cannot be 0.5"):
        Path("s.toml").write_text(f"gpu = {wrong}")
        assert hint in cli.refusal(f"{DRY} --config s.toml")


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("--num_proc 2", "--gpu 0", (1, False, False)),
        ("--num_proc 3", "--gpu 0 1", (2, True, False)),
        ("--gpu 0 1", "--gpu 0", (1, False, False)),
        ("--gpu 0 1", "--mix_cpu_gpu", (2, False, True)),
        ("--gpu 0", "--num_proc 2", (2, False, True)),
        ("--gpu 0 --num_proc 4", "--gpu 0 1", (2, False, True)),
        ("--gpu 0 1", "--gpu -1", (2, True, False)),
    ],
)
def test_a_runs_settings_serve_other_devices(cli, two_gpus, first, then, expected):
    Path("s.toml").write_text(cli(f"{DRY} {first}").out)
    values = tomllib.loads(cli(f"{DRY} --config s.toml {then}").out)
    assert (values["num_proc"], values["sharded"], values["mix_cpu_gpu"]) == expected


def test_a_job_across_hosts_has_a_rank_for_each_gpu(tmp_path):
    def job(flags):
        parser = dist_train.JobParser("", "", "--num_client_proc", over_ssh=True)
        return dist_train.parse(parser, ["--ip_config", str(hosts), *flags.split()])[0]

    (hosts := tmp_path / "ip_config.txt").write_text("127.0.0.2 30050 1\n127.0.0.3 30050 1\n")
    assert (
        job("").ranks_per_host,
        job("--gpu -1").ranks_per_host,
        job("--gpu 0 1 2").ranks_per_host,
    ) == (1, 1, 3)
    for flags, message in {"--mix_cpu_gpu": "one host", "--num_client_proc 2": "own"}.items():
        with pytest.raises(KgtrainError, match=message):
            job(f"--gpu 0 {flags}")


def test_workers_take_the_gpus_in_turn(two_gpus, monkeypatch):
    monkeypatch.setattr(devices, "_started", lambda number: number)
    compute, taken = ComputeSettings(gpu=(1, 0)), []
    for worker in range(4):
        monkeypatch.setattr(launcher, "worker_number", worker)
        taken.append(devices.device_of(compute))
    assert taken == [1, 0, 1, 0]
    for name, value in (RANK | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "3"}).items():
        monkeypatch.setenv(name, value)
    assert devices.device_of(compute) == 1
    unused = unused_flags(
        Settings.pick({"gpu": [0, 1, 2, 3], "num_proc": 8}), {"gpu": [0, 1, 2, 3]}
    )
    assert "past its first 3" in unused[0]
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(KgtrainError, match="a GPU of its own"):
        devices.device_of(compute)
    assert arranged({"gpu": [0, 1, 2], "num_proc": 8}, shards=False)["sharded"]
    with pytest.raises(KgtrainError, match="3 ranks needs a GPU of its own"):
        arranged({"gpu": [0, 1], "num_proc": 8}, shards=True)
